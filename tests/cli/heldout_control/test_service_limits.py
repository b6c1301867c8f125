"""The service past its limits, on failing storage, and started where it must not be."""

import asyncio
import http.server
import json
import shutil
import signal
import socket
import sqlite3
import stat
import threading
from contextlib import closing, contextmanager

import pytest
from fastapi import APIRouter, Request
from fastapi.testclient import TestClient

from heldout import statements
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.plan import Terms
from heldout_app.home import home as homes
from heldout_cli.commands.operator.service import credentials_of
from heldout_control.client.remote import Connection, RemoteCourier, RemoteView
from heldout_control.service import app, guard, limits, problems, server, wire
from heldout_control.storage import file_store
from service_rig import Served, certificates

BLOB = f"/v1/blobs/{'0' * 64}?offset=0"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def home(tmp_path):
    homes.create(tmp_path / "home")
    return homes.Home(tmp_path / "home")


@pytest.fixture
def service(home):
    return guard.Service(home.plane, credentials_of(home))


def signed_in(service, name, role, key=None):
    code, keys = service.credentials.invite(name, role, 1), [PrivateKey.generate() for _ in "ab"]
    service.credentials.sign_in(wire.SignIn.signed(code, f"token-{name}", key or keys[0], keys[1]))
    return {"Authorization": f"Bearer token-{name}"}


@pytest.fixture
def client(home, service):
    return TestClient(app.build(service, home.path), headers=JSON)


def test_a_route_without_a_guard_or_an_entry_stops_the_start(home, service):
    for router, path in ((guard.router("", "new"), "/v1/new"), (APIRouter(), "/v1/runs")):
        router.get(path)(lambda: "secret")
        with pytest.raises(LookupError, match="ACCESS"):
            app.build(service, home.path, [router])


@pytest.mark.parametrize(
    ("route", "role", "limit"),
    [
        ("POST /v1/sign-in", "auditor", 64 << 10),
        ("POST /v1/runs", "evaluator", 2 << 20),
        (f"PUT {BLOB}", "evaluator", 4 << 20),
        ("POST /v1/courier/runs/1/close", "courier", 12 << 20),
    ],
)
def test_a_body_past_its_limit_is_refused_before_authentication(
    client, service, route, role, limit
):
    headers = signed_in(service, "somebody", role)
    at_limit = client.request(*route.split(), content=b"{}".ljust(limit), headers=headers)
    assert at_limit.status_code in (204, 422)
    assert client.request(*route.split(), content=b"{}".ljust(limit + 1)).status_code == 413


def test_an_endless_body_is_refused_while_it_streams(home):
    head = b"POST /v1/runs HTTP/1.1\r\nHost: h\r\n"
    with Served(home.path) as served:
        for unfinished in (
            b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + bytes(limits.SMALL_BODY + 1),
            b"Content-Length: 99999999999\r\n\r\n",
        ):
            with socket.create_connection(("127.0.0.1", served.port), 20) as link:
                link.sendall(head + unfinished)
                assert link.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_stops_arriving_is_given_up(monkeypatch):
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.01)
    silent = Request({"type": "http"}, lambda: asyncio.Event().wait())
    with pytest.raises(problems.Refusal) as refused:
        asyncio.run(limits.read_body(silent, 100))
    assert refused.value.status == 408


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"[" * 17 + b"]" * 17, "deeper than 16"),
        (b"[" * 60_000, "not valid JSON"),
        (b'{"code": "a", "code": "b"}', "repeated"),
        (b'{"code": NaN}', "not a number"),
        (b"\xff", "not valid JSON"),
        (b'{"code": "\\ud800", "\\ud800": 1}', "body"),
    ],
    ids=range(6),
)
def test_json_with_no_single_meaning_is_refused(client, body, said):
    reply = client.post("/v1/sign-in", content=body)
    assert reply.status_code in (400, 422)
    assert said in reply.json()["message"]


def test_each_caller_has_a_rate_of_their_own(client, service):
    now, rates = [0.0], service.rates
    for name in vars(rates):
        setattr(rates, name, limits.Rate(2, 0.5, lambda: now[0]))
    first, second = (signed_in(service, name, "auditor") for name in ("first", "second"))

    def thrice(route, headers=None):
        return [client.request(*route.split(), headers=headers).status_code for _ in range(3)]

    assert thrice("GET /v1/runs") == [401, 401, 429]
    assert thrice("POST /v1/sign-in") == [422, 422, 429]
    assert thrice("GET /v1/health") == [200, 200, 429]
    assert thrice("GET /v1/runs", first) == thrice("GET /v1/runs", second) == [200, 200, 429]
    assert client.get("/v1/runs", headers=first).headers["Retry-After"] == "2"
    now[0] += 2
    assert thrice("GET /v1/runs", first) == [200, 429, 429]
    elsewhere = TestClient(client.app, client=("another", 1))
    assert elsewhere.get("/v1/runs").status_code == 401


def registration(home, key):
    terms = Terms(
        name="data",
        ciphertext="1" * 64,
        data={"files": 1, "size": 1},
        signers=[key.public.id] * 400,  # too long for the pages that the ledger has
        min_level="simulated",
        site_kinds=["simulator"],
        max_runs=None,
        allow=[],
        broker=home.broker.id,
        key_holder="operator",
        salt="2" * 32,
    )
    data_key = age.encrypt(home.broker.recipient, b"key")
    return wire.Registration(envelope=statements.sign(key, terms), data_key=data_key)


