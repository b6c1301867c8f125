"""The demo away from the checkout: from a wheel and a git URL, as root and as ordinary users."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from checkout import CHECKOUT
from digits_direct import direct_accuracy
from rig import predicate

# The tests' own Python may lie in a home that only root can read.
SYSTEM_PYTHON = "/usr/bin/python3"
NOBODY = 65534


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def public():
    """A folder that any user can reach, as pytest's own are not."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="heldout-installed-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(umask)


def commit_working_tree(repository):
    """A repository of its own, so that changes not yet committed are tested too."""
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name, follow_symlinks=False)
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *step, env=env)


def install(venv, requirement):
    """Dependencies come from the package's own metadata, at the locked versions."""
    locked = (CHECKOUT / "requirements" / "runtime.txt").read_text()
    versions = venv.with_suffix(".txt")
    versions.write_text("\n".join(re.findall(r"^[\w.-]+==\S+", locked, re.MULTILINE)))
    run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv)  # needs no python3-venv
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    run(*pip, "install", "--constraint", versions, requirement)
    return venv / "bin" / "heldout"


@pytest.fixture(scope="module")
def installed(public):
    source = public / "source"
    commit_working_tree(source)
    # With neither --sdist nor --wheel, the wheel is built from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", source)
    (wheel,) = (source / "dist").glob("*.whl")
    commands = {
        "wheel": install(public / "wheel", wheel),
        "git": install(public / "git", f"git+{source.as_uri()}"),
    }
    shutil.rmtree(source)
    return commands


def assert_demo(printed, bundle, uids):
    verdict = json.loads(printed)
    assert (verdict["verified"], verdict["level"]) == (True, "simulated")
    assert verdict["metrics"] == {"accuracy": round(direct_accuracy(), 4)}
    images = predicate(bundle, "record.json")["summary"]["images"]
    assert len({image["uid"] for image in images.values()}) == uids
    assert any("they shared one" in gap for gap in verdict["not_established"]) == (uids == 1)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize(("user", "uids"), [(0, 3), (NOBODY, 1)], ids=["root", "ordinary"])
def test_the_installed_demo_runs(public, installed, origin, user, uids):
    home = Path(tempfile.mkdtemp(dir=public))
    os.chown(home, user, user)
    printed = run(
        *(installed[origin], "demo", "--json"),
        cwd=home,
        env={"PATH": "/usr/bin:/bin", "HOME": str(home)},
        user=user,
        group=user,
        extra_groups=[],
    )
    assert_demo(printed, home / ".heldout" / "demo-1.zip", uids)


def test_an_ordinary_user_with_subordinate_uids_gets_three(public, installed, lab):
    home = tempfile.mkdtemp(dir=public)
    lab.sh(f"chown heldout-run: {home}")
    demo = f"cd {home}; HELDOUT_HOME=home {installed['wheel']} demo --json"
    assert_demo(lab.sh(demo, user="heldout-run"), Path(home, "home", "demo-1.zip"), 3)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_every_file_of_the_shipped_folders_is_installed(installed, origin):
    (share,) = installed[origin].parent.parent.glob("lib/*/site-packages/heldout/share")
    for name in run(
        "git", "ls-files", "containers", "examples", "slurm-conf", cwd=CHECKOUT
    ).split():
        if (CHECKOUT / name).exists():
            assert (share / name).exists(), name
            assert os.access(share / name, os.X_OK) == os.access(CHECKOUT / name, os.X_OK), name
