"""The relay, as a real process between real sockets."""

import contextlib
import hashlib
import http.client
import http.server
import json
import random
import select
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from heldout_node.relay.meter import LONG_BYTES
from heldout_node.relay.notes import LINES_OF_A_KIND
from heldout_node.relay.server import CONNECTIONS
from heldout_node.relay.tally import LINE_BYTES
from relay_rig import (
    CHUNKED,
    FAILED,
    GET,
    OK,
    PATIENCE,
    POST,
    RUN,
    SETTINGS,
    STATUS,
    Relay,
    read_to_end,
    read_until,
    start,
    stays_silent,
)

LARGE = random.Random(1).randbytes(3_000_000)


def echo(connection, body):
    connection.sendall(STATUS + b"Content-Length: %d\r\n\r\n" % len(body) + body)


def then_close(reply):
    def script(connection, _body):
        connection.sendall(reply)
        return False

    return script


def pieces(data, size=50_000):
    return (data[at : at + size] for at in range(0, len(data), size))


def error_code(body):
    return json.loads(body)["error"]["code"]


def test_calls_share_connections_and_are_counted_and_logged(rig):
    model, relay = rig()
    client = relay.client()
    assert client.call(body=b"first") == (200, b"ok")
    connection = client.sock
    assert client.call(body=b"second") == (200, b"ok")
    assert client.sock is connection
    assert len({source for *_, source in model.requests}) == 1
    assert relay.stop() == {"sent": 2, "answered": 2}
    number, status, asked, answered, request_digest, reply_digest, duration = relay.calls()[1]
    assert [int(cell) for cell in (number, status, asked, answered)] == [2, 200, 6, 2]
    assert request_digest == hashlib.sha256(b"second").hexdigest()
    assert reply_digest == hashlib.sha256(b"ok").hexdigest()
    assert int(duration) > 0
    assert relay.log.stat().st_size == 2 * LINE_BYTES


def test_a_tcp_listener_is_served_too(rig):
    _, relay = rig()
    with socket.create_connection(("127.0.0.1", relay.tcp_port), PATIENCE) as connection:
        connection.sendall(GET + b"\r\n")
        assert read_until(connection, b"ok") == OK


def test_pipelined_requests_are_each_admitted_and_answered_in_order(rig):
    _, relay = rig(echo)
    first, last = (POST + b"Content-Length: 1\r\n\r\n" + body for body in (b"A", b"Z"))
    replies = relay.exchange(first + b"GET /admin HTTP/1.1\r\n\r\n" + last).split(b"HTTP/1.1 ")
    assert [(reply[:3], reply[-1:]) for reply in replies[1:]] == [
        (b"200", b"A"),
        (b"404", b"}"),
        (b"200", b"Z"),
    ]


@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_pass_unchanged(rig, chunked):
    _, relay = rig(echo, body_bytes=len(LARGE))
    assert relay.client().call(body=pieces(LARGE) if chunked else LARGE) == (200, LARGE)
    relay.stop()
    assert relay.calls()[0][4:6] == [hashlib.sha256(LARGE).hexdigest()] * 2


def test_long_bodies_that_share_the_hashing_thread_each_get_their_own_digest(rig):
    _, relay = rig(echo)
    sizes = LONG_BYTES, LONG_BYTES + 1, 3 * LONG_BYTES, 3 * LONG_BYTES + 1
    bodies = [random.Random(size).randbytes(size) for size in sizes]
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = pool.map(lambda body: relay.client().call(body=body)[1], bodies)
    assert list(replies) == bodies
    relay.stop()
    assert {int(call[2]): call[4:6] for call in relay.calls()} == {
        len(body): [hashlib.sha256(body).hexdigest()] * 2 for body in bodies
    }


