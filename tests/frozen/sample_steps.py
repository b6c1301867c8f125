"""The commands that make a sample, in the working folder."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from checkout import CHECKOUT
from docker_images import Image, docker_layout, saved
from heldout import sif
from heldout_app.evaluator import known_digests
from heldout_app.home.home import Home
from heldout_node import install
from heldout_node.setup import enrolment
from rig import ANY_HOST, HELDOUT
from service_rig import Served
from time_authority import Authority
from tpm_rig import MAKER, Chip, tools_from_the_cache


def heldout(*arguments, home="home", status=0, program="heldout"):
    """By default this is the `heldout` that freeze.py puts on the PATH."""
    env = os.environ | {"HELDOUT_HOME": home}
    done = subprocess.run([program, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.stdout, done.stderr)
    return done.stdout


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def detach(image, *names):
    """The SIFs are too large to keep, so their data objects stand for them."""
    Path("attached").mkdir(exist_ok=True)
    for name in names:
        Path("attached", name).write_bytes(sif.attachment(Path(image), name, 1 << 24))
    os.unlink(image)


def runs():
    heldout("init")
    heldout("seal", "data", "-o", "data.sealed", "--max-runs=3", *ANY_HOST)
    heldout("run", "plan.toml", "--bundle=succeeded.zip")
    heldout("backup", "-o", "backup.age")
    heldout("sweep", "sweep.toml", "-o", "sweep")
    heldout("export", "lone.toml", "-o", "handover.zip", "--bundle=sweep/1.zip")
    heldout("seal", "data", "-o", "strict.sealed", "--min-level=centre")
    edit(shutil.copy("plan.toml", "strict.toml"), "data.sealed", "strict.sealed")
    heldout("run", "strict.toml", "--bundle=refused.zip", status=3)
    heldout("revoke", "strict.sealed", "--yes")
    heldout("resume", "data.sealed", "--releases=1")


def lab():
    """The virtual machine has a TPM and an event log, so the run has three properties."""
    demo = (HELDOUT, "demo", "--bundle=lab.zip")
    heldout("lab", "--machine", "--", *demo, home=os.path.abspath("lab"), program=HELDOUT)
    shutil.move("lab/trust.toml", "lab-trust.toml")
    shutil.rmtree("lab")


def parties():
    with Served(Path("home").absolute()) as served:
        for name, role in (("joined", "evaluator"), ("witness", "auditor")):
            code = served.invite(name, role)
            heldout("join", served.url, "--code", code, home=name)
        heldout("seal", "data", "-o", "joined.sealed", home="joined")
        heldout("witness", "--entry", home="witness")
        heldout("trust", "add", "witness", "witness", "witness/keys/witness.pub")
        heldout("witness", home="witness")
        heldout("console")
        with served.console() as client:  # which fills the table of models' names
            assert client.get("/console/runs", params={"model": "model"}).status_code == 200
    shutil.rmtree(served.log.parent)
    heldout("ledger", "-o", "ledger.jsonl")
    said = heldout("verify", "succeeded.zip", "--trust=home/trust.toml", "--json")
    Path("verdict.json").write_text(said)


def double_blind():
    """A joined provider's offer runs once, and the home's own offer runs as two shards."""
    with contextlib.chdir("blind"), tempfile.TemporaryDirectory() as scratch:
        heldout("init")
        shutil.move("quotas.toml", "home")
        heldout("seal", "quiz.csv", "-o", "quiz.sealed", "--max-bits=999", *ANY_HOST)
        with Authority(Path(scratch), "clock") as authority:
            root = shutil.copy(authority.root, ".")
            heldout("trust", "add-time-authority", "clock", "--root", root, "--url", authority.url)
            _run_the_providers_offer()
            heldout("offer", "own.toml", "-o", "own.offer")
            heldout("run", "own-plan.toml", "--shards=2", "--bundle=shards")
        # Nothing may call that address once the authority has gone.
        edit("home/trust.toml", f'url = "{authority.url}"\n', "")
        heldout("disclose", "acme.zip", "--sample=2", "--seed=words", "-o", "disclosure.json")
        heldout("ledger", "-o", "ledger.jsonl")
        trust = "--trust=home/trust.toml"
        heldout("leaderboard", "ledger.jsonl", "acme.zip", "shards", trust, "-o", "leaderboard")
        Path("verdict.json").write_text(heldout("verify", "acme.zip", trust, "--json"))


def _run_the_providers_offer():
    home = Home(Path("home").absolute())
    edit("acme.toml", "EVALUATOR", home.key("evaluator").public.text)
    with Served(home.path, tls=True) as served:
        joining = ("--ca", served.ca, "--code", served.invite("acme", "provider"))
        heldout("join", served.url, *joining, "--site-key", home.trust.sites[0].key, home="acme")
        heldout("offer", "acme.toml", "-o", "acme.offer", home="acme")
        heldout("backup", "-o", "acme.backup", home="acme")
        env = os.environ | {"HELDOUT_HOME": "acme"}
        with subprocess.Popen([HELDOUT, "broker"], env=env, stdout=subprocess.DEVNULL) as broker:
            try:
                heldout("submit", "acme-plan.toml")
                heldout("approve", "1", "--yes", home="acme")
                heldout("wait", "1", "--bundle=acme.zip")
            finally:
                broker.terminate()
        heldout("ledger", "-o", "offer-ledger.jsonl", home="acme")
    shutil.rmtree(served.log.parent)


def other_runs():
    """A microVM, a service, a sandbox, a fork, and then a revoked node's denials."""

    def others(*arguments, status=0):
        heldout(*arguments, home="others", status=status)

    others("init")
    others("seal", "data", "-o", "others.sealed", *ANY_HOST)
    others("run", "further.toml", "--bundle=others/1.zip")
    others("build", "machine.toml", "-o", "machine.sif")
    others("run", "fork.toml", "--bundle=others/2.zip")
    detach("machine.sif", "machine.json", "state.sparse")
    shutil.copy("others/trust.toml", "others-trust.toml")
    revoking = ("others/simulator/node-cert.json", "--key=others/keys/simulator.key")
    others("site", "revoke", "simulator.toml", *revoking, "-o", "revoked-nodes.json")
    others("trust", "import", "revoked-nodes.json")
    others("run", "others.toml", "--bundle=others/3.zip", status=3)
    # The sample of version 1 has no denial.
    edit("others/site.toml", "version = 1\n", "version = 1\nplan_versions = [1]\n")
    others("run", "others.toml", "--bundle=others/4.zip", status=3)
    others("ledger", "-o", "others.jsonl")
    shutil.copy("others/trust.toml", "revoking-trust.toml")
    shutil.rmtree("others")


