"""An RFC 3161 authority on loopback, whose stamps `openssl ts` makes."""

import http.server
import subprocess
import threading

_SETTINGS = """[tsa]
default_tsa = ours
[ours]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
ess_cert_id_alg = sha256
default_policy = 1.2.3.4
digests = sha256
[signer]
extendedKeyUsage = critical,timeStamping
"""
_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


class Authority(http.server.HTTPServer):
    """`change` may alter each reply, or return None for an error."""

    def __init__(self, folder, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.root = folder / name, folder / name / "root.pem"
        self.url, self.change, self.asked = f"http://127.0.0.1:{self.server_port}", bytes, 0
        self.folder.mkdir()
        (self.folder / "tsa.cnf").write_text(_SETTINGS)
        (self.folder / "serial").write_text("01")
        self.openssl(f"req -x509 {_KEY} -keyout root.key -out root.pem -subj /CN={name}-root")
        self.openssl(f"req {_KEY} -keyout signer.key -out signer.csr -subj /CN={name}")
        self.openssl(
            "x509 -req -in signer.csr -CA root.pem -CAkey root.key -out signer.pem "
            "-extfile tsa.cnf -extensions signer"
        )

    def openssl(self, words):
        done = subprocess.run(["openssl", *words.split()], cwd=self.folder, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.asked += 1
        (server.folder / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        reply = server.change(server.openssl("ts -reply -config tsa.cnf -queryfile query"))
        self.send_response(200 if reply else 503)
        self.end_headers()
        self.wfile.write(reply or b"")
