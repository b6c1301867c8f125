"""freeze.py NAME: store one of everything that heldout stores, as tests/frozen/NAME.tar.xz.

Run it as root when a format gets a new version. An existing sample is never made again: it stands
for what users have. Its keys and data guard nothing.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from centre_rig import SITE_FILE
from heldout import sif
from rig import ANY_HOST, ECHO_HARNESS, ECHO_MODEL, HELDOUT
from service_rig import Served

TYPED = {
    "data/items.txt": "an item",
    "open/items.txt": "public",
    "model/run": f"#!/usr/bin/env python3\nprint('loading', flush=True)\n{ECHO_MODEL}",
    "harness/run": f"#!/usr/bin/env python3\n{ECHO_HARNESS}",
    "lone/run": "#!/bin/sh\necho '{\"size\": 6}' | tee /out/a.json >/out/metrics.json\n",
    "schema.json": '{"required": ["size"]}',
    "plan.toml": """name = "sample"
dataset.sealed = "data.sealed"
model = { image = "model", routes = ["POST /predict"] }
harness.image = "harness"
metrics.accuracy = { min = 0, max = 1 }
""",
    "lone.toml": """name = "lone"
seed = 3
address_randomisation = false
dataset.public = "open"
harness = { image = "lone", allow = ["nowhere.invalid:443"] }
metrics.size = { min = 0, max = 9, decimals = 0 }
claims.size = { value = 5, relative = 0.2 }
validation.relations = ["size > 0"]
validation.files."a.json" = { json_schema = "schema.json", ranges."/size" = { min = 0, max = 9 } }
""",
    "sweep.toml": 'plan = "lone.toml"\nseeds = [1]\nbetter = "higher"\n',
    "source/README": "A source.\n",
    "recipe.toml": 'version = 1\nsource = "source"\n',
    "failing.toml": 'version = 1\nsource = "source"\nsetup = "failing.sh"\n',
    "failing.sh": "echo it went wrong; exit 7\n",
    "centre.toml": SITE_FILE,
    "node/etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "node/etc/group": "root:x:0:\n",
}


def heldout(*arguments, home="home", status=0):
    env = os.environ | {"HELDOUT_HOME": home}
    done = subprocess.run([HELDOUT, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.stdout, done.stderr)
    return done.stdout


def runs():
    heldout("init")
    heldout("seal", "data", "-o", "data.sealed", "--max-runs=3", *ANY_HOST)
    heldout("run", "plan.toml", "--bundle=succeeded.zip")
    heldout("backup", "-o", "backup.age")
    heldout("sweep", "sweep.toml", "-o", "sweep")
    heldout("export", "lone.toml", "-o", "handover.zip", "--bundle=sweep/1.zip")
    heldout("seal", "data", "-o", "strict.sealed", "--min-level=centre")
    Path("strict.toml").write_text(TYPED["plan.toml"].replace("data.sealed", "strict.sealed"))
    heldout("run", "strict.toml", "--bundle=refused.zip", status=3)
    heldout("revoke", "strict.sealed", "--yes")
    heldout("resume", "data.sealed", "--releases=1")
    heldout("lab", "--", HELDOUT, "demo", "--bundle=lab.zip", home=os.path.abspath("lab"))
    shutil.move("lab/trust.toml", "lab-trust.toml")
    shutil.rmtree("lab")


def parties():
    served = Served(Path("home").absolute())
    try:
        for name, role in (("joined", "evaluator"), ("witness", "auditor")):
            code = served.invite(name, role)
            heldout("join", served.url, "--code", code, home=name)
        heldout("seal", "data", "-o", "joined.sealed", home="joined")
        heldout("witness", "--entry", home="witness")
        heldout("trust", "add", "witness", "witness", "witness/keys/witness.pub")
        heldout("witness", home="witness")
        heldout("console")
    finally:
        served.stop()
    heldout("ledger", "-o", "ledger.jsonl")


def images():
    """The SIFs are too large to keep, so their data objects stand for them."""
    heldout("build", "recipe.toml", "-o", "image.sif")
    heldout("build", "failing.toml", "-o", "none.sif", status=3)
    Path("attached").mkdir()
    for name in ("recipe.json", "inventory.cdx.json", "network.json"):
        Path("attached", name).write_bytes(sif.attachment(Path("image.sif"), name, 1 << 24))
    for image in ("image.sif", *Path("home/images").glob("*.sif")):
        os.unlink(image)


def centre():
    heldout("site", "render", "centre.toml", "-o", "rendered")
    Path("rendered/code/bin").mkdir(parents=True)
    Path("rendered/code/bin/node").write_text("stands for the node's code\n")
    heldout("site", "install", "rendered", "--root=node")


def main(name):
    output = Path(__file__).with_name(f"{name}.tar.xz").absolute()
    if output.exists():
        sys.exit(f"{output} exists, and must stay as it is. Give the new version's name.")
    with tempfile.TemporaryDirectory(prefix="heldout-sample-") as folder:
        os.chdir(folder)
        for path, text in TYPED.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)
            Path(path).chmod(0o755 if path.endswith("/run") else 0o644)
        for step in (runs, parties, images, centre):
            step()
        said = heldout("verify", "succeeded.zip", "--trust=home/trust.toml", "--json")
        Path("verdict.json").write_text(said)
        shutil.make_archive(str(output).removesuffix(".tar.xz"), "xztar")


if __name__ == "__main__":
    main(*sys.argv[1:])
