"""Starts a real `heldout serve` on loopback, and signs parties in to it."""

import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import fork_server
from heldout import files
from heldout.crypto.keys import PrivateKey
from heldout_app.home.home import Home
from heldout_cli.commands.operator.service import credentials_of
from heldout_control.client.remote import Connection, RemoteCourier, RemoteView, sign_in
from heldout_control.console import sessions
from heldout_control.service.wire import ConsoleLink
from rig import HELDOUT, until


def certificates(folder):
    """A throw-away CA's certificate, and a certificate and key from it for 127.0.0.1."""
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issue(name, subject_key, *extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("test CA", name))
        public, serial = subject_key.public_key(), x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, public, serial, now - day, now + day)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    made = {
        "ca.pem": issue("test CA", ca_key, x509.BasicConstraints(True, 0), signs_certificates),
        "cert.pem": issue("service", key, names),
        "key.pem": key.private_bytes(serialization.Encoding.PEM, *plain),
    }
    for name, data in made.items():
        files.write(folder / name, data, 0o600 if name == "key.pem" else 0o644)
    return [folder / name for name in made]


@dataclass
class Party:
    name: str
    token: str
    evaluator: PrivateKey
    broker: PrivateKey
    connection: Connection

    @property
    def desk(self):
        return RemoteView(self.connection)

    @property
    def courier(self):
        return RemoteCourier(self.connection)

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.token}"}


class Served:
    """`with Served(home) as served:` gives `.url`, `.ca`, `.invite(...)` and `.party(...)`.

    `stop()` and `start()` keep the port. `enter` is a prefix for the command, such as a lab's.
    """

    def __init__(self, home, *options, tls=False, enter=(), env=None):
        self.home, self._enter, self._options = home, enter, list(options)
        self._env = os.environ | {"HELDOUT_HOME": str(home)} | (env or {})
        self._folder = Path(tempfile.mkdtemp(prefix="served-", dir=home.parent))
        self.port, self.ca, self.log = 0, None, self._folder / "log"
        if tls:
            self.ca, certificate, key = certificates(self._folder)
            self._options += ["--tls-cert", certificate, "--tls-key", key]
        self.credentials = credentials_of(Home(home))
        self.start()

    def start(self):
        arguments = ["serve", "--port", str(self.port), *self._options]
        with self.log.open("wb") as log:
            if not self._enter and fork_server.serves(HELDOUT, self._env):
                self.process = fork_server.Forked(arguments, self._env, Path.cwd(), log=log)
            else:
                command = [*self._enter, HELDOUT, *arguments]
                self.process = subprocess.Popen(
                    command, env=self._env, stdin=subprocess.DEVNULL, stderr=log
                )
        until(lambda: "\n" in self.log.read_text() or self.process.poll() is not None)
        assert self.log.read_text().startswith("{"), self.log.read_text()
        self.url = self.events()[0]["url"]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self):
        """As a crash does."""
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def events(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def invite(self, name, role, days=1):
        return self.credentials.invite(name, role, days)

    def connection(self, token=None):
        return Connection(self.url, token, self.ca)

    def console_link(self, party=None, run=None):
        """A sign-in link of this party's, or of the operator's own home."""
        if party:
            code = party.connection.ask(ConsoleLink, "POST", "/console/links").code
        else:
            code = sessions.Sessions(self.home, self.credentials).offer(sessions.OWN_HOME)
        return sessions.link(self.url, code, run)

    @contextmanager
    def console(self, party=None):
        """An HTTP client that has signed in to the console."""
        verify = ssl.create_default_context(cafile=self.ca) if self.ca else False
        with httpx.Client(base_url=self.url, verify=verify, trust_env=False, timeout=60) as client:
            assert client.get(self.console_link(party)).status_code == 303
            yield client

    def party(self, name, role, evaluator=None, broker=None):
        keys = (evaluator or PrivateKey.generate(), broker or PrivateKey.generate())
        token = sign_in(self.connection(), self.invite(name, role), *keys).token
        return Party(name, token, *keys, self.connection(token))
