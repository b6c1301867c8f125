"""The prolog and the epilog beside other accounts and a failing spool, in a mount namespace."""

import ctypes
import json
import os
import signal
import socket
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from heldout import spool, statements
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import InputError, ReasonError
from heldout.formats.node import Receipt
from heldout_node import linux
from heldout_node.root import deliver, epilog, prolog, report
from heldout_node.runner.hardware import Hardware
from heldout_node.settings import Accounts, Node

NONCE = "0" * 32
SUBMITTER = 65534
# The epilog ends every process of the run's uids, so these are nobody else's.
RUNNER = 1_000_000_000 + 128 * os.getpid()
FIRST_PART, BYSTANDER = RUNNER + 1, RUNNER + 100


@contextmanager
def acting_as(uid):
    libc = ctypes.CDLL(None)
    libc.setfsgid(uid)
    libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(0)


class Site:
    """One node, with a spool that is a small file system of its own."""

    def __init__(self, top):
        self.spool, self.victim = top / "spool", top / "victim"
        self.run_folder = spool.run_folder(self.spool, NONCE)
        self.spool.mkdir()
        linux.mount("spool", self.spool, "tmpfs", options="size=1m,mode=0755")
        self.run_folder.mkdir(parents=True)
        os.chown(self.run_folder, SUBMITTER, SUBMITTER)
        self.victim.write_text("root's own")
        (top / "policy.toml").write_text(f'spool = "{self.spool}"\nmemory_percent = 1')
        (top / "node.key").write_bytes(PrivateKey.generate().pem())
        (top / "node-cert.json").write_text("{}")
        accounts = Accounts(RUNNER, RUNNER, FIRST_PART, FIRST_PART, subordinate_uids=3)
        self.node = Node(top, top / "state", "centre", accounts)
        self.job = self.node.job(str(RUNNER))

    def prolog(self):
        prolog.prolog(self.node, self.job.id, NONCE, SUBMITTER, SUBMITTER)

    def epilog(self, *seconds):
        return epilog.epilog(self.job, self.node.config, *seconds)

    @contextmanager
    def full(self):
        with suppress(OSError):
            (self.spool / "filler").write_bytes(bytes(2 << 20))
        yield
        (self.spool / "filler").unlink()

    @contextmanager
    def absent(self):
        linux.mount("cover", self.spool, "tmpfs")
        yield
        linux.unmount(self.spool)

    @property
    def kept(self):
        return list(self.node.state.glob("undelivered/*"))

    def assert_clean_receipt(self):
        receipt = self.run_folder / "receipt.json"
        facts = json.loads(dsse.split(receipt.read_bytes())[0])["predicate"]
        assert facts["processes_ended"] and facts["files_overwritten"] and facts["unmounted"]
        assert receipt.stat().st_uid == SUBMITTER
        assert (self.kept, self.job.path.exists()) == ([], False)

    def assert_victim_untouched(self):
        assert (self.victim.read_text(), self.victim.stat().st_uid) == ("root's own", 0)


