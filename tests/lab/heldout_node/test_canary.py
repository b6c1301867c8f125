"""However a run ends, the node is wiped and a canary in the data is nowhere in the clear."""

import base64
import gzip
import io
import json
import os
import secrets
import select
import shutil
import signal
import time
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from canary import Search
from checkout import CHECKOUT
from heldout import spool
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.formats.exchange import DATA_KEY
from heldout_images import tools
from heldout_node import procfs
from heldout_node.runner.processes import descendants
from heldout_simulate.lab import layout
from rig import CLIENT, SERVE, Desk, Lab, predicate, until

# Short enough for a process's name, and with nothing that a log would replace.
CANARY = "K" + secrets.token_hex(7)
SEARCH = Search(CANARY)
BIN = "/usr/local/lib/heldout/bin"

SPILL = """
import contextlib, os, pathlib, subprocess, sys, time
def spill(item, *folders):
    print(item, flush=True)
    print(item, file=sys.stderr, flush=True)
    for folder in ("/tmp", "/dev/shm", os.path.expanduser("~"), *folders):
        pathlib.Path(folder, item).write_text(item)
    for folder in ("/var/tmp", "/run", "/etc", "."):
        with contextlib.suppress(OSError):
            pathlib.Path(folder, item).write_text(item)
    pathlib.Path("/proc/self/comm").write_text(item)
    subprocess.Popen(["sh", "-c", "sleep 600; :", item], start_new_session=True)
"""
MODEL = f"""{SPILL}
def reply(body):
    if body.startswith(b"!"):
        raise ValueError(body)
    spill(body.decode())
    return body
{SERVE}"""
HARNESS = f"""{SPILL}{CLIENT}
item = open("/data/items.txt").read()
assert call(item) == (200, item.encode())
call("!" + item)
call(item, "/" + item)
spill(item, "/out")
score(1)
open("/tmp/held", "w").close()
while os.path.exists("/tmp/held"): time.sleep(0.02)
then = os.environ.get("THEN")
if then == "raise":
    raise ValueError(item)
if then == "grow":
    kept = item.encode() * (40 << 20)
    time.sleep(600)
if then == "fill":
    with open("/tmp/full", "w") as file:
        while True: file.write(item * 65536)
"""


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def command_lines(pids):
    for pid in pids:
        with suppress(*procfs.GONE):
            yield pid, os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]


class Site(Desk):
    """A desk with one sealed set and one pair of images, and root's view of its nodes."""

    def __init__(self, folder, lab=None):
        super().__init__(folder, lab)
        self.since, self._images = time.time() - 1, {}
        self.sealed = self.seal("--max-runs", "100", text=CANARY)
        (clear,) = folder.glob("data-*/items.txt")
        clear.unlink()

    def image(self, program):
        if program not in self._images:
            self._images[program] = super().image(program)
        return self._images[program]

    def careless(self, then="", **tables):
        return self.plan(MODEL, HARNESS, self.sealed, harness={"env": {"THEN": then}}, **tables)

    def held(self):
        """Wait until the harness has spilt the canary. Returns the file that holds it there."""
        pattern = "run/heldout/runs/*/memory/harness/tmp/held"

        def find():
            with suppress(OSError):
                return [(n, r, file) for n, r in self.roots().items() for file in r.glob(pattern)]

        self.node, self.root, held = until(find)[0]
        self.memory, self.job = held.parents[2], held.parents[3].name
        return held

    def assert_no_canary(self):
        assert SEARCH.under(self.folder, self.home) == []
        assert SEARCH.processes() == []


class SimulatedSite(Site):
    def roots(self):
        lines = command_lines(pid for pid, _ in procfs.processes())
        jobs = f"{self.home}/simulator/jobs/"
        ours = [pid for pid, words in lines if words and words[-1].startswith(jobs)]
        return {pid: Path(f"/proc/{pid}/root") for pid in ours}

    def runner(self):
        statuses = {pid: procfs.fields(f"/proc/{pid}/status") for pid in self.roots()}
        (pid,) = (pid for pid, status in statuses.items() if status["NSpid"][-1] == "1")
        (batch,) = children(pid)
        return children(batch)[0]

    def mailboxes(self):
        return self.home / "spool"

    def cancel(self):
        nonce = next(self.mailboxes().rglob(DATA_KEY.answer)).parent.name
        (self.home / "simulator/jobs" / nonce / "cancel").touch()

    def await_end(self):
        until(lambda: not self.roots())

    def assert_no_canary(self):
        super().assert_no_canary()
        for folder in ("/tmp", "/var/tmp", "/dev/shm", "/run", "/etc", "/", Path.home()):
            assert not Path(folder, CANARY).exists()


