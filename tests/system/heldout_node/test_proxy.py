"""The allow-list proxy, between loopback servers that these tests start."""

import hashlib
import http.client
import json
import os
import select
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from heldout_node import procfs
from heldout_node.proxy import Proxy
from heldout_node.proxy_server.server import Server as ProxyServer
from heldout_node.proxy_server.server import Settings
from heldout_node.runner import processes
from rig import until

BODY = bytes(range(256)) * 4000


class Server:
    """Gives `answer` to each request, and keeps what it was sent."""

    def __init__(self):
        self.answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
        self.hangs_up = False
        self.connections, self.ended, self.received = 0, 0, b""
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.name = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while peer := self.listener.accept()[0]:
                self.connections += 1
                threading.Thread(target=self._talk, args=[peer], daemon=True).start()

    def _talk(self, peer):
        with peer, peer.makefile("rb") as stream, suppress(OSError):
            length = 0
            while (line := stream.readline()).strip():
                self.received += line
                length = int(line[15:]) if line.startswith(b"Content-Length:") else length
            self.received += line + stream.read(length)
            peer.sendall(self.answer)
            if not self.hangs_up:
                self.received += stream.read()
        self.ended += 1

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


@pytest.fixture
def listed():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def other():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *allowed, **options: stack.enter_context(
            closing(Proxy(socket.create_server(("127.0.0.1", 0)), allowed, **options))
        )


@pytest.fixture
def in_process(start, monkeypatch):
    """Starts a proxy whose server is a thread of ours, so that a test can watch its lookups."""

    def popen(command, stdin, **options):
        owner = socket.socket(fileno=os.dup(stdin))
        threading.Thread(target=serve, args=[owner], daemon=True).start()
        return SimpleNamespace(terminate=lambda: None, wait=lambda: None)

    def serve(owner):
        def report(*message):
            with suppress(OSError):
                owner.sendall(json.dumps(message).encode() + b"\n")

        with owner, socket.socket(fileno=socket.recv_fds(owner, 1, 1)[1][0]) as listener:
            server = ProxyServer(listener, Settings(**json.loads(owner.recv(4096))), report)
            threading.Thread(target=server.serve, daemon=True).start()
            report("ready")
            owner.recv(1)
            report("end")
            listener.shutdown(socket.SHUT_RDWR)

    monkeypatch.setattr(subprocess, "Popen", popen)
    return start


def address(proxy):
    return "127.0.0.1", int(proxy.variables()["http_proxy"].rpartition(":")[2])


def send(proxy, text):
    with socket.create_connection(address(proxy), 30) as link, link.makefile("rb") as stream:
        link.sendall(text.encode("latin-1"))
        link.shutdown(socket.SHUT_WR)
        return stream.read()


def get(name, path="/"):
    return f"GET http://{name}{path} HTTP/1.1\r\n\r\n"


