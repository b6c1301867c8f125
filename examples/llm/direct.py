"""Prints each tool's score with no heldout: no image, relay or adapter. compare.sh runs it."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BUILT = Path.cwd().parent
MODEL = str(BUILT / "llm.weights")
LOGS = Path.cwd() / "direct"
ENV = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(LOGS), "XDG_DATA_HOME": str(LOGS)}


@contextmanager
def server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [f"{BUILT}/transformers-serve.venv/bin/transformers", "serve", MODEL]
    command += ["--host", address[0], "--port", str(address[1])]
    with open(LOGS / "server.log", "wb") as log:
        process = subprocess.Popen(command, env=ENV, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 600
        while not accepts(address):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server did not start. See {log.name}.")
            time.sleep(0.5)
        yield f"http://{address[0]}:{address[1]}/v1"
    finally:
        process.kill()
        process.wait()


def accepts(address: tuple[str, int]) -> bool:
    with socket.socket() as caller:
        return caller.connect_ex(address) == 0


def call(tool: str, *arguments: str, **env: str) -> None:
    command = [f"{BUILT}/{tool}.venv/bin/{tool}", *arguments]
    subprocess.run(command, cwd="task", env=ENV | env, stdout=sys.stderr, check=True)


def lm_eval(url: str) -> float:
    model = ["--model", "local-chat-completions", "--apply_chat_template"]
    model += ["--model_args", f"model={MODEL},base_url={url}/chat/completions"]
    call("lm-eval", "run", "--tasks", "quiz.yaml", *model, "--output_path", f"{LOGS}/lm-eval")
    [path] = LOGS.glob("lm-eval/*/results_*.json")
    return float(json.loads(path.read_bytes())["results"]["quiz"]["exact_match,last-word"])


def inspect(url: str) -> float:
    options = ["--model", f"openai-api/local/{MODEL}", "--max-retries", "0", "--display", "plain"]
    options += ["--log-dir", f"{LOGS}/inspect", "--log-format", "json"]
    call("inspect", "eval", "quiz.py", *options, LOCAL_BASE_URL=url, LOCAL_API_KEY="unused")
    [path] = LOGS.glob("inspect/*_quiz_*.json")
    [score] = json.loads(path.read_bytes())["results"]["scores"]
    return float(score["metrics"]["accuracy"]["value"])


LOGS.mkdir()
with server() as url:
    print(json.dumps({"lm-eval": lm_eval(url), "inspect": inspect(url)}))
