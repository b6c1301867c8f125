"""The relay as the runner starts it, and a model that follows a script."""

import contextlib
import http.client
import json
import re
import select
import socket
import subprocess
import tempfile
import threading
import tomllib
from pathlib import Path

import h11
import tomli_w

import heldout_node.relay

RUN = Path(heldout_node.relay.__file__).with_name("run")
PATIENCE = 30
SETTINGS = {
    "routes": ["POST /predict", "GET /info", "HEAD /info", "GET /search?q=1"],
    "ready": None,
    "calls": 1000,
    "body_bytes": 2**24,
    "call_seconds": PATIENCE,
}
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def start(command, orders, descriptors=(), wrapper=(), run=RUN):
    """Start `run COMMAND`, give it its first message, and return it with its control socket."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.settimeout(PATIENCE)
    message = orders if isinstance(orders, bytes) else json.dumps(orders).encode()
    socket.send_fds(ours, [message], descriptors)
    with theirs:
        process = subprocess.Popen(
            [*wrapper, run, command], stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    return process, ours


def without_routes(plan):
    """Take the routes out of a plan file that names a protocol instead."""
    tables = tomllib.loads(plan.read_text())
    tables["model"].pop("routes", None)
    plan.write_text(tomli_w.dumps(tables))
    return plan


class Client(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.path)
        self.sock.settimeout(PATIENCE)

    def call(self, method="POST", target="/predict", body=b"item", **headers):
        self.request(method, target, body, headers)
        self.reply = self.getresponse()
        return self.reply.status, self.reply.read()


class Relay:
    def __init__(self, port, log=None, wrapper=(), **settings):
        self._cleanup = contextlib.ExitStack()
        # Not pytest's tmp_path, which can be longer than a socket's path may be.
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.path, self.log = str(folder / "socket"), log or folder / "log"
        with (
            self.log.open("wb") as log_file,
            socket.create_server(self.path, family=socket.AF_UNIX, backlog=512) as unix,
            socket.create_server(("127.0.0.1", 0)) as tcp,
        ):
            self.tcp_port = tcp.getsockname()[1]
            orders = {"port": port, **SETTINGS, **settings}
            descriptors = [log_file.fileno(), unix.fileno(), tcp.fileno()]
            self.process, self.control = start("relay", orders, descriptors, wrapper)

    def event(self):
        return json.loads(self.control.recv(4096))

    def client(self):
        client = Client("relay")
        client.path = self.path
        return self._cleanup.enter_context(contextlib.closing(client))

    def connect(self):
        client = self.client()
        client.connect()
        return client.sock

    def exchange(self, request):
        """Send raw bytes and nothing more, and return all that comes back."""
        connection = self.connect()
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        return read_to_end(connection)

    def stop(self):
        """The counts that are not zero. Checks what must hold after every run."""
        self.control.send(b"stop")
        counts = self.event()
        assert counts.pop("event") == "counts"
        assert set(counts) == {"sent", "answered", "refused", "too_large", "over_budget", "failed"}
        assert counts["sent"] == counts["answered"] + counts["failed"] == len(self.calls())
        self.notes = self.process.communicate(timeout=PATIENCE)[0].decode("ascii").splitlines()
        assert all(re.match(r"relay: (\d{3}|cut off) ", note) for note in self.notes)
        assert "canary" not in str(self.notes)
        if sum(counts.values()) == 2 * counts["answered"]:
            assert self.notes == []
        assert self.process.returncode == 0
        return {name: count for name, count in counts.items() if count}

    def calls(self):
        return [line.split() for line in self.log.read_text().splitlines()]

    def close(self):
        with self._cleanup, self.control, self.process:
            self.process.kill()


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def read_until(connection, ending):
    data = b""
    while not data.endswith(ending):
        byte = connection.recv(1)
        assert byte, f"closed after {data!r}"
        data += byte
    return data


class Model:
    """Reads requests with h11 and answers each with `script`.

    The script is bytes to send, or a function of the socket and the request's body. If it
    returns False, the connection is closed.
    """

    def __init__(self, script=OK, listening=True):
        self.script = script
        self.requests = []  # Of (h11.Request, body, the connection's source port).
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        if listening:
            self.listen()

    def listen(self):
        self._listener.listen(512)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                accepted = self._listener.accept()
                threading.Thread(target=self.serve, args=accepted, daemon=True).start()

    def serve(self, connection, address):
        with connection, contextlib.suppress(OSError, h11.RemoteProtocolError):
            while request := _read_request(connection):
                self.requests.append((*request, address[1]))
                if isinstance(self.script, bytes):
                    connection.sendall(self.script)
                elif self.script(connection, request[1]) is False:
                    return


def _read_request(connection):
    parser, head, body = h11.Connection(h11.SERVER), None, bytearray()
    while True:
        match parser.next_event():
            case h11.NEED_DATA:
                parser.receive_data(connection.recv(65536))
            case h11.Request() as head:
                pass
            case h11.Data(data=data):
                body += data
            case h11.EndOfMessage():
                return head, bytes(body)
            case _:
                return None


POST = b"POST /predict HTTP/1.1\r\nHost: x\r\n"
GET = b"GET /info HTTP/1.1\r\nHost: x\r\n"
STATUS = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
FAILED = {"sent": 1, "failed": 1}


def stays_silent(connection):
    return not select.select([connection], [], [], 0.4)[0]
