"""A harness that hangs up ends its call at the model, whatever stage the call has reached."""

import contextlib
import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout_node.relay import call
from heldout_node.relay.link import ModelLink
from heldout_node.relay.notes import Notes
from heldout_node.relay.peer import Peer
from heldout_node.relay.server import CONNECTIONS
from heldout_node.relay.settings import parse_settings
from heldout_node.relay.tally import Tally
from relay_rig import (
    CHUNKED,
    FAILED,
    GET,
    OK,
    PATIENCE,
    POST,
    SETTINGS,
    STATUS,
    Relay,
    read_to_end,
    read_until,
    stays_silent,
)
from rig import until

LONG = {"call_seconds": 10 * PATIENCE}  # so that no call is ended by its deadline
EVENT = b"5\r\nevent\r\n"


@pytest.fixture
def start(rig):
    return lambda *script, **settings: rig(*script, **LONG, **settings)


@pytest.fixture(params=["unix", "tcp"])
def connect(request):
    def over_tcp(relay):
        return socket.create_connection(("127.0.0.1", relay.tcp_port), PATIENCE)

    return over_tcp if request.param == "tcp" else lambda relay: relay.connect()


class Worker:
    """A model's script: send `opening`, and then work until the relay hangs up."""

    def __init__(self, opening=b""):
        self.opening = opening
        self.began, self.ended = threading.Semaphore(0), threading.Semaphore(0)

    def __call__(self, connection, _body):
        connection.sendall(self.opening)
        self.began.release()
        connection.recv(1)
        self.ended.release()


def so_far(relay):
    relay.control.send(b"count")
    return relay.event()


@pytest.mark.parametrize(
    ("opening", "passed"),
    [
        pytest.param(b"", b"", id="no reply"),
        pytest.param(STATUS, b"", id="half a head"),
        pytest.param(STATUS + b"Content-Length: 9\r\n\r\nhalf", b"", id="half a body"),
        pytest.param(STATUS + CHUNKED + EVENT, b"event", id="chunked stream"),
        pytest.param(STATUS + b"\r\nevent", b"event", id="open stream"),
    ],
)
def test_a_call_that_waits_for_the_model_is_closed_there(start, connect, opening, passed):
    _, relay = start(worker := Worker(opening))
    with connect(relay) as connection:
        connection.sendall(GET + b"\r\n")
        assert worker.began.acquire(timeout=PATIENCE)
        if passed:
            read_until(connection, EVENT)
    assert worker.ended.acquire(timeout=PATIENCE)
    assert relay.stop() == FAILED
    [logged] = relay.calls()
    assert (logged[1], logged[5]) == ("000", hashlib.sha256(passed).hexdigest())


def test_a_call_whose_body_the_model_does_not_read_is_ended(start):
    done = threading.Event()
    model, relay = start(body_bytes=2**30)
    model.serve = lambda connection, _address: (done.wait(3 * PATIENCE), connection.close())
    with relay.connect() as connection, contextlib.suppress(TimeoutError):
        connection.sendall(POST + b"Content-Length: %d\r\n\r\n" % 2**30)
        connection.settimeout(0.3)
        while True:
            connection.sendall(bytes(2**20))
    until(lambda: so_far(relay)["failed"], PATIENCE)
    done.set()
    assert relay.stop() == FAILED


def test_a_call_that_the_model_does_not_accept_is_ended(connect):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),  # which fills its queue
        contextlib.closing(Relay(listener.getsockname()[1], **LONG)) as relay,
    ):
        with connect(relay) as connection:
            connection.sendall(GET + b"\r\n")
            until(lambda: so_far(relay)["sent"], PATIENCE)
        until(lambda: so_far(relay)["failed"], PATIENCE)
        assert relay.stop() == FAILED


def test_abandoned_calls_free_their_slots_and_those_still_queued_are_never_sent(start, connect):
    model, relay = start(worker := Worker())
    serving = [connect(relay) for _ in range(CONNECTIONS)]
    for connection in serving:
        connection.sendall(GET + b"\r\n")
    assert all(worker.began.acquire(timeout=PATIENCE) for _ in serving)
    for _ in range(3):
        with connect(relay) as queued:
            queued.sendall(GET + b"\r\n")
    model.script = OK
    for connection in serving:
        connection.close()
    assert all(worker.ended.acquire(timeout=PATIENCE) for _ in serving)
    with connect(relay) as connection:
        connection.sendall(GET + b"\r\n")
        assert read_until(connection, b"ok").startswith(STATUS)
    assert relay.stop() == {"sent": CONNECTIONS + 1, "answered": 1, "failed": CONNECTIONS}


def test_a_harness_that_only_stops_sending_gets_every_reply_unchanged(start, connect):
    go = threading.Event()
    _, relay = start(lambda connection, _body: go.wait(PATIENCE) and connection.sendall(OK))
    with connect(relay) as connection:
        connection.sendall((GET + b"\r\n") * 2)
        connection.shutdown(socket.SHUT_WR)
        assert stays_silent(connection)
        go.set()
        assert read_to_end(connection) == OK * 2
    assert relay.stop() == {"sent": 2, "answered": 2}


def test_a_harness_that_leaves_at_a_streams_last_event_was_answered(tmp_path, monkeypatch):
    """In one process, so that the stream ends exactly when the relay has seen the hang-up."""
    harness, ours = socket.socketpair()
    listener = socket.create_server(("127.0.0.1", 0))
    settings = parse_settings({"port": listener.getsockname()[1], **SETTINGS})
    noticed, watch = threading.Event(), Peer.watch

    def watching(model, caller):
        watch(model, caller)
        if caller is None:
            noticed.set()

    monkeypatch.setattr(Peer, "watch", watching)
    monkeypatch.setattr(call, "_STREAM_END_SECONDS", PATIENCE)
    with listener, ours, (tmp_path / "log").open("wb") as log, ThreadPoolExecutor() as pool:
        tally, peer = Tally(1, log), Peer(ours, "harness")
        link = ModelLink(settings.port, peer)
        served = pool.submit(call.Call(settings, tally, Notes(), peer, link).serve, True)
        harness.sendall(GET + b"\r\n")
        with listener.accept()[0] as model:
            model.sendall(STATUS + CHUNKED + EVENT)
            with harness:
                read_until(harness, EVENT)
            assert noticed.wait(PATIENCE)
            model.sendall(b"0\r\n\r\n")
            assert served.result() is False
        counts = tally.stop()
    assert (counts["answered"], counts["failed"]) == (1, 0)
