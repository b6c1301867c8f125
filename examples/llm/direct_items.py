"""direct_items.py NAME: scores a task with no run, relay or adapter, and compares with the lab.

compare_items.sh runs it in an empty network namespace. The stock tool runs in its image under plain
Apptainer, since Inspect's `local` sandbox would otherwise run the model's commands on this machine.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from pyroute2 import IPRoute

from heldout_images import tools

NAME = sys.argv[1]
BUILT, OUT = Path.cwd().parent, Path(f"{NAME}.direct").absolute()
MODEL, JUDGE = 8000, 8001


def serve(port: int, stack: ExitStack) -> str:
    env = os.environ | {"GGUF": f"{BUILT}/smollm2.gguf", "HELDOUT_PORT": str(port)}
    env |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with open(OUT / f"server-{port}.log", "wb") as log:
        server = subprocess.Popen(BUILT / "llama-cpp-python/run", env=env, stdout=log, stderr=log)
    stack.enter_context(server)
    stack.callback(server.kill)
    while server.poll() is None:
        with socket.socket() as caller:
            if caller.connect_ex(("127.0.0.1", port)) == 0:
                return f"http://127.0.0.1:{port}/v1"
        time.sleep(0.5)
    sys.exit(f"The server did not start. See {log.name}.")


def call(tool: str, *command: str) -> None:
    binds = [f"{Path.cwd()}/task:/data:ro", f"{OUT}:/out"]
    binds += [f"{BUILT}/tokenizer:/inputs:ro"] if tool == "lm-eval" else []
    options = ["--userns", "--containall", "--pwd=/data", f"--bind={','.join(binds)}"]
    start = [tools.apptainer(), "--quiet", "exec", *options, BUILT / f"{tool}.sif", "env"]
    subprocess.run([*start, "HF_HUB_OFFLINE=1", *command], stdout=sys.stderr, check=True)


def lm_eval(stack: ExitStack) -> tuple[float, list]:
    """The score, and each item's likeliest choice and mark."""
    model = f"model=smollm2,base_url={serve(MODEL, stack)}/completions,tokenized_requests=False"
    options = ["--model_args", f"{model},tokenizer_backend=huggingface,tokenizer=/inputs"]
    options += ["--model", "local-completions", "--log_samples", "--output_path", "/out"]
    call("lm-eval", "lm-eval", "run", "--tasks", f"{NAME}.yaml", *options)
    [results], [samples] = OUT.rglob("results_*.json"), OUT.rglob("samples_*.jsonl")
    each = []
    for sample in lines(samples):
        likelihoods = [float(reply[0][0]) for reply in sample["resps"]]
        each.append([str(likelihoods.index(max(likelihoods))), sample["acc"]])
    return json.loads(results.read_bytes())["results"][NAME]["acc,none"], each


def inspect(stack: ExitStack) -> tuple[float, list]:
    """The score, and each sample's answer and mark."""
    env = [f"OWN_BASE_URL={serve(MODEL, stack)}", "OWN_API_KEY=unused"]
    options = ["--model", "openai-api/own/smollm2", "--max-samples", "1", "--display", "none"]
    options += ["--log-dir", "/out", "--log-format", "json"]
    if NAME == "judged":
        env += [f"JUDGE_BASE_URL={serve(JUDGE, stack)}", "JUDGE_API_KEY=unused"]
        options += ["--model-role", "grader=openai-api/judge/smollm2"]
    else:
        options += ["-T", "sandbox=local"]
    call("inspect", *env, "inspect", "eval", f"{NAME}.py", *options)
    [log] = (json.loads(path.read_bytes()) for path in OUT.glob(f"*_{NAME}_*.json"))
    marks = {sample["sample_id"]: sample["value"] for sample in log["reductions"][0]["samples"]}
    each = [[s["output"]["completion"], marks[s["id"]]] for s in log["samples"]]
    return log["results"]["scores"][0]["metrics"]["accuracy"]["value"], each


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


OUT.mkdir()
with IPRoute() as network:
    network.link("set", index=1, state="up")
with ExitStack() as servers:
    metric, tool = ("acc", lm_eval) if NAME == "choice" else ("accuracy", inspect)
    expected, each = tool(servers)
attested = json.loads(Path(f"{NAME}.json").read_bytes())["metrics"][metric]
items = lines(Path(f"{NAME}.opened/out/items.jsonl"))
print(f"{NAME}: {attested} in the lab, {expected:.4f} without heldout, on {len(items)} items")
if attested != round(expected, 4):
    sys.exit("The scores differ.")
if not 0 < attested < 1:
    sys.exit("A score of 0 or 1 could agree by accident.")
if each != [[item["answer"], item["metrics"][metric]] for item in items]:
    sys.exit("The scores agree, but the items' results differ.")
print("Each item's result is the same.")