def images():
    heldout("build", "recipe.toml", "-o", "image.sif")
    heldout("build", "failing.toml", "-o", "none.sif", status=3)
    time.sleep(known_digests.SETTLED_SECONDS)
    heldout("check", "built.toml")  # the image is large enough for its digest to be remembered
    detach("image.sif", "recipe.json", "inventory.cdx.json", "network.json")
    for image in Path("home/images").glob("*.sif"):
        image.unlink()
    docker = saved(Path("docker.tar"), docker_layout(Image({}, Cmd=["serve"])))
    heldout("build", docker, "-o", "docker.sif")
    detach("docker.sif", "origin.json")
    docker.unlink()


def centre():
    """The node's code is too large to keep, so its scripts and its list of parts stand for it."""
    heldout("site", "render", "centre.toml", "-o", "rendered", "--code", program=HELDOUT)
    code = Path("rendered/code")
    for part in ("python", "lib"):
        shutil.rmtree(code / part)
    (code / "lib/heldout_node").mkdir(parents=True)
    (code / "base.sif").unlink()
    install.write_listing(code)
    heldout("site", "install", "rendered", "--root=node")


def enrolled_node():
    """`enrolled` is the node's /etc/heldout. No image may hold a key, so `node` has none."""
    config = Path(shutil.copytree("node/etc/heldout", "enrolled")).absolute()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        tools_from_the_cache(),
        Chip(Path(scratch)) as chip,
    ):
        edit(config / "node-policy.toml", "device:/dev/tpmrm0", chip.tcti)
        Path("requests").write_text(enrolment.enrol(config, "n1", False, None))
        Path("requests-without-tpm").write_text(enrolment.enrol(config, "n1", False, None, True))
        Path("maker.der").write_bytes(MAKER.certify(None))
        certifying = ("requests", "--key=site.key", "--issuers=maker.der", "-o", "certificates")
        entries = heldout("site", "certify", "centre.toml", *certifying)
        Path("site-trust.toml").write_text(f"version = 1\n{entries}")
        enrolment.enrol(config, None, False, Path("certificates/n1.json"))


def schemas():
    shutil.copytree(CHECKOUT / "docs/schemas", "schemas", ignore=shutil.ignore_patterns("*.mk"))


STEPS = (runs, lab, parties, double_blind, other_runs, images, centre, enrolled_node, schemas)
