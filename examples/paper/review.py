"""Reviews the example paper from nothing, and checks each step. It needs root.

python examples/paper/review.py [--without-packages]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from heldout import sif
from heldout_images import tools
from heldout_node.runner.network import Network

HERE = Path(__file__).resolve().parent
HELDOUT = Path(sys.executable).with_name("heldout")
DELETED, MADE = Path("/usr/share/zoneinfo"), Path("/etc/heldout-paper")
EXPECTED = {"table-1": "within", "table-2": "outside", "table-3": "missing"}


def check(holds, what):
    if not holds:
        sys.exit(f"NOT SO: {what}")
    print(f"  checked: {what}", flush=True)


def heldout(home, *arguments, statuses=(0,)):
    print("$ heldout", *arguments, flush=True)
    env = os.environ | {"HELDOUT_HOME": str(Path(home).absolute())}
    done = subprocess.run([HELDOUT, *arguments], env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode not in statuses:
        sys.exit(f"{done.stdout}heldout ended with status {done.returncode}")
    return json.loads(done.stdout) if "--json" in arguments else None


def host():
    paths = [DELETED, *DELETED.rglob("*"), *Path("repository").rglob("*")]
    return os.path.lexists(MADE), {path: path.lstat().st_ctime_ns for path in paths}


def image_paths(image):
    offset = str(sif.root_offset(image))
    program = tools.program("unsquashfs", "squashfs-tools")
    listed = tools.call([program, "-offset", offset, "-dest", "/", "-ls", image], "list the image")
    return {Path("/", line.lstrip("/")) for line in listed.splitlines()}


def experiments(home, folder):
    heldout(home, "init")
    results = {}
    for name in EXPECTED:
        [plan] = Path(folder).rglob(f"{name}.toml")
        options = ["--bundle", f"{home}-{name}.zip", "--json"]
        ran = heldout(home, "run", plan, *options, statuses=(0, 3))
        [claim] = ran["claims"]
        print(f"  claimed {claim['claimed']}, found {claim['found']}: {claim['status']}")
        results[name] = claim["status"], ran["metrics"], ran["reason"]
    return results


def second_reviewer():
    heldout("second", "import", "paper.zip", "-o", "imported")
    return experiments("second", "imported")


def review(packages):
    shutil.copytree(HERE / "repository", "repository")
    if not packages:
        Path("repository/requirements.txt").unlink()
    before = host()
    heldout("first", "resolve", "repository", "-o", "review")
    build = ("build", "review/recipe.toml", "-o", "review/image.sif", "--json")
    built, image = heldout("first", *build), Path("review/image.sif")
    inside = image_paths(image)
    check(MADE in inside and DELETED not in inside, f"the image has {MADE}, and no {DELETED}")
    check(host() == before and DELETED.is_dir(), "on the host, both are as they were")
    listed = json.loads(sif.attachment(image, "inventory.cdx.json", 1 << 24))["components"]
    wanted = "tabulate" if packages else "python3"
    check(any(part["name"] == wanted for part in listed), f"the inventory lists {wanted}")

    shutil.copytree(HERE / "plans", "review", dirs_exist_ok=True)
    first = experiments("first", "review")
    check({name: ran[0] for name, ran in first.items()} == EXPECTED, "within, outside and missing")
    check(first["table-3"][2] == "harness-crashed", "the third experiment crashed")
    again = heldout("first", *build)
    hit = again["cached"] and not built["cached"] and again["digest"] == built["digest"]
    check(hit, "the second build is a cache hit")

    bundles = [f"--bundle=first-{name}.zip" for name in EXPECTED]
    heldout("first", "export", *(f"review/{n}.toml" for n in EXPECTED), *bundles, "-o", "paper.zip")
    for folder in ("repository", "review", "first"):
        shutil.rmtree(folder)
    offline = Network(isolated=True)
    routed = [face.name for face in offline.view().interfaces if face.up]
    check(routed == ["lo"], "the second reviewer's network has only loopback")
    check(offline.call(second_reviewer) == first, "a fresh home gets the same numbers")


if __name__ == "__main__":
    if os.geteuid():
        sys.exit("Run this as root: it makes a network namespace for the second reviewer.")
    with tempfile.TemporaryDirectory(prefix="heldout-paper-") as scratch:
        os.chdir(scratch)
        review(packages="--without-packages" not in sys.argv)
