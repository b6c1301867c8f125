"""Version 2 may grow, and what was signed in version 1 still verifies."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from checkout import CHECKOUT

# By file of the library: the text to find, and what a later developer adds after it.
GROWTH = {
    "formats/record.py": ("    sharing: Text\n", "    nodes: list[Word] = []\n"),
    "formats/ledger.py": ("    run: Positive | None\n", "    provider: Word | None = None\n"),
    "formats/plan.py": ("    resources: Resources\n", "    judge: Model | None = None\n"),
    "formats/observed.py": ("    runner_uid: Count\n", "    disks: list[Text] = []\n"),
    "layout.py": ("folders=(*v1.RULES.folders, ", 'Folder("cache", "/var/cache", True), '),
}
SCRIPT = """
import json, sys, tomllib, zipfile
from pathlib import Path
import heldout
from forge import Forged, frozen_run
from heldout import bundle, statements
from heldout.audit import auditor
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.formats.plan import Plan
from heldout.formats.trust import Trust
from heldout.verdict import result

def trust(name):
    return Trust.parse(tomllib.loads(Path(name).read_text()))

def faults(verdict):
    return [check.detail for check in verdict.checks if check.status == "failed"]

said = {"library": heldout.__file__, "has": "judge" in Plan.model_fields}
for name, keys in [("lab", "lab-trust.toml"), ("succeeded", "home/trust.toml"),
                   ("refused", "home/trust.toml")]:
    read = bundle.read(Path(f"{name}.zip"))
    said[name] = faults(result.verify(read.content, read.digests, trust(keys)))
with open("ledger.jsonl", "rb") as lines:
    said["export"] = faults(auditor.examine(lines, trust("home/trust.toml"), auditor.Asked()))
envelope = read.content["plan.json"]
again = statements.sign(PrivateKey.generate(), statements.unverified(Plan, envelope))
said["written"] = dsse.split(again)[0] == dsse.split(envelope)[0]
said["version 2"] = faults(Forged(frozen_run(2)).verdict())
print(json.dumps(said))
"""


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """What a copy of the library, with those additions, says of the frozen sample."""
    folder = tmp_path_factory.mktemp("grown")
    library = folder / "src/heldout"
    shutil.copytree(CHECKOUT / "src/heldout", library, ignore=shutil.ignore_patterns("share"))
    for name, (found, added) in GROWTH.items():
        text = (library / name).read_text()
        assert text.count(found) == 1
        (library / name).write_text(text.replace(found, found + added))
    with tarfile.open(CHECKOUT / "tests/frozen/v1.tar.xz") as sample:
        sample.extraction_filter = getattr(tarfile, "data_filter", None)
        sample.extractall(folder)
    env = {"PYTHONPATH": f"{library.parent}:{CHECKOUT / 'tests/support'}"}
    said = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=folder, env=env))
    assert said["library"].startswith(str(library)) and said["has"]
    return said


def test_released_bundles_and_exports_still_verify(grown):
    assert [grown[name] for name in ("lab", "succeeded", "refused", "export")] == [[]] * 4


def test_a_plan_for_an_old_node_is_written_as_before(grown):
    assert grown["written"]


def test_version_2_requires_the_new_mount(grown):
    assert "the model lacks its /var/cache" in grown["version 2"][0]
