"""direct.py SERVER: prints the model's answers to the quiz, with no heldout and no image."""

import http.client
import json
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import closing, suppress
from pathlib import Path

plan = tomllib.loads(Path("plan.toml").read_text())
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]


def call(method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request(method, path, body, {"Content-Type": "application/json"})
        reply = link.getresponse()
        return reply.status, reply.read()


def is_ready() -> bool:
    with suppress(ConnectionError):
        return call("GET", "/health")[0] == 200
    return False


def answer(question: str) -> str:
    request = json.dumps(plan["harness"]["builtin"]["request"])
    body = request.replace("{input}", json.dumps(question)[1:-1])
    reply = json.loads(call("POST", "/v1/chat/completions", body)[1])
    return reply["choices"][0]["message"]["content"].strip()


env = plan["model"]["env"] | {"LLAMA_ARG_MODEL": "model.gguf", "LLAMA_ARG_PORT": str(port)}
with (
    open("direct.log", "wb") as log,
    subprocess.Popen([sys.argv[1]], env=env, stdout=log, stderr=log) as server,
):
    try:
        deadline = time.monotonic() + 600
        while not is_ready():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("The server did not start. See direct.log.")
            time.sleep(0.5)
        items = map(json.loads, Path("quiz.jsonl").read_text().splitlines())
        print(json.dumps([(answer(item["input"]), item["target"]) for item in items]))
    finally:
        server.kill()