def test_a_long_stream_that_is_stopped_is_logged_with_the_digest_of_what_had_passed(rig):
    def script(connection, _body):
        connection.sendall(STATUS + b"\r\n")
        while True:
            connection.sendall(LARGE)

    _, relay = rig(script, body_bytes=2**40)
    client = relay.client()
    client.request("GET", "/info")
    client.getresponse().read(3 * LONG_BYTES)
    assert relay.stop() == FAILED
    [(_, status, _, size, _, digest, _)] = relay.calls()
    passed = (LARGE * (int(size) // len(LARGE) + 1))[: int(size)]
    assert len(passed) >= 3 * LONG_BYTES
    assert (status, digest) == ("000", hashlib.sha256(passed).hexdigest())


def test_the_log_is_written_while_calls_go_on(rig):
    _, relay = rig()
    client = relay.client()
    for _ in range(500):
        client.call()
    assert relay.log.stat().st_size > 0


def test_a_stock_http_1_0_server_works_with_chunked_keep_alive_clients():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.upper())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        with contextlib.closing(Relay(server.server_port)) as relay:
            client = relay.client()
            for _ in range(3):
                assert client.call(body=pieces(b"abcde", 2)) == (200, b"ABCDE")
                assert not client.reply.will_close
        server.shutdown()


def test_an_http_1_0_client_gets_no_chunks(rig):
    _, relay = rig(STATUS + CHUNKED + b"2\r\nok\r\n0\r\n\r\n")
    connection = relay.connect()
    connection.sendall(b"GET /info HTTP/1.0\r\n\r\n")
    assert read_to_end(connection) == STATUS + b"Connection: close\r\n\r\nok"


@pytest.mark.parametrize("chunked", [False, True])
def test_events_are_passed_on_as_they_arrive(rig, chunked):
    seen = threading.Semaphore(0)

    def script(connection, _body):
        connection.sendall(STATUS + (CHUNKED if chunked else b"\r\n"))
        for event in (b"data: 1\n\n", b"data: 2\n\n"):
            seen.acquire()
            connection.sendall(b"9\r\n%b\r\n" % event if chunked else event)
        seen.acquire()
        connection.sendall(b"0\r\n\r\n" if chunked else b"")
        return False

    _, relay = rig(script)
    client = relay.client()
    client.request("GET", "/info")
    reply = client.getresponse()
    for event in (b"data: 1\n\n", b"data: 2\n\n", b""):
        seen.release()
        assert reply.read(9) == event
    assert relay.stop() == {"sent": 1, "answered": 1}


def test_a_harness_that_does_not_read_holds_the_model_back(rig):
    blocked = threading.Event()

    def script(connection, _body):
        connection.sendall(STATUS + b"\r\n")
        connection.settimeout(0.5)
        try:
            for _ in range(100):
                connection.sendall(LARGE)
        except TimeoutError:
            blocked.set()
        return False

    _, relay = rig(script, body_bytes=2**40)
    relay.connect().sendall(GET + b"\r\n")
    assert blocked.wait(PATIENCE)


def test_expect_continue_is_answered_only_for_an_admitted_request(rig):
    model, relay = rig(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\n\r\n" + OK)
    waiting = b"Expect: 100-continue\r\nContent-Length: 4\r\n\r\n"
    connection = relay.connect()
    connection.sendall(POST + waiting)
    assert read_until(connection, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"item")
    assert read_until(connection, b"ok") == OK
    assert b"expect" not in dict(model.requests[0][0].headers)
    connection.sendall(b"POST /admin HTTP/1.1\r\n" + waiting)
    assert read_to_end(connection).startswith(b"HTTP/1.1 404 ")


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_replies_without_a_body(rig, method, status):
    model, relay = rig(b"HTTP/1.1 %d X\r\nContent-Length: 5000\r\n\r\n" % status, body_bytes=10)
    client = relay.client()
    for _ in range(2):
        assert client.call(method, "/info", None) == (status, b"")
    assert client.reply.getheader("Content-Length") == (None if status == 204 else "5000")
    # The announced bytes might still come, and be taken for the next reply.
    assert len({source for *_, source in model.requests}) == 2


def test_hop_by_hop_headers_and_trailers_are_dropped_both_ways(rig):
    hops = b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: 1\r\nTE: trailers\r\nTrailer: X-Late\r\n"
    rest = (
        b"Proxy-Connection: 1\r\nX-Kept: 1\r\n" + CHUNKED + b"2;x=y\r\nok\r\n0\r\nX-Late: 1\r\n\r\n"
    )
    steering = b'Alt-Svc: h2=":1"\r\nRefresh: 0\r\nUpgrade: h2c\r\n'
    model, relay = rig(STATUS + steering + hops + rest)
    reply = relay.exchange(POST + hops + rest)
    assert reply == STATUS + b"X-Kept: 1\r\n" + CHUNKED + b"2\r\nok\r\n0\r\n\r\n"
    assert dict(model.requests[0][0].headers) == {
        b"host": b"127.0.0.1:%d" % model.port,
        b"x-kept": b"1",
        b"content-length": b"2",
    }


def test_routes_match_exactly_and_a_refusal_keeps_the_connection(rig):
    model, relay = rig()
    client = relay.client()
    targets = ["/predict/", "/Predict", "//predict", "/%70redict", "/predict?", "/a/../predict"]
    refused = [("POST", target) for target in targets]
    refused += [
        ("PUT", "/predict"),
        ("post", "/predict"),
        ("GET", "/search"),
        ("GET", "/search?q=2"),
    ]
    for method, target in refused:
        status, body = client.call(method, target)
        assert (status, error_code(body), client.reply.will_close) == (404, "harness_route", False)
    assert model.requests == []
    assert client.call("GET", "/search?q=1", None) == (200, b"ok")
    assert relay.exchange(b"HEAD /predict HTTP/1.1\r\n\r\n").endswith(b"\r\n\r\n")
    assert relay.stop() == {"sent": 1, "answered": 1, "refused": len(refused) + 1}


def test_malformed_requests_never_reach_the_model(rig):
    model, relay = rig()
    requests = [
        POST + b"Content-Length: 5\r\n" + CHUNKED + b"0\r\n\r\n" + GET + b"\r\n",
        b"POST http://127.0.0.1/predict HTTP/1.1\r\n\r\n",
        b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n",
        GET + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        GET + b"X: " + b"x" * 40_000 + b"\r\n\r\n",
        b"GET /info HTTP/1.1\n\n",
        POST + CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
        POST + b"Content-Length: 5\r\n\r\nabc",
        GET,
    ]
    for request in requests:
        head, body = relay.exchange(request).split(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 400 ") and error_code(body) == "harness_malformed"
    assert model.requests == []
    assert relay.stop() == {"refused": len(requests)}


@pytest.mark.parametrize(
    ("settings", "chunked", "status", "counts"),
    [
        ({"routes": []}, False, 404, {"refused": 1}),
        ({"body_bytes": len(LARGE) - 1}, False, 413, {"too_large": 1}),
        ({"body_bytes": 10}, True, 413, {"too_large": 1}),
        ({"body_bytes": 500_000}, True, 413, {"too_large": 1, **FAILED}),
        ({"calls": 0}, False, 429, {"over_budget": 1}),
    ],
)
def test_a_client_that_is_still_sending_reads_its_refusal(rig, settings, chunked, status, counts):
    model, relay = rig(**settings)
    assert relay.client().call(body=pieces(LARGE) if chunked else LARGE)[0] == status
    assert model.requests == []
    assert relay.stop() == counts


def test_a_body_over_the_limit_is_refused_even_if_it_comes_with_its_head(rig):
    model, relay = rig(body_bytes=1)
    refusal = relay.exchange(POST + b"Content-Length: 2\r\n\r\nab")
    assert refusal.startswith(b"HTTP/1.1 413 ") and b"Connection: close" in refusal
    assert model.requests == []
    assert error_code(relay.client().call(body=b"a")[1]) == "model_too_large"
    assert relay.stop() == {"too_large": 2, **FAILED}


def test_expect_continue_is_answered_even_if_the_body_comes_with_its_head(rig):
    _, relay = rig()
    request = POST + b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\na"
    assert relay.exchange(request) == b"HTTP/1.1 100 Continue\r\n\r\n" + OK


def test_a_body_that_comes_with_a_reply_to_head_is_not_passed_on(rig):
    _, relay = rig()
    assert relay.exchange(b"HEAD /info HTTP/1.1\r\n\r\n") == OK.removesuffix(b"ok")


def test_a_model_may_answer_before_it_has_read_the_request(rig):
    def serve(connection, _address):
        with connection:
            if connection.recv(100):
                connection.sendall(b"HTTP/1.1 422 No\r\nContent-Length: 2\r\n\r\nno")

    model, relay = rig()
    model.serve = serve
    assert relay.client().call(body=LARGE * 5) == (422, b"no")
    assert relay.stop() == {"sent": 1, "answered": 1}


def test_the_budget_holds_under_concurrency(rig):
    model, relay = rig(calls=20)
    clients = [relay.client() for _ in range(50)]
    with ThreadPoolExecutor(16) as pool:
        statuses = sorted(pool.map(lambda client: client.call()[0], clients))
    assert statuses == [200] * 20 + [429] * 30
    assert len(model.requests) == 20
    assert relay.stop() == {"sent": 20, "answered": 20, "over_budget": 30}


def test_connections_past_the_limit_wait_and_are_then_served(rig):
    arrived, go = threading.Semaphore(0), threading.Event()

    def script(connection, _body):
        arrived.release()
        go.wait(PATIENCE)
        connection.sendall(OK)

    _, relay = rig(script)
    connections = [relay.connect() for _ in range(CONNECTIONS + 5)]
    for connection in connections:
        connection.sendall(GET + b"\r\n")
    assert all(arrived.acquire(timeout=PATIENCE) for _ in range(CONNECTIONS))
    assert not arrived.acquire(timeout=0.4)
    go.set()
    # None of these closes its connection, so idle ones have to give way.
    assert all(read_until(connection, b"ok").startswith(STATUS) for connection in connections)


def test_a_busy_connection_gives_way_to_one_that_waits(rig):
    _, relay = rig(calls=10**9)
    busy = relay.client()
    for _ in range(CONNECTIONS):
        busy.call()
        relay.connect().sendall(GET)
    deadline = time.monotonic() + 5
    while not busy.reply.will_close:
        assert busy.call()[0] == 200
        assert time.monotonic() < deadline


def test_unacceptable_replies_become_502_and_nothing_of_them_passes(rig):
    model, relay = rig()
    replies = [
        b"HTTP/1.1 307 X\r\nLocation: /canary\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 101 X\r\nUpgrade: canary\r\n\r\n" + OK,
        STATUS + b"Content-Length: 6\r\nContent-Length: 6\r\n\r\ncanary",
        STATUS + b"Content-Length: 7\r\n\r\ncanary",
        STATUS + CHUNKED + b"canary\r\n",
        STATUS + b"X: " + b"canary" * 7000 + b"\r\n\r\n",
        b"HTTP/1.1 102 canary\r\n\r\n" * 9 + OK,
        b"canary\n",
        b"",
    ]
    client = relay.client()
    for reply in replies:
        model.script = then_close(reply)
        status, body = client.call()
        assert status == 502 and b"canary" not in body
        assert error_code(body) == ("model_malformed" if reply else "model_closed")
    assert len(model.requests) == len(replies)
    assert relay.stop() == {"sent": len(replies), "failed": len(replies)}
    assert {call[1] for call in relay.calls()} == {"000"}


def test_an_error_status_is_an_answer(rig):
    _, relay = rig(b"HTTP/1.1 500\r\nContent-Length: 2\r\n\r\nno")
    assert relay.client().call() == (500, b"no")
    assert relay.stop() == {"sent": 1, "answered": 1}


def test_a_model_that_is_not_listening_gives_502(rig):
    _, relay = rig(listening=False)
    assert relay.client().call()[0] == 502
    assert relay.stop() == FAILED


def test_a_reply_declared_over_the_limit_gives_502(rig):
    _, relay = rig(STATUS + b"Content-Length: 100001\r\n\r\n", body_bytes=100_000)
    status, body = relay.client().call()
    assert (status, error_code(body)) == (502, "model_too_large")
    assert relay.stop() == {"too_large": 1, **FAILED}


@pytest.mark.parametrize(
    ("reply", "counts"),
    [
        pytest.param(STATUS + b"\r\n" + LARGE, {"too_large": 1, **FAILED}, id="over the limit"),
        pytest.param(STATUS + CHUNKED + b"2\r\nok\r\n", FAILED, id="no last chunk"),
        pytest.param(STATUS + b"Content-Length: 100000\r\n\r\nok", FAILED, id="short"),
    ],
)
def test_a_stream_that_goes_wrong_is_visibly_cut_off(rig, reply, counts):
    _, relay = rig(then_close(reply), body_bytes=100_000)
    with pytest.raises(http.client.IncompleteRead) as cut:
        relay.client().call()
    assert len(cut.value.partial) <= 100_000 and b"HTTP" not in cut.value.partial
    assert relay.stop() == counts
    assert [note.split(":")[1] for note in relay.notes] == [' cut off "POST /predict"']


@pytest.mark.parametrize(
    "opening", [b"", STATUS + b"X: ", STATUS + b"Content-Length: 9999\r\n\r\n"]
)
def test_a_silent_or_dripping_model_gives_504(rig, opening):
    def script(connection, _body):
        connection.sendall(opening)
        while opening:
            connection.sendall(b"x")
            time.sleep(0.05)

    _, relay = rig(script, call_seconds=0.5)
    status, body = relay.client().call()
    assert (status, error_code(body)) == (504, "model_timeout")
    assert relay.stop() == FAILED


def test_a_late_reply_is_not_given_to_the_next_call(rig):
    model, relay = rig(call_seconds=0.5)
    client = relay.client()
    assert client.call()[0] == 200
    model.script = b""
    assert client.call()[0] == 504
    model.script = OK
    assert client.call()[0] == 200
    assert model.requests[1][2] != model.requests[2][2]


def test_a_model_that_never_pauses_is_cut_off_at_the_deadline(rig):
    def script(connection, _body):
        connection.sendall(STATUS + CHUNKED)
        while True:
            connection.sendall(b"1\r\nx\r\n" * 50_000)

    _, relay = rig(script, call_seconds=0.5, body_bytes=2**40)
    assert not relay.exchange(GET + b"\r\n").endswith(b"0\r\n\r\n")
    assert relay.stop() == FAILED


def test_a_dripping_harness_gives_408(rig):
    _, relay = rig(call_seconds=0.5)
    connection = relay.connect()
    connection.sendall(GET + b"X: ")
    while not select.select([connection], [], [], 0.05)[0]:
        connection.sendall(b"x")
    assert read_to_end(connection).startswith(b"HTTP/1.1 408 ")
    assert relay.stop() == {"refused": 1}


@pytest.mark.parametrize("habit", ["appends", "adds later", "closes"])
def test_a_connection_with_anything_on_it_is_not_reused(rig, habit):
    answered, misbehaved = threading.Event(), threading.Event()
    extra = STATUS + b"Content-Length: 6\r\n\r\ncanary"

    def script(connection, _body):
        connection.sendall(OK + extra if habit == "appends" else OK)
        answered.wait(PATIENCE)
        if habit == "adds later":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(extra)
        elif habit == "closes":
            connection.shutdown(socket.SHUT_WR)
        misbehaved.set()

    model, relay = rig(script)
    client = relay.client()
    assert client.call() == (200, b"ok")
    answered.set()
    assert misbehaved.wait(PATIENCE)
    assert client.call() == (200, b"ok")
    assert len(model.requests) == 2


def test_an_idle_connection_to_the_model_is_not_reused(rig):
    model, relay = rig()
    client = relay.client()
    client.call()
    # The pause is inside the request, where only the check at the moment of reuse sees it.
    client.sock.sendall(GET)
    time.sleep(1.2)
    client.sock.sendall(b"\r\n")
    assert read_until(client.sock, b"ok") == OK
    assert model.requests[0][2] != model.requests[1][2]


def test_a_request_is_not_repeated_when_a_reused_connection_closes(rig):
    model, relay = rig()
    client = relay.client()
    client.call()
    model.script = then_close(b"")
    assert client.call(body=b"once")[0] == 502
    assert [body for _, body, _ in model.requests] == [b"item", b"once"]


def test_ready_waits_for_the_port(rig):
    model, relay = rig(listening=False)
    assert stays_silent(relay.control)
    model.listen()
    assert relay.event() == {"event": "ready"}


def test_ready_waits_for_200_from_every_path_and_counts_nothing(rig):
    loaded = threading.Event()

    def script(connection, _body):
        healthy = loaded.is_set() or model.requests[-1][0].target == b"/live"
        connection.sendall(OK if healthy else OK.replace(b"200", b"503"))

    model, relay = rig(script, listening=False, ready=["/live", "/health"])
    model.listen()
    assert stays_silent(relay.control)
    loaded.set()
    assert relay.event() == {"event": "ready"}
    assert relay.stop() == {}


@pytest.mark.parametrize("status", [200, 404, 405, 501])
def test_an_optional_path_is_ready_if_it_answers_or_does_not_exist(rig, status):
    model, _ = rig(OK.replace(b"200", b"%d" % status), ready=["?/health"])
    assert [request.target for request, *_ in model.requests] == [b"/health"]


@pytest.mark.parametrize(
    ("path", "status"), [("?/health", 503), ("?/health", 500), ("?/health", 401), ("/health", 404)]
)
def test_other_answers_are_not_ready(rig, path, status):
    model, relay = rig(OK.replace(b"200", b"%d" % status), listening=False, ready=[path])
    model.listen()
    assert stays_silent(relay.control)
    model.script = OK
    assert relay.event() == {"event": "ready"}


def test_the_first_distinct_refused_routes_are_noted_escaped_and_cut_short(rig):
    _, relay = rig(calls=0)
    client = relay.client()
    others = [f"/{number}" for number in range(20)]
    for target in ["/predcit", "/predcit", '/"\\', "/" + "x" * 5000, *others, "/predict"]:
        client.call("POST", target, b"canary", Authorization="canary")
    relay.exchange(b"GET /canary\x1b[2J HTTP/1.1\r\n\r\n")
    relay.stop()
    *routes, budget, malformed = relay.notes
    assert len(routes) == LINES_OF_A_KIND
    assert routes[0].startswith('relay: 404 "POST /predcit": ') and "model.routes" in routes[0]
    assert routes[1].startswith(r'relay: 404 "POST /\"\\": ')
    assert routes[2].startswith(f'relay: 404 "POST /{"x" * 94}"...: ')
    assert budget.startswith("relay: 429 ") and malformed.startswith("relay: 400 (no request line)")


@pytest.mark.parametrize(
    ("key", "value", "status"),
    [("body_bytes", 1, 413), ("calls", 0, 429), ("call_seconds", 0.5, 504)],
)
def test_a_limit_that_is_reached_is_noted_with_its_plan_key(rig, key, value, status):
    _, relay = rig(b"", **{key: value})
    answered, body = relay.client().call()
    relay.stop()
    message = json.loads(body)["error"]["message"]
    assert answered == status and message.endswith(f"Raise limits.{key}.")
    assert relay.notes == [f'relay: {status} "POST /predict": {message}']


def test_the_relay_does_not_mistake_itself_for_the_model():
    # In a namespace with two source ports, connecting to one of them soon meets itself.
    set_up = (
        "import fcntl, os, socket, struct, sys;"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
        "os.write(os.open('/proc/sys/net/ipv4/ip_local_port_range', os.O_WRONLY), b'50000 50001');"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    wrapper = ["unshare", "--map-root-user", "--net", "python3", "-c", set_up]
    with contextlib.closing(Relay(50000, wrapper=wrapper)) as relay:
        assert error_code(relay.client().call()[1]) == "model_closed"
        assert stays_silent(relay.control)
        assert relay.stop() == FAILED


def test_stop_counts_a_call_under_way_as_failed(rig):
    arrived = threading.Event()
    _, relay = rig(lambda *_: arrived.set())
    relay.connect().sendall(GET + b"\r\n")
    assert arrived.wait(PATIENCE)
    assert relay.stop() == FAILED


def test_the_relay_ends_with_the_runner(rig):
    _, relay = rig()
    relay.control.close()
    assert relay.process.wait(PATIENCE) == 0


def test_no_counts_are_given_if_the_log_cannot_be_written(rig):
    _, relay = rig(log=Path("/dev/full"))
    relay.client().call()
    relay.control.send(b"stop")
    assert relay.control.recv(4096) == b""
    assert relay.process.wait(PATIENCE) == 1
    assert relay.process.stdout.read().startswith(b"relay: stopped by OSError at ")


@pytest.mark.parametrize(
    ("orders", "descriptors", "cause"),
    [
        (b"[", 0, b"JSON object"),
        ({"port": 1}, 0, b"must be exactly"),
        ({**SETTINGS, "port": 0}, 0, b"port must be"),
        ({**SETTINGS, "port": 1, "ready": ["/a\r\nb"]}, 0, b"ready holds"),
        ({**SETTINGS, "port": 1, "ready": ["??/a"]}, 0, b"ready holds"),
        ({**SETTINGS, "port": 1, "routes": ["/predict"]}, 0, b"routes holds"),
        ({**SETTINGS, "port": 1}, 1, b"must come with"),
        ({**SETTINGS, "port": 1}, 2, b"must be a listening socket"),
    ],
)
def test_bad_orders_are_named(orders, descriptors, cause):
    with socket.socket(socket.AF_UNIX) as idle:
        process, control = start("relay", orders, [idle.fileno()] * descriptors)
    with control:
        output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 2 and cause in output


def test_bad_usage_is_named():
    for arguments, cause in [([], b"usage"), (["relay"], b"SOCK_SEQPACKET")]:
        result = subprocess.run([RUN, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
        assert result.returncode == 2 and cause in result.stderr


def test_the_folder_works_alone_under_another_name_and_stays_unchanged(tmp_path):
    app = shutil.copytree(RUN.parent, tmp_path / "app", ignore=lambda *_: ["__pycache__"])
    before = sorted(app.iterdir())
    process, control = start("probe", {"probes": []}, run=app / "run")
    with process, control:
        assert json.loads(control.recv(4096)) == {"results": []}
    assert sorted(app.iterdir()) == before