class LabSite(Site):
    def roots(self):
        pids = {n: self.lab.path(f"{layout.PIDS}/{n}.pid").read_text() for n in layout.NODES}
        return {node: self.lab.path(f"/proc/{int(pid)}/root") for node, pid in pids.items()}

    def runner(self):
        lines = command_lines(descendants(int(self.lab.init)))
        (pid,) = (p for p, words in lines if words[-2:] == ["runner", self.job])
        return pid

    def mailboxes(self):
        return self.lab.path(layout.SPOOL)

    def cancel(self):
        self.lab.sh(f"scancel {self.job}", user=layout.JOB_ACCOUNT)

    def await_end(self):
        until(lambda: self.lab.sh("squeue --noheader") == "")

    def assert_no_canary(self):
        super().assert_no_canary()
        # /run/lab has the spool, the jobs' output, and Slurm's logs and state.
        assert SEARCH.under(self.lab.path("/run")) == []
        for root in self.roots().values():
            assert SEARCH.under(*(root / n for n in ("dev/shm", "run"))) == []
            hosts = (root / name for name in ("etc", "tmp", "var/tmp", "var/log", "var/spool"))
            assert SEARCH.under(*hosts, since=self.since) == []
        assert not SEARCH.finds(self.lab.sh("scontrol show job; scontrol show node").encode())

    def assert_nodes_clean(self):
        until(lambda: self.lab.sh("sinfo --noheader --format=%T") == "idle", 20)
        for root in self.roots().values():
            assert "/run/heldout" not in (root / "proc/1/mounts").read_text()
            assert list(root.glob("run/heldout/*/*")) == []
            until(lambda root=root: self.running(root) == ["slurmd"], 10)

    @staticmethod
    def running(root):
        with suppress(*procfs.GONE):
            others = (p for p in root.glob("proc/[0-9]*") if p.name != "1")
            return [(process / "comm").read_text().strip() for process in others]

    @contextmanager
    def covered(self, program, script):
        """On the lab's nodes, Slurm runs `script` in place of an installed program."""
        cover = self.lab.path(f"/run/lab/{program}")
        cover.write_text(f"#!/bin/sh\n{script}\n")
        cover.chmod(0o755)
        shutil.copy(self.lab.path(f"{BIN}/{program}"), f"{cover}.real")
        for node in layout.NODES:
            self.lab.sh(f"mount --bind /run/lab/{program} {BIN}/{program}", node)
        try:
            yield
        finally:
            for node in layout.NODES:
                self.lab.sh(f"umount {BIN}/{program}", node)


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    return SimulatedSite(tmp_path_factory.mktemp("canary"))


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canary")
    with Lab(folder / "home") as lab:
        yield LabSite(folder, lab)


@pytest.fixture(params=["simulator", "centre"])
def site(request):
    return request.getfixturevalue(request.param)


@contextmanager
def policies_kept(site):
    """Yields every copy of the site's policy, and afterwards puts them back."""
    copies = [site.home / "simulator/policy.toml"]
    if site.lab:
        roots = (site.lab.path("/"), *site.roots().values())
        copies = [root / "etc/heldout/policy.toml" for root in roots]
    text = copies[0].read_text()
    try:
        yield copies
    finally:
        for copy in copies:
            copy.write_text(text)
            copy.chmod(0o644)


