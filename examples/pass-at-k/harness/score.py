"""A harness for pass@k: the chance that at least one of k programs by the model is right.

It needs containers/heldout_sandbox.py beside it. The sandbox gets each test's arguments but never
its expected value, so a program cannot pass by reading the tests or by exiting with status 0.
"""

import json
import math
import os
import re
import sys
import urllib.request
from pathlib import Path
from statistics import fmean

from heldout_sandbox import Sandbox

SAMPLES = int(os.environ.get("SAMPLES", "5"))
CALLER = """
import json, sys, solution
function = getattr(solution, sys.argv[1])
json.dump([function(*arguments) for arguments in json.load(sys.stdin)], open("values.json", "w"))
"""


def program(prompt: str, seed: int) -> str:
    """Have the model complete a function, which ends at the first line that is not indented."""
    request = {"model": os.environ["MODEL_NAME"], "prompt": prompt, "seed": seed}
    request |= {"temperature": 0.6, "max_tokens": 48, "stop": ["\n\n\n", "\ndef "]}
    url = f"{os.environ['HELDOUT_MODEL_URL']}/v1/completions"
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(url, json.dumps(request).encode(), headers)
    with urllib.request.urlopen(call) as reply:
        return prompt + re.split(r"\n\S", json.load(reply)["choices"][0]["text"])[0]


def passes(code: str, problem: dict) -> bool:
    arguments, expected = zip(*problem["tests"], strict=True)
    with Sandbox() as sandbox:  # a fresh one, so that no program can affect the next
        try:
            sandbox.write("solution.py", code)
            command = ["python3", "-c", CALLER, problem["function"]]
            done = sandbox.run(command, json.dumps(arguments).encode())
            return done.status == 0 and json.loads(sandbox.read("values.json")) == list(expected)
        except (OSError, ValueError, RecursionError):  # whatever the program left is its own fault
            return False


def pass_at(k: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(SAMPLES - right, k) / math.comb(SAMPLES, k)


def main() -> None:
    if "HELDOUT_SHARD" in os.environ:
        sys.exit("pass@k is not a share of items marked 0 or 1. Run without --shards.")
    ks = {f"pass@{k}": k for k in range(1, SAMPLES + 1)}
    names = json.loads(os.environ["HELDOUT_METRICS"])
    if unknown := set(names) - ks.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(ks)}. Raise SAMPLES, or rename it.")
    first_seed, items = int(os.environ.get("HELDOUT_SEED", "0")) * SAMPLES, []
    with open("/data/problems.jsonl") as problems:
        for number, problem in enumerate(map(json.loads, problems), 1):
            programs = [program(problem["prompt"], first_seed + n) for n in range(SAMPLES)]
            passed = [passes(code, problem) for code in programs]
            item = {"item": number, "input": problem["prompt"], "label": problem["tests"]}
            marks = {name: pass_at(ks[name], sum(passed)) for name in names}
            items.append(item | {"answer": programs, "passed": passed, "metrics": marks})
    Path("/out/items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    metrics = {name: fmean(item["metrics"][name] for item in items) for name in names}
    Path("/out/metrics.json").write_text(json.dumps(metrics))


main()
