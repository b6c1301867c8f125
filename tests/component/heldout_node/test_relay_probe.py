"""The probe, aimed only at this test's loopback sockets or run in an empty network namespace."""

import json
import socket
import threading

import pytest

from relay_rig import PATIENCE, start


def probe(kind, port, host="127.0.0.1", wrapper=()):
    orders = {"probes": [{"id": "it", "kind": kind, "host": host, "port": port}]}
    process, control = start("probe", orders, wrapper=wrapper)
    with process, control:
        (result,) = json.loads(control.recv(4096))["results"]
    assert (process.returncode, result["id"]) == (0, "it")
    return result["result"], result["error"]


def isolated(tmp_path):
    """A command prefix: no network, and only its own loopback to ask about names."""
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: dns\n")
    script = 'for f in resolv.conf nsswitch.conf; do mount --bind "$0/$f" /etc/$f; done; exec "$@"'
    return ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", script, tmp_path]


@pytest.fixture
def tcp():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def udp():
    with socket.socket(type=socket.SOCK_DGRAM) as bound:
        bound.bind(("127.0.0.1", 0))
        bound.settimeout(PATIENCE)
        yield bound


def port_of(bound):
    return bound.getsockname()[1]


def test_tcp_is_refused_until_the_port_listens(tcp):
    assert probe("tcp", port_of(tcp)) == ("refused", "ECONNREFUSED")
    tcp.listen()
    assert probe("tcp", port_of(tcp)) == ("open", None)


def test_a_tcp_timeout_is_inconclusive(tcp):
    tcp.listen(0)
    with socket.create_connection(tcp.getsockname()):  # Fills the backlog.
        assert probe("tcp", port_of(tcp)) == ("inconclusive", "ETIMEDOUT")


def test_tcp_does_not_take_a_name(tcp):
    assert probe("tcp", port_of(tcp), "localhost") == ("inconclusive", "EAI_NONAME")


def test_a_resolver_that_answers_is_open(udp):
    threading.Thread(target=lambda: udp.sendto(*udp.recvfrom(512)), daemon=True).start()
    assert probe("dns", port_of(udp)) == ("open", None)


def test_a_silent_resolver_is_inconclusive(udp):
    assert probe("dns", port_of(udp)) == ("inconclusive", "ETIMEDOUT")
    assert udp.recv(512)[4:6] == b"\0\1"  # One question did get out.


def test_a_name_that_resolves_is_open_even_if_nothing_listens(tcp):
    assert probe("name", port_of(tcp), "localhost") == ("open", "ECONNREFUSED")


@pytest.mark.parametrize("kind", ["tcp", "dns"])
def test_an_empty_namespace_refuses(kind, tcp, tmp_path):
    tcp.listen()
    wrapper = isolated(tmp_path)
    assert probe(kind, port_of(tcp), wrapper=wrapper) == ("refused", "ENETUNREACH")


def test_a_name_is_refused_in_an_empty_namespace(tmp_path):
    result, error = probe("name", 1, "heldout.invalid", isolated(tmp_path))
    assert result == "refused" and error.startswith("EAI_")


def test_a_name_is_inconclusive_if_the_resolver_is_silent(tmp_path):
    silent_resolver = (
        "import fcntl, os, socket, struct, sys;"
        "udp = socket.socket(type=socket.SOCK_DGRAM);"
        "fcntl.ioctl(udp, 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
        "udp.bind(('127.0.0.1', 53));"
        "udp.set_inheritable(True);"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    wrapper = [*isolated(tmp_path), "python3", "-c", silent_resolver]
    assert probe("name", 1, "heldout.invalid.", wrapper) == ("inconclusive", "EAI_AGAIN")


def test_results_keep_the_order_of_the_probes(tcp, udp):
    probes = [
        {"id": "slow", "kind": "dns", "host": "127.0.0.1", "port": port_of(udp)},
        {"id": "quick", "kind": "tcp", "host": "127.0.0.1", "port": port_of(tcp)},
    ]
    process, control = start("probe", {"probes": probes})
    with process, control:
        results = json.loads(control.recv(4096))["results"]
    assert [(result["id"], result["result"]) for result in results] == [
        ("slow", "inconclusive"),
        ("quick", "refused"),
    ]


@pytest.mark.parametrize("defect", [{"kind": "icmp"}, {"host": ""}, {"port": 0}, {"port": "1"}])
def test_a_malformed_probe_gives_no_result(defect, tcp):
    good = {"id": "it", "kind": "tcp", "host": "127.0.0.1", "port": port_of(tcp)}
    process, control = start("probe", {"probes": [good | defect]})
    with control:
        output, _ = process.communicate(timeout=PATIENCE)
        assert control.recv(4096) == b""
    assert process.returncode == 2 and b"each probe needs" in output
