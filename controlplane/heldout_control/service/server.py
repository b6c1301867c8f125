"""Listens, once it is safe to: TLS beyond loopback, and a home that others cannot read."""

import socket
import ssl
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from heldout.errors import InputError
from heldout_control import logs
from heldout_control.service import app
from heldout_control.service.guard import Service
from heldout_control.service.wire import is_loopback

_STAMP_SECONDS = 10


@dataclass(frozen=True)
class Listening:
    """Where the service listens, and who provides TLS."""

    host: str
    port: int
    certificate: Path | None
    key: Path | None
    behind_proxy: bool

    def check(self) -> None:
        """Raise InputError if credentials would travel in the clear, or the TLS files are bad."""
        if bool(self.certificate) != bool(self.key) or (self.key and self.behind_proxy):
            raise InputError("give both --tls-cert and --tls-key, or --behind-tls-proxy alone.")
        if not (self.key or self.behind_proxy or is_loopback(self.host)):
            raise InputError(
                f"on {self.host}, credentials would cross the network in the clear. Give "
                "--tls-cert and --tls-key, or --behind-tls-proxy if a proxy provides TLS."
            )
        if self.certificate and self.key:
            check_private([self.key], 0o007)  # a group such as ssl-cert may share it
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.certificate, self.key, password=lambda: b"")
            except OSError as error:
                raise InputError(
                    f"cannot use {self.certificate} with {self.key}: {error.strerror}. "
                    "Give a PEM certificate and its key, without a passphrase."
                ) from None

    def bind(self) -> socket.socket:
        """Open the listening socket. Raises InputError if the address cannot be used."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        host = "127.0.0.1" if self.host == "localhost" else self.host
        try:
            listener = socket.create_server((host, self.port), family=family, backlog=1024)
        except (OSError, TypeError) as error:
            raise InputError(
                f"cannot listen on {self.host} port {self.port}: {error}. "
                "Choose another --host or --port."
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return listener

    def url(self, listener: socket.socket) -> str:
        """Return the address of a bound socket, with the port that it really got."""
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if self.key else 'http'}://{host}:{port}"


def check_private(paths: Iterable[Path], others: int = 0o077) -> None:
    """Raise InputError if any of these paths has one of the permission bits `others`."""
    for path in paths:
        if path.stat().st_mode & others:
            raise InputError(f"{path} is open to other users. Run `chmod go= {path}`.")


def configured(service: Service, home: Path, listening: Listening) -> uvicorn.Config:
    """Build the application, and return the server's configuration for it."""
    config = uvicorn.Config(
        app.build(service, home, tls=bool(listening.key or listening.behind_proxy)),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=listening.behind_proxy,
        timeout_keep_alive=30,  # longer than a client keeps an idle connection, so they never race
        timeout_graceful_shutdown=10,
        ssl_certfile=listening.certificate,
        ssl_keyfile=listening.key,
    )
    config.load()
    return config


def run(config: uvicorn.Config, listener: socket.socket) -> None:
    """Answer requests until SIGINT or SIGTERM."""
    with suppress(KeyboardInterrupt):  # uvicorn raises it again, once it has shut down
        uvicorn.Server(config).run([listener])


def serve(service: Service, home: Path, listening: Listening) -> None:
    """Check the ledger for a rollback, then listen and answer. The first log line gives the URL."""
    listener = listening.bind()
    rolled_back = service.plane.notice_rewind()
    config = configured(service, home, listening)
    logs.configure()
    logs.event("listening", url=listening.url(listener))
    if rolled_back:
        logs.event(
            "ledger-rewound",
            message="the ledger is older than the broker has seen. Open runs are stopped, and "
            "each dataset is frozen until its owner runs `heldout resume`.",
        )
    threading.Thread(target=_keep_stamping, args=[service], daemon=True).start()
    run(config, listener)


def _keep_stamping(service: Service) -> None:
    while True:
        try:
            service.plane.recorder.stamps.catch_up()
        except Exception as error:  # a busy disk, or a trust file that is being edited
            logs.event("time-stamp-delayed", **logs.fault(error))
        time.sleep(_STAMP_SECONDS)