def fetch(proxy, url):
    """As a stock client does, told of the proxy by its variables alone."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in proxy.variables().items():
            patch.setenv(name, value)
        try:
            with urllib.request.build_opener().open(url, timeout=30) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            error.close()
            return error.code


def verdicts(proxy):
    return sorted(entry["verdict"] for entry in proxy.close()["requests"])


def test_the_listed_server_is_passed_and_recorded_and_the_other_is_refused(start, listed, other):
    proxy = start(listed.name)
    assert fetch(proxy, f"http://{listed.name}/file?token=secret") == BODY
    assert fetch(proxy, f"http://{other.name}/file") == 403
    record = proxy.close()
    record["requests"].sort(key=lambda entry: entry["verdict"])
    response = {"status": 200, "sha256": hashlib.sha256(BODY).hexdigest(), "bytes": len(BODY)}
    once = {"request": "GET /file", "count": 1}
    assert record == {
        "version": 1,
        "allowed": {listed.name: 1},
        "totals": {"passed": 1, "refused": 1, "failed": 0},
        "requests": [
            once | {"destination": listed.name, "verdict": "passed", "response": response},
            once
            | {"destination": other.name, "verdict": "refused", "reason": "not on the allow-list"},
        ],
        "dropped": 0,
    }
    assert listed.received.startswith(b"GET /file?token=secret HTTP/1.1\r\n")
    assert other.connections == 0


def test_a_tunnel_is_recorded_as_only_that(start, listed, other):
    proxy = start(listed.name)
    inner = f"POST / HTTP/1.1\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY.decode('latin-1')}"
    answer = send(proxy, f"CONNECT {listed.name} HTTP/1.1\r\n\r\n{inner}")
    assert answer == b"HTTP/1.1 200 Connection established\r\n\r\n" + listed.answer
    assert listed.received == inner.encode("latin-1")
    assert send(proxy, f"CONNECT {other.name} HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 403")
    found = {e["destination"]: e.get("response") for e in proxy.close()["requests"]}
    assert (found, other.connections) == ({listed.name: "tunnel", other.name: None}, 0)


@pytest.mark.parametrize(
    "line",
    [
        "GET http://a.listed.invalid/",
        "GET http://listed.invalid.a/",
        "GET http://listed.invalid./",
        "GET http://listed.invalid:81/",
        "GET http://listed.invalid:80@a.invalid/",
        "GET http://a.invalid#@listed.invalid/",
        "GET https://listed.invalid:80/",
        "GET /",
        "CONNECT listed.invalid:443",
        "CONNECT listed.invalid",
        "CONNECT http://listed.invalid/",
    ],
)
def test_a_near_miss_is_refused_without_a_lookup(in_process, monkeypatch, line):
    looked_up, real = [], socket.getaddrinfo

    def lookup(host, *rest):
        looked_up.append(host)
        return real(host, *rest) if host == "127.0.0.1" else []

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    proxy = in_process("listed.invalid:80")
    assert send(proxy, f"{line} HTTP/1.1\r\nHost: listed.invalid\r\n\r\n")[:11] == b"HTTP/1.1 40"
    assert looked_up == ["127.0.0.1"]  # this test's own
    assert send(proxy, get("LISTED.invalid")).startswith(b"HTTP/1.1 502")
    assert (looked_up[-1], verdicts(proxy)) == ("listed.invalid", ["failed", "refused"])


def test_only_the_checked_request_goes_on_with_the_listed_host(start, listed, other):
    head = "Host: a.invalid\r\nProxy-Authorization: x\r\nUpgrade: h2c\r\nContent-Length: 2\r\n"
    request = f"POST http://{listed.name} HTTP/1.1\r\n{head}\r\nhi{get(other.name)}"
    assert send(start(listed.name), request).endswith(b"Connection: close\r\n\r\n" + BODY)
    until(lambda: listed.ended)
    head = f"Host: {listed.name}\r\nContent-Length: 2\r\nConnection: close\r\n"
    assert (listed.received.decode(), other.connections) == (f"POST / HTTP/1.1\r\n{head}\r\nhi", 0)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Content-Length: 1\r\nContent-Length: 2", 400),
        ("Content-Length: -1", 400),
        ("Content-Length:", 400),
        ("Host : a.invalid", 400),
        ("A: b\nHost: a.invalid", 400),
        ("A: b\r\n folded", 400),
        ("Transfer-Encoding: chunked", 411),
        pytest.param("A: " + "b" * Proxy.HEAD_BYTES, 431, id="long"),
    ],
)
def test_an_ambiguous_request_is_refused(start, listed, header, status):
    proxy = start(listed.name)
    answer = send(proxy, f"POST http://{listed.name}/ HTTP/1.1\r\n{header}\r\n\r\n")
    assert (int(answer[9:12]), verdicts(proxy), listed.connections) == (status, ["refused"], 0)


def test_a_redirect_is_checked_as_a_new_request(start, listed, other):
    head = f"HTTP/1.1 302 Found\r\nLocation: http://{other.name}/\r\nContent-Length: 0\r\n\r\n"
    listed.answer, proxy = head.encode(), start(listed.name)
    assert fetch(proxy, f"http://{listed.name}/") == 403
    assert (verdicts(proxy), other.connections) == (["passed", "refused"], 0)


@pytest.mark.parametrize(
    ("answer", "whole"),
    [
        (b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n", True),
        (b"\r\nabc", True),
        (b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n", False),
        (b"Content-Length: 3\r\n\r\na", False),
    ],
)
def test_the_digest_is_of_the_whole_body_or_absent(start, listed, answer, whole):
    listed.answer, listed.hangs_up = b"HTTP/1.1 200 OK\r\n" + answer, True
    proxy = start(listed.name)
    with nullcontext() if whole else pytest.raises(http.client.IncompleteRead):
        assert fetch(proxy, f"http://{listed.name}/") == b"abc"
    [entry] = proxy.close()["requests"]
    expected = ("passed", hashlib.sha256(b"abc").hexdigest()) if whole else ("failed", None)
    assert (entry["verdict"], entry.get("response", {}).get("sha256")) == expected


@pytest.mark.parametrize("length", [b"Content-Length: 1000000000000\r\n", b""])
def test_a_body_is_streamed_and_closing_ends_it(start, listed, length):
    listed.answer = b"HTTP/1.1 200 OK\r\n%b\r\nfirst\n" % length
    proxy = start(listed.name)
    with socket.create_connection(address(proxy), 30) as link, link.makefile("rb") as stream:
        link.sendall(get(listed.name).encode())
        assert b"first\n" in stream
        assert verdicts(proxy) == ["failed"]
        assert stream.read().strip() == b""
    until(lambda: listed.ended)


def test_a_silent_client_gives_up_its_place_to_a_waiting_one(start, listed, monkeypatch):
    monkeypatch.setattr(Proxy, "CONNECTIONS", 1)
    monkeypatch.setattr(Proxy, "HEAD_SECONDS", 0.3)
    proxy = start(listed.name)
    with socket.create_connection(address(proxy), 30) as silent:
        assert send(proxy, get(listed.name)).endswith(BODY)
        assert select.select([silent], [], [], 0)[0]


@pytest.mark.parametrize("request_text", [get("{}"), "CONNECT {} HTTP/1.1\r\n\r\n"])
def test_a_silent_server_is_given_up(start, monkeypatch, request_text):
    monkeypatch.setattr(Proxy, "IDLE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        name = f"127.0.0.1:{silent.getsockname()[1]}"
        answer = send(start(name), request_text.format(name))
    assert answer.startswith(b"HTTP/1.1 502" if "GET" in request_text else b"HTTP/1.1 200")


def test_the_record_is_bounded_and_a_flood_hides_no_destination(start, listed, other):
    proxy = start(listed.name)
    for number in [0, *range(200)]:
        send(proxy, get(other.name, f"/{number}" + '"' * 300))
    send(proxy, get(listed.name, '/"' * 150))
    record = proxy.close()
    assert len(json.dumps(record, separators=(",", ":"))) <= Proxy.RECORD_BYTES
    assert record["dropped"] == 202 - sum(entry["count"] for entry in record["requests"]) > 0
    assert (record["allowed"], record["requests"][0]["count"]) == ({listed.name: 1}, 2)


def test_it_goes_by_the_machines_own_proxy(start, listed, other):
    outer = start(listed.name)
    proxy = start(listed.name, other.name, upstream=outer.variables()["http_proxy"])
    assert fetch(proxy, f"http://{listed.name}/") == BODY
    assert send(proxy, f"CONNECT {listed.name} HTTP/1.1\r\n\r\nGET /\r\n\r\n").endswith(BODY)
    assert send(proxy, f"CONNECT {other.name} HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 502")
    assert proxy.close()["totals"] == {"passed": 2, "refused": 0, "failed": 1}
    assert outer.close()["totals"] == {"passed": 2, "refused": 1, "failed": 0}


def test_that_proxys_password_is_sent_to_it_and_not_recorded(start, listed, other):
    proxy = start(other.name, upstream=f"http://me:p%40ss@{listed.name}")
    assert fetch(proxy, f"http://{other.name}/") == BODY
    assert b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in listed.received
    assert listed.name not in json.dumps(proxy.close())


@pytest.mark.parametrize("name", ["host", "*.host:80", "host:0", "host:65536", "http://host:80"])
def test_the_list_holds_exact_pairs(name):
    with socket.socket() as listener, pytest.raises(ValueError, match="not HOST:PORT"):
        Proxy(listener, [name])


def test_a_name_is_looked_up_from_within_the_proxys_own_root(start, listed):
    name = f"localhost:{listed.port}"
    assert fetch(start(name), f"http://{name}/") == BODY


def test_an_interim_answer_is_not_taken_for_the_response(start, listed):
    listed.answer = b"HTTP/1.1 103 Early Hints\r\n\r\n" + listed.answer
    assert fetch(start(listed.name), f"http://{listed.name}/") == BODY


def test_an_ambiguous_response_is_not_passed_on(start, listed):
    listed.answer = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"
    proxy = start(listed.name)
    assert (fetch(proxy, f"http://{listed.name}/"), verdicts(proxy)) == (502, ["failed"])


def test_a_proxy_that_died_leaves_what_it_passed_in_a_record_that_says_so(start, listed):
    proxy = start(listed.name)
    assert fetch(proxy, f"http://{listed.name}/") == BODY
    [server] = processes.tree(proxy.process.pid)
    server.kill()
    proxy.process.wait()
    record = proxy.close()
    assert (record["totals"]["passed"], record["incomplete"]) == (1, "the proxy ended early")


def test_the_record_is_whole_after_the_runner_has_ended_all_its_processes():
    program = """import socket
