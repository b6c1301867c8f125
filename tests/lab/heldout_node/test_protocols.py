"""Named protocols, and what the relay promises, in whole runs."""

import typing

import pytest

from heldout.config import protocols
from relay_rig import without_routes
from rig import CLIENT, ECHO_MODEL

CHAT = "/v1/chat/completions"
# Like llama.cpp, it listens and lists its models while it is still loading.
SLOW_MODEL = """
import http.server, itertools, os, threading
asked, loaded = itertools.count(), threading.Event()
together, seen = threading.Barrier(4, timeout=20), threading.Event()
class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status):
        self.send_response(status)
        self.end_headers()
    def do_GET(self):
        if self.path == "/health" and next(asked) == 40:
            loaded.set()
        self.answer(200 if loaded.is_set() or self.path == "/v1/models" else 503)
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if body == b"together":
            together.wait()
        self.answer(200 if loaded.is_set() else 503)
        if body == b"stream":
            self.wfile.write(b"data: first\\n\\n")
            self.wfile.write(b"data: last\\n\\n" if seen.wait(20) else b"held back")
        elif body == b"seen":
            seen.set()
address = ("127.0.0.1", int(os.environ["HELDOUT_PORT"]))
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""
# It speaks only TCP. The model ends its stream only once told that the start has been seen.
TCP_HARNESS = f"""
import concurrent.futures, urllib.request
def post(body):
    return urllib.request.urlopen(os.environ["HELDOUT_MODEL_URL"] + "{CHAT}", body)
stream = post(b"stream")
assert stream.readline() == b"data: first\\n"
post(b"seen").read()
assert stream.read() == b"\\ndata: last\\n\\n"
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    assert list(pool.map(lambda body: post(body).read(), [b"together"] * 4)) == [b""] * 4
score(1)
"""


def counts(ran):
    return {name: count for name, count in ran.record["summary"]["counts"].items() if count}


@pytest.mark.parametrize("protocol", typing.get_args(protocols.Protocol))
def test_inference_comes_first_and_all_else_is_read_only(protocol):
    routes = [route.split() for route in protocols.routes(protocol, "m")]
    main = {"openai": CHAT, "kserve": "/v2/models/m/infer", "mlflow": "/invocations"}[protocol]
    assert routes[0] == ["POST", main]
    inference = ("/completions", "/embeddings", "/responses", "/infer", "/invocations")
    assert all(method == "GET" or path.endswith(inference) for method, path in routes)


@pytest.mark.parametrize("name", [None, "", "..", "a/b", "a?b", "a b", "a\n"])
@pytest.mark.parametrize("lookup", [protocols.routes, protocols.ready])
def test_kserve_needs_a_name_that_is_one_path_segment(lookup, name):
    with pytest.raises(ValueError, match=r"model\.name"):
        lookup("kserve", name)


def test_a_tcp_harness_gets_a_loaded_model_streams_and_concurrent_calls(anywhere):
    plan = anywhere.plan(SLOW_MODEL, CLIENT + TCP_HARNESS, model={"protocol": "openai"})
    ran = anywhere.run(without_routes(plan))
    assert ran.ending == (0, "succeeded", None)
    assert counts(ran) == {"sent": 6, "answered": 6}


def test_a_harness_on_the_nodes_network_gets_the_socket_and_no_url(anywhere):
    harness = 'assert call(b"x") == (200, b"x")\nscore(float("HELDOUT_MODEL_URL" in os.environ))'
    sealed = anywhere.seal("--allow", "node-network")
    ran = anywhere.run(
        anywhere.plan(ECHO_MODEL, CLIENT + harness, sealed, harness={"network": "node"})
    )
    assert (ran.ending, ran.result["metrics"]) == ((0, "succeeded", None), {"accuracy": 0})


def test_refusals_are_counted_in_the_record_and_explained_to_the_evaluator_alone(simulated):
    harness = f"""
assert call(b"x", "/v1/" + "mistyped")[0] == 404
statuses = [call(b"x" * size, "{CHAT}")[0] for size in (11, 11, 10, 1, 1, 1)]
assert statuses == [413, 413, 200, 429, 429, 429]
score(1)
"""
    # This model answers no GET at all, and is ready all the same.
    tables = {"model": {"protocol": "openai"}, "limits": {"calls": 1, "body_bytes": 10}}
    ran = simulated.run(without_routes(simulated.plan(ECHO_MODEL, CLIENT + harness, **tables)))
    assert ran.ending == (0, "succeeded", None)
    assert counts(ran) == {"sent": 1, "answered": 1, "refused": 1, "too_large": 2, "over_budget": 3}
    route, body, budget = (simulated.open(ran.bundle) / "logs/relay.log").read_text().splitlines()
    assert '"POST /v1/mistyped"' in route and "mistyped" not in f"{ran.record}{ran.stderr}"
    assert "limits.body_bytes" in body and "limits.calls" in budget
