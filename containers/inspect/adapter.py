"""Runs stock Inspect against the relay, and turns its results into the plan's metrics.

The arguments are those of `inspect eval`. See docs/guides/evaluator.md.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from heldout_logs import JUDGES, scores, spellings
from heldout_results import Failed, write

OUT, DATA = Path("/out"), Path("/data")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# A second attempt would let the model pass on a hard item. The plan's limits decide the time.
CLIENT = {"max_retries": 0, "timeout": 2592000}


def run_tool(arguments: list[str], logs: Path) -> None:
    for name in ("HELDOUT_MODEL_URL", "MODEL_NAME"):
        if not os.environ.get(name):
            raise Failed(f'${name} is not set. Give harness.env.MODEL_NAME, and network "none".')
    command = [sys.executable, Path(__file__).with_name("launch.py"), logs / "tasks.json", "eval"]
    command += ["--model", f"openai-api/local/{os.environ['MODEL_NAME']}", "--max-retries", "0"]
    command += [f"-M{name}={value}" for name, value in CLIENT.items()]
    command += ["--log-dir", logs, "--log-format", "json", "--display", "plain"]
    command += ["--ctl-server", "false", *roles(os.environ)]
    if "HELDOUT_SANDBOX_SOCKET" in os.environ:
        command += ["--no-fail-on-error"]  # `scores` tells the model's errors from the others
    urls = {"LOCAL": os.environ["HELDOUT_MODEL_URL"]}
    urls |= {f"SERVICE_{name.upper()}": url for name, url in services(os.environ).items()}
    env = os.environ | OFFLINE
    for provider, url in urls.items():
        env |= {f"{provider}_BASE_URL": f"{url}/v1", f"{provider}_API_KEY": "unused"}
    logs.mkdir()
    with open(logs / "console.log", "wb") as log:
        done = subprocess.run([*command, *arguments], cwd=DATA, env=env, stdout=log, stderr=log)
    if done.returncode:
        said = (logs / "console.log").read_text(errors="replace")[-2000:]
        raise Failed(f"Inspect's exit status was {done.returncode}. Its log ends:\n{said}")


def services(env: Mapping[str, str]) -> dict[str, str]:
    """The URL of each of the plan's services, by its name in lower case."""
    found = (re.fullmatch(r"HELDOUT_SERVICE_(\w+)_URL", name) for name in env)
    return {match[1].lower(): env[match[0]] for match in found if match}


def roles(env: Mapping[str, str]) -> list[str]:
    """Give each service the model role of its name. The only one, or `judge`, is also `grader`."""
    filled = {name: name for name in services(env)}
    if len(filled) == 1 or "judge" in filled:
        filled.setdefault("grader", "judge" if "judge" in filled else min(filled))
    options = []
    for role, name in filled.items():
        model = f"{JUDGES}{name}/{env.get(f'MODEL_NAME_{name.upper()}', name)}"
        settings = {"model": model, "max_retries": 0, "model_args": CLIENT}
        options += ["--model-role", f"{role}={json.dumps(settings)}"]
    return options


def main() -> None:
    try:
        run_tool(sys.argv[1:], OUT / "inspect")
        scored = scores(OUT / "inspect", os.environ, judged=bool(services(os.environ)))
        write(OUT, scored, spellings, os.environ)
    except Failed as error:
        sys.exit(f"No score: {error}")


if __name__ == "__main__":
    main()