from heldout_node.proxy import Proxy
from heldout_node.runner import processes
proxy = Proxy(socket.create_server(("127.0.0.1", 0)), [])
processes.end_all()
print(*proxy.close())"""
    keys = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert keys == ["version", "allowed", "totals", "requests", "dropped"]


def test_the_proxy_is_a_new_program_with_none_of_our_files_or_privileges(start, tmp_path):
    (key := tmp_path / "job.key").touch()
    with key.open() as held:
        os.set_inheritable(held.fileno(), True)
        [server] = processes.tree(start().process.pid)
    status = procfs.fields(f"/proc/{server.pid}/status")
    assert server.cmdline()[-2].endswith("proxy_server/start.py")
    assert (server.environ(), server.open_files()) == ({}, [])
    assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"])
    assert not Path(f"/proc/{server.pid}/root{key}").exists()
    assert Path(f"/proc/{server.pid}/root/etc/hosts").exists()
    for kind in ("user", "pid", "mnt", "ipc"):
        assert os.readlink(f"/proc/{server.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    writable = {mount.target for mount in procfs.mounts(server.pid) if "ro" not in mount.options}
    assert writable <= {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom")}


def test_a_proxy_that_cannot_be_confined_does_not_serve():
    program = """import socket
from heldout_node.proxy import Proxy
with open("/proc/sys/user/max_user_namespaces", "w") as limit:  # of the test's own namespace
    limit.write("0")
Proxy(socket.create_server(("127.0.0.1", 0)), [])"""
    command = ["unshare", "--map-root-user", sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "OSError: the proxy cannot start: [Errno 28] unshare" in done.stderr
