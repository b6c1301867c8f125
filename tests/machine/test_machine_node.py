"""Measured boot and cleared memory on the lab's virtual machine, which boots twice.

The tests share the machine. Those that need its first boot come first.
"""

import json
import mmap
import re
import secrets
import sqlite3
import tomllib
from contextlib import closing

import pytest

from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from rig import CLIENT, ECHO_MODEL, Desk, Lab, predicate, until

PROPERTIES = ["tpm", "measured-boot", "cleared-memory"]
REQUIRE_ALL = [word for name in PROPERTIES for word in ("--require", name)]
HARNESS = (
    CLIENT
    + """
items = open("/data/items.txt", "rb").read().splitlines()
score(sum(call(item)[1] == item for item in items) / 200)
"""
)
POLICY = "/etc/heldout/node-policy.toml"
# The job's key never leaves the node, so a site's own prolog has to show it to the test.
SHOW_JOB_KEY = "cp /run/heldout/runs/$SLURM_JOB_ID/memory/job.key /lab/own"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("machine-lab"), "--machine") as running:
        yield running


@pytest.fixture(scope="module")
def changed(lab):
    """The same machine, booted again with one of its kernel's arguments changed."""
    trusted = (lab.home / "trust.toml").read_text()
    lab.sh("sed -i s/init_on_free=1/init_on_free=0/ /run/machine/arguments")
    lab.sh("/run/lab/bin/reboot", seconds=1000)
    assert (lab.home / "trust.toml").read_text() == trusted
    return lab


def marked_run(desk, *options):
    """Run on 200 new items until the node is idle again. Returns the run and the items' marks."""
    marks = [f"marked-item-{secrets.token_hex(16)}" for _ in range(200)]
    # Twice, since the end of a page may cut one in two.
    sealed = desk.seal(*options, text="".join(f"{mark} {mark}\n" for mark in marks))
    ran = desk.run(desk.plan(ECHO_MODEL, HARNESS, sealed=sealed))
    until(lambda: desk.lab.sh("sinfo --noheader --format=%T") == "idle", 600)
    return ran, {mark.encode() for mark in marks}


def succeeded(ran):
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert ran.result["metrics"] == {"accuracy": 1}
    assert ran.record["summary"]["wipe"]["clean"]
    return ran


