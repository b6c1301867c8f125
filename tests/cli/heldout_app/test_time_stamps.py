"""Checkpoints that an RFC 3161 authority has stamped, and what a verdict makes of them."""

import random
import shutil
import time
import zipfile
from types import SimpleNamespace

import pytest

from heldout import bundle
from heldout.encoding import sha256
from heldout.formats.record import Member
from heldout.verdict import result
from heldout_app.auditor.bundle_checks import read_trust
from heldout_app.home.home import Home
from rig import Desk, until
from service_rig import Served
from time_authority import Authority

STAMP = Member.STAMPS[0]


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    """A run that ended while both authorities were down, and one that `first` stamped at once."""
    desk = Desk(tmp_path_factory.mktemp("stamps"))
    with Authority(desk.folder, "first") as first, Authority(desk.folder, "second") as second:
        plain, trusts = shutil.copy(desk.trust, desk.folder / "plain.toml"), {}
        for name, each in (("first", first), ("second", second)):
            add = ("trust", "add-time-authority", name, "--root", each.root)
            assert desk.heldout(*add, "--url", each.url).returncode == 0
            trusts[name] = shutil.copy(plain, desk.folder / f"{name}.toml")
            assert desk.heldout(*add, "--require", "--trust", trusts[name]).returncode == 0
        first.change, second.change = lambda reply: None, lambda reply: reply[:-1] + b"?!"
        began, plan = int(time.time()), desk.plan()
        early, first.change = desk.run(plan), bytes
        yield SimpleNamespace(
            desk=desk,
            authorities=(first, second),
            trusts=trusts | {"plain": plain},
            began=began,
            early=early,
            later=desk.run(plan),
        )


def verdict(stamped, trust, path, **changes):
    read = bundle.read(path)
    content = {name: data for name, data in (read.content | changes).items() if data}
    digests = {name: sha256(data) for name, data in content.items()}
    digests[Member.RESULTS] = read.digests[Member.RESULTS]
    return result.verify(content, digests, read_trust(stamped.trusts[trust]))


def failure(found):
    return next((f"{c.id}: {c.detail}" for c in found.checks if c.status == "failed"), None)


def test_the_verdict_says_by_when_and_on_whose_word(stamped):
    done = stamped.desk.heldout("verify", stamped.later.bundle, "--trust", stamped.trusts["first"])
    assert done.returncode == 0 and "recorded no later than 20" in done.stdout
    [stamp] = verdict(stamped, "first", stamped.later.bundle).stamps
    assert stamp.authority == "first" and stamped.began <= stamp.time <= time.time() + 2
    unknown = verdict(stamped, "plain", stamped.later.bundle)
    assert (unknown.verified, unknown.stamps) == (True, [])


def test_openssl_accepts_what_the_bundle_holds(stamped):
    first = stamped.authorities[0]
    with zipfile.ZipFile(stamped.later.bundle) as members:
        members.extractall(first.folder)
    said = first.openssl(f"ts -verify -data stamped-checkpoint -in {STAMP} -CAfile root.pem")
    assert said == b"Verification: OK\n"


def test_an_authority_that_is_down_delays_the_stamp_and_loses_no_run(stamped):
    assert stamped.early.ending == (0, "succeeded", None)
    assert "fetch it again" in failure(verdict(stamped, "first", stamped.early.bundle))
    assert "no authority" in failure(verdict(stamped, "second", stamped.later.bundle))
    stamped.authorities[1].change, again = bytes, stamped.desk.folder / "again.zip"
    home = Home(stamped.desk.home)
    home.view.write_bundle(1, again)
    assert [verdict(stamped, name, again).stamps[0].authority for name in ("first", "second")] == [
        "first",
        "second",
    ]
    asked = [each.asked for each in stamped.authorities]
    home.view.write_bundle(2, again)
    assert [each.asked for each in stamped.authorities] == asked


def test_a_stamp_from_before_the_record_or_on_other_bytes_fails(stamped):
    later, early = (bundle.read(r.bundle).content for r in (stamped.later, stamped.early))
    older = {"stamped-checkpoint": early["checkpoint"], "stamped-proof.json": early["proof.json"]}
    moved = verdict(stamped, "first", stamped.later.bundle, **older)
    assert "does not cover this run's events" in failure(moved)
    borrowed = verdict(stamped, "first", stamped.early.bundle, **older, **{STAMP: later[STAMP]})
    assert "time-stamp: stamp-1.tsr: it does not verify" in failure(borrowed)
    for member in older:
        assert failure(verdict(stamped, "first", stamped.later.bundle, **{member: None}))


def test_no_changed_stamp_gives_another_time(stamped):
    reply, chance = bundle.read(stamped.later.bundle).content[STAMP], random.Random(0)
    honest = verdict(stamped, "first", stamped.later.bundle).stamps
    year = reply.index(time.strftime("%Y", time.gmtime(honest[0].time)).encode()) + 3
    for place in (year, len(reply) - 1, 0, *chance.sample(range(len(reply)), 60)):
        changed = reply[:place] + bytes([reply[place] ^ 1]) + reply[place + 1 :]
        found = verdict(stamped, "first", stamped.later.bundle, **{STAMP: changed})
        assert not found.verified or (found.stamps == honest and place not in (year, 0))


def test_a_service_asks_for_stamps_though_nobody_fetches_a_bundle(stamped):
    desk = stamped.desk
    home = shutil.copytree(desk.home, desk.folder / "served")
    with Authority(desk.folder, "third") as third:
        add = ("trust", "add-time-authority", "third", "--root", third.root, "--url", third.url)
        assert desk.heldout(*add, "--trust", home / "trust.toml").returncode == 0
        with Served(home):
            kept = "SELECT 1 FROM stamps WHERE authority = 'third'"
            until(lambda: Home(home).plane.ledger.db.one(kept))


def test_an_audit_does_not_claim_the_stamps_that_only_bundles_hold(stamped):
    desk = stamped.desk
    assert desk.heldout("ledger", "-o", "export").returncode == 0
    done = desk.heldout("audit", "export", "--trust", stamped.trusts["first"])
    assert done.returncode == 0 and "That the runs have time stamps" in done.stdout
