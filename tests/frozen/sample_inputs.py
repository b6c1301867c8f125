"""The files that people would have typed, from which a sample is made."""

from pathlib import Path

from centre_rig import SITE_FILE
from rig import ECHO_HARNESS, ECHO_MODEL, SERVE

PYTHON = "#!/usr/bin/env python3\n"
# Sealed results are padded to the limits of their logs, and do not compress.
SMALL = "limits.log_bytes = 1024\n"

ONE_PARTY = {
    "data/items.txt": "an item",
    "open/items.txt": "public",
    "model/run": f"{PYTHON}print('loading', flush=True)\n{ECHO_MODEL}",
    "harness/run": f"{PYTHON}{ECHO_HARNESS}",
    "lone/run": "#!/bin/sh\necho '{\"size\": 6}' | tee /out/a.json >/out/metrics.json\n",
    "schema.json": '{"required": ["size"]}',
    "plan.toml": f"""name = "sample"
dataset.sealed = "data.sealed"
model = {{ image = "model", routes = ["POST /predict"] }}
harness.image = "harness"
metrics.accuracy = {{ min = 0, max = 1 }}
{SMALL}""",
    "lone.toml": """name = "lone"
seed = 3
address_randomisation = false
dataset.public = "open"
harness = { image = "lone", allow = ["nowhere.invalid:443"] }
metrics.size = { min = 0, max = 9, decimals = 0 }
claims.size = { value = 5, relative = 0.2 }
validation.relations = ["size > 0"]
validation.files."a.json" = { json_schema = "schema.json", ranges."/size" = { min = 0, max = 9 } }
"""
    + SMALL,
    "sweep.toml": 'plan = "lone.toml"\nseeds = [1]\nbetter = "higher"\n',
    "source/README": "A source.\n",
    "recipe.toml": 'version = 1\nsource = "source"\n',
    "built.toml": """name = "built"
harness = { image = "image.sif", command = ["true"] }
metrics.size = { min = 0, max = 9 }
""",
    "failing.toml": 'version = 1\nsource = "source"\nsetup = "failing.sh"\n',
    "failing.sh": "echo it went wrong; exit 7\n",
    "centre.toml": SITE_FILE + 'tpm = true\ngpu_reset = ["/usr/bin/reset"]\n',
    "node/etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "node/etc/group": "root:x:0:\ntss:x:59:\n",
}

_OFFER = """model.image = "model"
model.inputs.weights = "weights"
model.env.FIELD = "label"
model.routes = ["POST /predict"]
terms.harnesses = ["builtin"]
terms.max_runs = 3
terms.min_level = "simulated"
terms.allow = ["swap", "core-dumps", "visible-processes"]
"""
_QUIZ = f"""name = "quiz"
dataset.sealed = "quiz.sealed"
harness.builtin = {{ input = "text", label = "label", request = "{{input}}", answer = "label" }}
{SMALL}"""
DOUBLE_BLIND = {
    "quiz.csv": "text,label\ngood,pos\nbad,neg\nfine,pos\nnice,pos\n",
    "weights/answer.txt": "pos",
    "model/run": f"""{PYTHON}import json
print("loading", flush=True)
def reply(body):
    return json.dumps({{os.environ["FIELD"]: open("/inputs/weights/answer.txt").read()}}).encode()
{SERVE}""",
    "acme.toml": f'name = "acme"\n{_OFFER}terms.evaluators = ["EVALUATOR"]\nterms.approve = true\n',
    "own.toml": f'name = "own"\n{_OFFER}',
    "acme-plan.toml": f'{_QUIZ}model.offer = "acme.offer"\n',
    "own-plan.toml": f'{_QUIZ}model.offer = "own.offer"\n',
    "quotas.toml": "default_gib = 1\nevaluator_gib.acme = 2\n",
}

# Of their runs, only a ledger's export is kept.
OTHER_RUNS = {
    "further.toml": """name = "further"
dataset.sealed = "others.sealed"
model = { image = "model", routes = ["POST /predict"], isolation = "microvm" }
services.judge = { image = "model", routes = ["POST /predict"] }
sandbox = { image = "lone", at_once = 1 }
harness.image = "harness"
metrics.accuracy = { min = 0, max = 1 }
""",
    "machine.toml": """version = 1
source = "lone"
isolation = "microvm"
microvm = { memory = "256M", disk = "256M" }
""",
    "fork.toml": """name = "fork"
harness = { image = "machine.sif", isolation = "microvm", command = ["/source/run"] }
metrics.size = { min = 0, max = 9 }
""",
    "others.toml": ONE_PARTY["plan.toml"].replace("data.sealed", "others.sealed"),
    "simulator.toml": SITE_FILE.replace("example-centre", "simulator"),
}


def write():
    blind = {f"blind/{name}": text for name, text in DOUBLE_BLIND.items()}
    for name, text in (ONE_PARTY | blind | OTHER_RUNS).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755 if name.endswith("/run") else 0o644)