@pytest.fixture
def site(monkeypatch):
    """The test's thread enters a mount namespace of its own, and comes back afterwards."""
    monkeypatch.setattr(deliver, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    # Not pytest's tmp_path, which other accounts cannot enter.
    with (
        tempfile.TemporaryDirectory() as top,
        open("/proc/thread-self/ns/mnt") as outside,
        chdir("/"),
    ):
        umask = os.umask(0o022)
        linux.private_mounts()
        try:
            linux.mount("top", top, "tmpfs", options="mode=0755")
            yield Site(Path(top))
        finally:
            linux.setns(outside.fileno(), linux.NEWNS)
            os.umask(umask)


def test_no_link_of_the_runners_account_leads_the_prolog_astray(site, monkeypatch):
    def then_plant(step):
        def both(*arguments):
            step(*arguments)
            with acting_as(RUNNER), suppress(PermissionError):
                site.job.key.unlink(missing_ok=True)
                site.job.key.symlink_to(site.victim)

        return both

    for owner, name in ((linux, "mount"), (Path, "write_bytes"), (os, "chown")):
        monkeypatch.setattr(owner, name, then_plant(getattr(owner, name)))
    site.prolog()
    assert site.job.key.is_symlink()
    site.assert_victim_untouched()


def test_no_link_leads_the_epilog_to_read_or_write_another_file(site):
    site.prolog()
    with acting_as(RUNNER):
        site.job.run_digest.write_text(sha256(site.victim.read_bytes()))
        (site.job.memory / "run.json").symlink_to(site.victim)
    (site.run_folder / "receipt.json").symlink_to(site.victim)
    assert site.epilog()
    site.assert_clean_receipt()
    site.assert_victim_untouched()
    assert not (site.run_folder / "run.json").exists()


def test_a_mailbox_that_is_a_link_is_followed_only_with_the_submitters_rights(site, monkeypatch):
    site.run_folder.rmdir()
    site.run_folder.symlink_to(site.node.config)
    (site.node.config / "prolog.json").write_text("root's own")
    monkeypatch.setattr(prolog, "_SPOOL_SECONDS", 0)
    site.prolog()
    assert (site.node.config / "prolog.json").read_text() == "root's own"


@pytest.mark.parametrize("uid", [BYSTANDER, SUBMITTER], ids=["bystander", "submitter"])
def test_no_other_user_can_hold_node_memory(site, uid):
    site.prolog()
    for ours in (RUNNER, FIRST_PART, FIRST_PART + 2):
        with acting_as(ours):
            os.close(os.open(site.job.memory, os.O_PATH))
    with acting_as(uid):
        above = os.open(site.job.path, os.O_PATH)
        # Every way to hold a mount, or to watch or measure it, begins by looking up its name.
        with pytest.raises(PermissionError):
            os.open(site.job.memory.name, os.O_PATH, dir_fd=above)
    assert site.epilog()
    os.close(above)
    site.assert_clean_receipt()


def test_where_other_users_cannot_be_kept_out_nothing_is_mounted(site):
    site.node.state.mkdir()
    linux.mount("state", site.node.state, "ramfs")
    with pytest.raises(InputError, match="access control lists"):
        site.prolog()
    assert not site.job.memory.exists()
    assert site.epilog()


@pytest.mark.parametrize("trouble", [Site.full, Site.absent])
def test_a_receipt_stays_on_the_node_until_the_spool_takes_it(site, trouble):
    site.prolog()
    site.job.run_digest.write_text(sha256(b"the statement"))
    (site.job.memory / "run.json").write_bytes(b"the statement")
    with trouble(site):
        assert site.epilog(0)
        deliver.send_kept(site.node.state)
        assert (len(site.kept), site.job.path.exists()) == (1, False)
    deliver.send_kept(site.node.state)
    site.assert_clean_receipt()
    assert (site.run_folder / "run.json").read_bytes() == b"the statement"


def test_with_no_room_to_keep_it_the_receipt_is_still_sent(site):
    site.prolog()
    (site.node.state / "undelivered").touch()
    assert site.epilog()
    site.assert_clean_receipt()


@pytest.mark.parametrize("why", ["recorded", "old", "damaged"])
def test_a_receipt_that_is_of_no_more_use_is_dropped(site, why):
    site.prolog()
    with site.full():
        site.epilog(0)
        if why == "recorded":
            site.run_folder.rename(site.spool / "removed")
        elif why == "old":
            os.utime(site.kept[0], (0, 0))
        else:
            site.kept[0].write_text("[")
        deliver.send_kept(site.node.state)
    assert site.kept == []


def test_a_spool_that_hangs_is_left_behind_and_the_receipt_is_kept(site, monkeypatch):
    site.prolog()
    monkeypatch.setattr(deliver, "_HANG_SECONDS", 0.1)
    monkeypatch.setattr(deliver, "_write_each", lambda *_: signal.pause())
    assert site.epilog(0)
    assert len(site.kept) == 1


def test_a_receipt_that_cannot_be_delivered_holds_up_no_older_one(site):
    site.prolog()
    with site.full():
        site.epilog(0)
    (blocked := site.spool / "runs/blocked").mkdir()
    (blocked / "receipt.json").mkdir()
    newer = deliver.Delivery((0, 0, []), str(blocked), {"receipt.json": "00"})
    path = deliver.keep(site.node.job("999"), newer)
    os.utime(path, (time.time() + 60,) * 2)
    deliver.send_kept(site.node.state)
    assert site.kept == [path]
    assert (site.run_folder / "receipt.json").is_file()


def test_a_tpm_that_does_not_answer_costs_the_quotes_and_not_the_wipe(site):
    config = site.node.config
    (config / "node-tpm.json").write_text("{}")
    (config / "node-policy.toml").write_text(f'tpm = "device:{config}/none"')
    site.prolog()
    with pytest.raises(ReasonError, match="tpm-failed"):
        Hardware.of(site.job, config)
    (site.job.memory / epilog.QUOTE_WANTED).write_text("1")  # as if it had failed only later
    assert site.epilog()
    receipt = statements.unverified(Receipt, (site.run_folder / "receipt.json").read_bytes())
    assert (receipt.clean, receipt.quote) == (True, None)


def test_each_run_leaves_a_line_in_the_log_and_a_count(site, monkeypatch):
    monkeypatch.setattr(report, "STATE", site.node.state)
    monkeypatch.setattr(report, "SYSLOG", str(site.node.config / "log"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as log:
        log.bind(report.SYSLOG)
        site.prolog()
        assert site.epilog() and site.epilog()
        assert log.recv(999).startswith(f"<30>heldout: job={site.job.id} wipe=clean ".encode())
        with pytest.raises(BlockingIOError):
            log.recv(999)
    site.prolog()
    assert site.epilog()  # although nothing takes the line
    families = text_string_to_metric_families((site.node.state / report.METRICS).read_text())
    assert {s.labels["result"]: s.value for s in next(families).samples} == {
        "clean": 2,
        "failed": 0,
    }