def test_failing_storage_is_a_clear_state_and_loses_nothing(home, service, client, monkeypatch):
    key, db = PrivateKey.generate(), home.plane.ledger.db
    client.headers.update(signed_in(service, "alice", "evaluator", key))
    body = registration(home, key).model_dump_json()

    def refused(reply, status, words):
        assert (reply.status_code, reply.json()["error"]) == (status, "unavailable")
        assert words in reply.json()["message"]

    db.rows("PRAGMA max_page_count = 1")
    refused(client.post("/v1/datasets", content=body), 507, "full")
    db.rows("PRAGMA max_page_count = 100000")
    db.rows("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(home.path / "ledger.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        refused(client.post("/v1/datasets", content=body), 503, "locked")
    monkeypatch.setattr(file_store, "_RESERVE", 2**62)
    refused(client.put(BLOB, content=b"piece"), 507, "nearly full")
    trust = (home.path / "trust.toml").read_text()
    (home.path / "trust.toml").write_text("broken")
    refused(client.get("/v1/runs"), 503, "trust file")
    (home.path / "trust.toml").write_text(trust)
    assert home.plane.ledger.size() == 0
    assert client.post("/v1/datasets", content=body).status_code == 200
    assert home.plane.ledger.size() == 1


def test_a_ledger_that_went_back_is_noticed_at_the_start(home, tmp_path):
    key = home.key("evaluator")
    body = registration(home, key)
    home.plane.datasets.register(body.envelope, body.data_key, None)
    shutil.copy(home.path / "ledger.sqlite", tmp_path / "old")
    home.plane.datasets.revoke(home.plane.datasets.all()[0].terms)
    assert not home.plane.notice_rewind()
    shutil.move(tmp_path / "old", home.path / "ledger.sqlite")
    with Served(home.path) as served:
        assert served.party("ann", "auditor").desk.datasets()[0].standing == "frozen"
        served.process.send_signal(signal.SIGINT)  # the log stays JSON to its end
        assert (served.process.wait(), served.events()[1]["event"]) == (0, "ledger-rewound")


def test_beyond_loopback_it_needs_tls_or_a_proxy(tmp_path):
    """Only the rule is asked, so nothing listens."""
    _, certificate, key = certificates(tmp_path)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        with pytest.raises(InputError, match="in the clear"):
            server.Listening(host, 0, None, None, False).check()
        server.Listening(host, 0, None, None, True).check()
        server.Listening(host, 0, certificate, key, False).check()
    with pytest.raises(InputError, match="give both"):
        server.Listening("127.0.0.1", 0, certificate, None, False).check()
    with pytest.raises(InputError, match="cannot use"):
        server.Listening("127.0.0.1", 0, key, key, False).check()
    key.chmod(0o644)
    with pytest.raises(InputError, match="open to other users"):
        server.Listening("127.0.0.1", 0, certificate, key, False).check()


def test_it_does_not_start_unsafely(simulated):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that no failing guard listens
        port = taken.getsockname()[1]

        def refusal(*options):
            done = simulated.heldout("serve", "--port", port, *options)
            assert done.returncode == 2
            return done.stderr

        assert "cannot listen" in refusal()
        assert "in the clear" in refusal("--host", "0.0.0.0")
        for path in (simulated.home / "keys/ledger.key", simulated.home):
            path.chmod(0o740)
            assert f"chmod go= {path}`" in refusal()


def test_tls_is_verified_and_the_services_files_are_private(home, tmp_path):
    before = set(home.path.rglob("*"))
    with Served(home.path, tls=True) as served:
        alice = served.party("alice", "evaluator")
        alice.desk.blobs.append("0" * 64, 0, b"piece")
        for ca in (None, certificates(tmp_path)[0]):
            with pytest.raises(InputError, match="does not verify"):
                RemoteView(Connection(served.url, alice.token, ca)).runs()
    with pytest.raises(OSError, match="cannot reach"):
        RemoteView(served.connection(alice.token)).runs()
    made = set(home.path.rglob("*")) - before
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600}


@pytest.mark.parametrize(
    "url",
    ["http://example.invalid", "http://127.0.0.1.invalid", "ftp://h", "h:1", "https://u:p@h", ""],
)
def test_the_client_takes_only_https_beyond_loopback(url):
    with pytest.raises(InputError, match="https"):
        Connection(url, "token", None)


@contextmanager
def answering(status, body, **headers):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield Connection(f"http://127.0.0.1:{listener.server_port}", "token", None)
        finally:
            listener.shutdown()
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("status", "body", "error", "said"),
    [
        (307, b"", InputError, "does not follow"),
        (404, b"<html>", InputError, "Check the address"),
        (502, b"<html>", OSError, "answered 502"),
        (429, b'{"error": "limit", "message": "Slow down."}', OSError, "Slow down"),
        (200, b"<html>", OSError, "did not answer as"),
        (200, b"[{}]", OSError, "did not answer as"),
        (400, json.dumps({"error": "input", "message": "\x1b[2J"}).encode(), InputError, "400"),
    ],
)
def test_the_client_believes_no_strange_reply(status, body, error, said):
    with answering(status, body, Location="/again") as to, pytest.raises(error, match=said) as got:
        RemoteView(to).runs()
    assert got.type is error


def test_the_client_bounds_a_reply_and_keeps_no_half_bundle(tmp_path):
    with answering(200, b"too long") as to, pytest.raises(OSError, match="more than 4 bytes"):
        RemoteCourier(to).read_blob("0" * 64, 0, 4)
    with answering(200, b"PK", **{"Content-Length": 99}) as to, pytest.raises(OSError):
        RemoteView(to).write_bundle(1, tmp_path / "half.zip")
    assert list(tmp_path.iterdir()) == []