def in_ram(lab, pattern):
    with (
        open(lab.path("/run/machine/ram"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as ram,
    ):
        assert len(ram) == 1 << 30
        return set(re.findall(pattern, ram))


def items_left(lab, marks, after):
    count = len(marks & in_ram(lab, rb"marked-item-[0-9a-f]{32}"))
    print(f"{count} of {len(marks)} items are in RAM after {after}")
    return count


def key_is_in_ram(lab, spellings):
    return any(in_ram(lab, re.escape(spelling)) for spelling in spellings)


def signing_key(pem):
    return pem.splitlines()[1], PrivateKey.from_pem(pem)._key.private_bytes_raw()


def data_key(home):
    with closing(sqlite3.connect(home / "broker.sqlite")) as broker:
        [(stored,)] = broker.execute("SELECT key FROM datasets")
    text = age.decrypt((home / "keys/storage.key").read_text().strip(), stored)
    return text, text.lower(), age._private_key(text.decode()).private_bytes_raw()


def test_the_node_has_cgroup_v2_and_reaches_only_the_lab(lab):
    assert lab.sh("stat -f -c %T /sys/fs/cgroup", "n1") == "cgroup2fs"
    [route] = lab.sh("ip route", "n1").splitlines()
    assert route.startswith("192.0.2.0/24 dev eth0 ")
    assert lab.sh("ls /sys/class/net", "n1").split() == ["eth0", "lo"]
    assert lab.sh("ls /sys/class/net").split() == ["lab0", "lo", "n1"]
    assert "Read-only" in lab.attempt("touch /usr/new", "n1").stderr
    [boot] = tomllib.loads((lab.home / "trust.toml").read_text())["boots"]
    assert tomllib.loads(lab.path("/run/lab/site-trust.toml").read_text())["boots"] == [boot]


def test_a_run_with_every_property_verifies_and_leaves_nothing_in_ram(lab, tmp_path):
    desk, hook = Desk(tmp_path, lab), "/etc/heldout-hooks/site-prolog"
    lab.sh(f"mkdir /etc/heldout-hooks; echo '{SHOW_JOB_KEY}' >{hook}", "n1")
    ran, marks = marked_run(desk, *REQUIRE_ALL)
    succeeded(ran)
    assert items_left(lab, marks, "a run with cleared-memory") == 0
    job_key = lab.path("/run/machine/own/job.key").read_bytes()
    assert (
        PrivateKey.from_pem(job_key).public.text == predicate(ran.bundle, "prolog.json")["job_key"]
    )
    assert not key_is_in_ram(lab, signing_key(job_key))
    assert not key_is_in_ram(lab, data_key(lab.home))
    # The search does find a key that is there.
    node_key = lab.path("/run/machine/own/config/node.key").read_bytes()
    assert key_is_in_ram(lab, signing_key(node_key))

    done = desk.heldout("verify", ran.bundle, "--trust", desk.trust, "--json", *REQUIRE_ALL)
    assert (done.returncode, json.loads(done.stdout)["properties"]) == (0, PROPERTIES)


def test_a_changed_kernel_argument_is_refused_by_name(changed, tmp_path):
    ran, marks = marked_run(Desk(tmp_path, changed), "--require", "measured-boot")
    assert ran.ending[1:] == ("refused", "property-missing"), ran.stderr
    detail = ran.record["summary"]["detail"]
    print(detail)
    assert "the command line" in detail
    assert not any(f"the {part}" in detail for part in ("firmware", "kernel", "initrd"))
    assert "release.json" not in ran.members
    assert items_left(changed, marks, "a refused run") == 0


def test_a_run_without_cleared_memory_leaves_items_in_ram(changed, tmp_path):
    desk = Desk(tmp_path, changed)
    ran, marks = marked_run(desk, "--require", "tpm")
    succeeded(ran)
    assert items_left(changed, marks, "a run without it") > 0
    assert desk.verify(ran.bundle)[1]["properties"] == ["tpm"]
    assert "free_memory_overwritten" not in predicate(ran.bundle, "receipt.json")


@pytest.fixture
def overwriting(changed):
    changed.sh(f"echo 'overwrite_free_memory = true' >>{POLICY}", "n1")
    yield changed
    assert changed.sh("grep oom_kill /proc/vmstat; sed -i '$d' " + POLICY, "n1") == "oom_kill 0"


def test_the_epilog_overwrites_free_memory_and_gives_no_property(overwriting, tmp_path):
    desk = Desk(tmp_path, overwriting)
    ran, marks = marked_run(desk, "--require", "tpm")
    percent = predicate(succeeded(ran).bundle, "receipt.json")["free_memory_overwritten"]
    assert percent > 50
    items_left(overwriting, marks, f"the epilog overwrote {percent}% of free memory")
    done = desk.heldout("verify", ran.bundle, "--trust", desk.trust)
    assert f"overwrote {percent}% of its free memory" in done.stdout
    assert desk.verify(ran.bundle)[1]["properties"] == ["tpm"]


def overwritten(lab, before=""):
    """Call the epilog's step for job 900 on the machine, and return what it would sign."""
    program = """
import sys
sys.path.append("/usr/local/lib/heldout/lib")
from heldout_node.root import epilog, free_memory
from heldout_node.settings import CONFIG, STATE, JobFolder
print(free_memory.overwrite(CONFIG, lambda: epilog._alone(JobFolder(STATE, "900"))))
"""
    python = "/usr/local/lib/heldout/python/bin/python3 -I -S -B"
    return int(lab.sh(f"{before}\n{python} -c '{program}'", "n1", seconds=600))


def test_the_overwrite_reaches_what_a_process_freed(overwriting):
    """Whether a few items escape is chance. Of 200 MB that are full of one mark, most must go."""
    fill = "yes freed-page-$(printf %04083d 0) | head -c 200M >/dev/shm/x; rm /dev/shm/x"

    def pages():
        return overwriting.path("/run/machine/ram").read_bytes().count(b"freed-page-0")

    overwriting.sh(fill, "n1", seconds=600)
    before = pages()
    assert overwritten(overwriting) > 50
    print(f"{pages()} of {before} freed pages are in RAM after the overwrite")
    assert pages() < before / 2


def test_nothing_is_overwritten_beside_another_job_or_under_a_memory_limit(overwriting):
    marker = "/run/heldout/jobs/901"
    assert overwritten(overwriting, f"touch {marker}; trap 'rm {marker}' EXIT") == 0
    limit = (
        "cd /sys/fs/cgroup; mkdir small; echo 100M >small/memory.max; echo 0 >small/cgroup.procs"
    )
    assert overwritten(overwriting, limit) == 0