@contextmanager
def paused(process):
    """With the courier stopped, the job's messages stay in the spool."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def run_to_the_end(site, plan, event=Path.unlink):
    """Once the canary is spilt, call `event` with the file that holds the harness."""

    def meanwhile(process):
        held = site.held()
        with paused(process), ExitStack() as stack:
            for role in ("model", "harness"):
                assert SEARCH.under(site.memory / role / "tmp")
            assert len(SEARCH.processes()) >= 4
            started = [os.pidfd_open(p) for p in (*SEARCH.processes(), site.runner())]
            # A simulated node's /run would otherwise vanish unexamined.
            run = os.open(site.root / "run", os.O_RDONLY)
            for descriptor in (run, *started):
                stack.callback(os.close, descriptor)
            event(held)
            site.await_end()
            assert len(select.select(started, [], [], 0)[0]) == len(started)
            assert SEARCH.under(f"/proc/self/fd/{run}") == []
            site.left = os.listdir(f"/proc/self/fd/{run}/heldout/runs")
            assert {"receipt.json", "job.log"} <= {p.name for p in site.mailboxes().rglob("*")}
            site.assert_no_canary()

    return site.run(plan, meanwhile)


def assert_recorded(site, ran, reason):
    status, outcome = (3, "failed") if reason else (0, "succeeded")
    assert ran.ending == (status, outcome, reason), ran.stderr
    verified, verdict = site.verify(ran.bundle)
    assert (verified, verdict["verified"], verdict["outcome"]) == (status, True, outcome)
    assert verdict["metrics"] == ({} if reason else {"accuracy": 1})
    assert not SEARCH.finds(f"{ran.result}{ran.stderr}{verdict}".encode())
    site.assert_no_canary()


def assert_wiped(site, ran, reason):
    assert_recorded(site, ran, reason)
    assert ran.record["summary"]["wipe"]["clean"]
    receipt = predicate(ran.bundle, "receipt.json")
    assert receipt["processes_ended"] and receipt["files_overwritten"] and receipt["unmounted"]
    assert site.left == []
    if site.lab:
        site.assert_nodes_clean()


def assert_only_sealed(site, ran):
    opened = site.open(ran.bundle)
    found = {str(path.relative_to(opened)) for path in SEARCH.under(opened)}
    shutil.rmtree(opened)
    assert found >= {f"out/{CANARY}", "logs/model.log", "logs/harness.log"}


def test_after_a_success(site):
    ran = run_to_the_end(site, site.careless())
    assert_wiped(site, ran, None)
    assert_only_sealed(site, ran)


def test_after_a_failed_harness(site):
    ran = run_to_the_end(site, site.careless("raise"))
    assert_wiped(site, ran, "harness-crashed")
    assert_only_sealed(site, ran)


def test_after_a_timeout(site):
    ran = run_to_the_end(site, site.careless(limits={"seconds": 5}), lambda held: None)
    assert_wiped(site, ran, "harness-timeout")


def test_after_the_scheduler_cancels(site):
    ran = run_to_the_end(site, site.careless(), lambda held: site.cancel())
    assert_wiped(site, ran, "cancelled")
    assert ran.record["job"]["state"] == "CANCELLED"


def test_after_running_out_of_memory(site):
    ran = run_to_the_end(site, site.careless("grow", resources={"memory": 500 << 20}))
    assert_wiped(site, ran, "out-of-memory")


def test_after_the_runner_is_killed(site):
    ran = run_to_the_end(site, site.careless(), lambda _: os.kill(site.runner(), signal.SIGKILL))
    assert_wiped(site, ran, "runner-died")
    assert predicate(ran.bundle, "receipt.json")["run"] is None


def test_after_node_memory_fills(site):
    with policies_kept(site) as copies:
        for copy in copies:
            copy.write_text(copy.read_text().replace("memory_percent = 75", "memory_percent = 1"))
        ran = run_to_the_end(site, site.careless("fill"))
    assert_wiped(site, ran, "node-memory-full")


def test_after_an_epilog_that_runs_twice_at_once_and_then_again(centre):
    once = "{ /run/lab/epilog.real; echo $? >>/run/lab/statuses; }"
    with centre.covered("epilog", f"{once} & {once}; wait; {once}"):
        ran = run_to_the_end(centre, centre.careless())
    assert centre.lab.sh("cat /run/lab/statuses").split() == ["0", "0", "0"]
    assert_wiped(centre, ran, None)


def test_after_an_epilog_with_no_prolog(centre):
    with centre.covered("prolog", "exit 0"):
        ran = centre.run(centre.careless())
    assert_recorded(centre, ran, "no-node-evidence")
    assert not {"release.json", "receipt.json"} & ran.members
    centre.assert_nodes_clean()


def test_neither_a_stray_epilog_nor_a_broken_policy_disturbs_a_run_or_its_wipe(centre):
    def event(held):
        centre.lab.sh(f"SLURM_JOB_ID=999 {BIN}/epilog", centre.node)
        (centre.root / "etc/heldout/policy.toml").write_text("accounts = [")
        held.unlink()

    with policies_kept(centre):
        ran = run_to_the_end(centre, centre.careless(), event)
    assert_wiped(centre, ran, None)


def test_the_guides_steps_bring_back_a_node_whose_wipe_failed(centre):
    def hold_the_mount(held):
        script = f"cd /run/heldout/runs/{centre.job}/memory; sleep 600 >/dev/null 2>&1 & echo $!"
        centre.holder = centre.lab.sh(script, centre.node)
        held.unlink()

    ran = run_to_the_end(centre, centre.careless(), hold_the_mount)
    assert_recorded(centre, ran, "wipe-failed")
    lab, node = centre.lab, centre.node
    until(lambda: lab.sh(f"sinfo --noheader --nodes={node} --format=%T") == "drained")

    guide = (CHECKOUT / "docs/guides/centre.md").read_text()
    steps = guide.split("## A drained node")[1].split("\n## ")[0].split("`")[1::2]
    find, again, resume = (
        next(step for step in steps if step.startswith(start))
        .replace("=JOB", f"={centre.job}")
        .replace("/JOB", f"/{centre.job}")
        .replace("=NODE", f"={node}")
        for start in ("fuser ", "SLURM_JOB_ID=", "scontrol ")
    )
    refused = lab.attempt(again, node)
    assert (refused.returncode, "'A drained node'" in refused.stderr) == (1, True)
    programs = tools.program("fuser", "psmisc").parent
    assert lab.sh(f"{programs}/{find}", node) == centre.holder
    lab.sh(f"kill {centre.holder}; {again}; {resume}", node)
    assert list(centre.mailboxes().rglob("receipt.json")) == []
    centre.assert_nodes_clean()
    assert lab.sh(f"srun --chdir=/ --nodelist={node} hostname", user=layout.BYSTANDER) == node


@pytest.mark.parametrize("policy", ["whole", "missing", "broken"])
def test_other_peoples_jobs_pass_untouched_even_with_our_comment(centre, policy):
    lab, ours = centre.lab, f"--comment={spool.COMMENT_PREFIX}{'0' * 32}"
    jobs = [(layout.BYSTANDER, f"--partition=heldout {ours}")]
    if policy == "whole":
        jobs += [(layout.BYSTANDER, ""), (layout.JOB_ACCOUNT, f"--partition=general {ours}")]
    theirs = "sleep 600 >/dev/null 2>&1 & echo $! >/dev/shm/theirs"
    lab.sh(theirs, "n1", layout.BYSTANDER)
    with policies_kept(centre) as copies:
        for copy in copies:
            if policy == "missing":
                copy.unlink()
            elif policy == "broken":
                copy.write_bytes(b"\xff[")
        for user, options in jobs:
            look = "find /run/heldout -path '*/runs/*'; id -un"
            command = f'srun --chdir=/ --nodelist=n1 {options} sh -c "{look}"'
            assert lab.sh(command, user=user) == user
        centre.await_end()
    lab.sh("kill $(cat /dev/shm/theirs); rm /dev/shm/theirs", "n1")  # both are still there
    assert list(centre.mailboxes().rglob("0" * 32)) == []
    centre.assert_nodes_clean()


def zipped(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", data)
    return packed.getvalue()


def enveloped(data):
    statement = dsse.statement("receipt", {"prolog": "0" * 64}, {"text": data.decode()})
    return dsse.sign(PrivateKey.generate(), statement)


ENCODINGS = {
    "raw": bytes,
    "hex": lambda data: data.hex().encode(),
    "HEX": base64.b16encode,
    "base64": base64.b64encode,
    "base64url": base64.urlsafe_b64encode,
    "base64 in lines": base64.encodebytes,
    "base32": base64.b32encode,
    "lower base32": lambda data: base64.b32encode(data).lower(),
    "utf-16-le": lambda data: data.decode().encode("utf-16-le"),
    "utf-16-be": lambda data: data.decode().encode("utf-16-be"),
    "url": lambda data: quote(data).encode(),
    "form": lambda data: quote_plus(data).encode(),
    "url, every byte": lambda data: b"".join(b"%%%02x" % byte for byte in data),
    "json": lambda data: json.dumps(data.decode()).encode(),
    "json, every letter": lambda data: "".join(f"\\u{ord(c):04x}" for c in data.decode()).encode(),
    "gzip": lambda data: b"a header" + gzip.compress(data * 9),
    "gzip in base64url": lambda data: base64.urlsafe_b64encode(gzip.compress(data * 9)),
    "zip": lambda data: zipped(data * 9),
    "bundle": lambda data: zipped(enveloped(data)),
    "hex in a bundle": lambda data: zipped(enveloped(data.hex().encode())),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_the_search_finds_each_encoding_at_each_alignment(encode):
    for secret in (CANARY, 'the "odd" one: é???>>>~~~'):
        search = Search(secret)
        for shift in range(45, 60):
            assert search.finds(encode(f"{'x' * shift}{secret}yz".encode()))
            assert not search.finds(encode(f"{'x' * shift}{secret[:7]}yz".encode()))


def test_the_search_reads_names_links_and_files_that_changed(tmp_path):
    search, folder = Search("a planted secret"), tmp_path / "a planted secret"
    (file := tmp_path / "file").write_text("nothing yet")
    os.mkfifo(tmp_path / "fifo")
    assert search.under(tmp_path) == []
    file.write_text("a planted secret")
    folder.mkdir()
    (folder / "link").symlink_to("/a planted secret")
    assert set(search.under(tmp_path)) == {file, folder, folder / "link"}
