"""Stock servers and their own clients through the real relay. Run by `make test-servers`."""

import contextlib
import http.client
import json
import os
import select
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from heldout.config import protocols
from heldout_node.runner.network import Network
from relay_rig import Relay, without_routes
from rig import CLIENT, until

PROGRAMS = Path(__file__).with_name("programs")
INSTALLED = Path(__file__).parents[2] / "build" / "servers"
BIN = INSTALLED / "venv" / "bin"
PORT = 8000


class Stage:
    """A server, the relay and clients, in a network namespace that has only loopback."""

    def __init__(self, folder, cleanup):
        self._cleanup, self._network = cleanup, Network(isolated=True)
        env = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(folder), "HELDOUT_PORT": str(PORT)}
        env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
        self._where = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL}

    def program(self, name, argument):
        command = [BIN / "python", PROGRAMS / f"{name}.py", str(argument)]
        return self._network.call(
            lambda: subprocess.check_output(command, timeout=300, **self._where)
        )

    def serve(self, protocol, command, name=None):
        """The relay starts first, so the server is watched through the whole of its start-up."""
        self.routes, ready = protocols.routes(protocol, name), protocols.ready(protocol, name)
        self.relay = self._network.call(lambda: Relay(PORT, routes=self.routes, ready=ready))
        self._cleanup.callback(self.relay.close)
        self._server = self._network.call(
            lambda: subprocess.Popen(command, start_new_session=True, **self._where)
        )
        self._cleanup.callback(self._stop)

    def _stop(self):
        with self._server, contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)

    def is_ready(self, seconds=1):
        assert self._server.poll() is None, "the server has ended"
        return bool(select.select([self.relay.control], [], [], seconds)[0])

    def wait_until_ready(self):
        until(self.is_ready, 300)
        assert self.relay.event() == {"event": "ready"}

    def ask(self, client):
        """What the client is told through the relay, which must be what it is told directly."""
        answers = json.loads(self.program(client, self.relay.tcp_port))
        assert answers == json.loads(self.program(client, PORT))
        return answers

    def status(self, route, port=PORT, body=None):
        """None if nothing listens."""

        def call():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as link:
                with contextlib.suppress(ConnectionRefusedError):
                    link.request(*route.split(), body)
                    reply = link.getresponse()
                    reply.read()
                    return reply.status
                return None

        return self._network.call(call)

    def check_routes(self, management):
        """The protocol's metadata passes. Each of `management` works, but only directly."""
        port = self.relay.tcp_port
        metadata = [route for route in self.routes if route.startswith("GET ")]
        assert {r: self.status(r, port) for r in metadata} == dict.fromkeys(metadata, 200)
        relayed = {route: self.status(route, port, body) for route, body in management.items()}
        assert relayed == dict.fromkeys(management, 404)
        counts = self.relay.stop()
        assert counts == dict.fromkeys(["sent", "answered"], counts["sent"]) | {
            "refused": len(management)
        }
        direct = {route: self.status(route, PORT, body) for route, body in management.items()}
        assert direct == dict.fromkeys(management, 200)


@pytest.fixture
def stage(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Stage(tmp_path, cleanup)


def llama_server(*options):
    fixed = f"--host 127.0.0.1 --port {PORT} --offline --threads 1 --model tiny.gguf"
    return [INSTALLED / "llama" / "bin" / "llama-server", *fixed.split(), *options]


def test_the_openai_client_and_llama_cpp(stage):
    stage.program("write_gguf", "tiny.gguf")
    options = "--chat-template chatml --embeddings --pooling mean --props --slot-save-path ."
    stage.serve("openai", llama_server(*options.split()))
    stage.wait_until_ready()
    answers = stage.ask("ask_openai")
    for api in ("chat", "response"):
        assert len(answers[f"{api} pieces"]) == answers[api].count("word") == 8
        assert "".join(answers[f"{api} pieces"]) == answers[api]
    assert answers["completion"].count("word") == 8
    assert len(answers["embedding"]) == 64
    stage.check_routes(
        {
            "GET /slots": None,
            "POST /slots/0?action=save": '{"filename": "prompt.bin"}',
            "POST /props": "{}",
            "POST /lora-adapters": "[]",
        }
    )


def test_llama_cpp_is_not_ready_while_it_loads(stage, tmp_path):
    os.mkfifo(tmp_path / "tiny.gguf")  # weights that never arrive
    stage.serve("openai", llama_server())
    until(lambda: stage.status("GET /health") == 503)
    assert not stage.is_ready()


def test_mlflow(stage):
    stage.program("write_mlflow", "model")
    options = f"models serve -m model --env-manager local --host 127.0.0.1 --port {PORT}"
    stage.serve("mlflow", [BIN / "mlflow", *options.split()])
    stage.wait_until_ready()
    assert stage.ask("ask_mlflow")["doubled"] == [2, 4, 6]
    # It has no management routes. These are all that it serves beside the protocol's.
    stage.check_routes(dict.fromkeys(["GET /docs", "GET /redoc", "GET /openapi.json"]))


def test_kserve(stage, tmp_path):
    (tmp_path / "loading").touch()
    stage.serve("kserve", [BIN / "python", PROGRAMS / "serve_kserve.py"], "doubler")
    until(lambda: stage.status("GET /v2/health/ready") == 200)
    assert not stage.is_ready()
    (tmp_path / "loading").unlink()
    stage.wait_until_ready()
    answers = stage.ask("ask_kserve")
    assert answers == {"live": True, "ready": True, "model ready": True, "doubled": [2, 4, 6]}
    stage.check_routes(dict.fromkeys(["GET /metrics", "POST /v2/repository/models/doubler/unload"]))


def test_kserve_as_a_folder_image_in_a_whole_run(simulated):
    image = simulated.image("#!/bin/sh\nPYTHONPATH=/app/lib exec python3 /app/serve_kserve.py\n")
    shutil.copy(PROGRAMS / "serve_kserve.py", image)
    shutil.copytree(INSTALLED / "kserve", image / "lib")
    harness = """
import urllib.request
assert call(b"", "/v2/repository/models/doubler/unload")[0] == 404
tensor = {"name": "x", "shape": [3], "datatype": "INT64", "data": [1, 2, 3]}
url = os.environ["HELDOUT_MODEL_URL"] + "/v2/models/doubler/infer"
body, headers = json.dumps({"inputs": [tensor]}).encode(), {"Content-Type": "application/json"}
reply = urllib.request.urlopen(urllib.request.Request(url, body, headers))
score(float(json.load(reply)["outputs"][0]["data"] == [2, 4, 6]))
"""
    model = {"image": str(image), "protocol": "kserve", "name": "doubler"}
    plan = simulated.plan(harness_program=CLIENT + harness, model=model)
    ran = simulated.run(without_routes(plan))
    shutil.rmtree(image)
    assert (ran.ending, ran.result["metrics"]) == ((0, "succeeded", None), {"accuracy": 1})
    counts = ran.record["summary"]["counts"]
    assert (counts["answered"], counts["refused"]) == (1, 1)
