"""Service, courier and the evaluator's broker die at every durable write, on real Slurm."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from checkout import CHECKOUT
from heldout import statements
from heldout.formats.plan import Plan
from heldout_app.auditor import bundle_checks
from heldout_app.home.home import Home
from office import keys_given
from rig import ANY_HOST, Desk, Lab, until

URL = "http://127.0.0.1:8750"  # on the lab's own loopback


class Crashing:
    def __init__(self, lab, folder):
        self.lab, self.operator, self.folder = lab, Desk(folder, lab), folder
        self.notes, self.numbers, self.started = folder / "notes", [], []
        self.notes.touch()
        self.start(self.operator, "serve")
        self.courier, self.evaluator = self.join("courier"), self.join("evaluator")
        site = self.courier.home / "site.toml"
        site.write_text(site.read_text().replace("submit_seconds = 120", "submit_seconds = 2"))
        self.start(self.courier, "courier")
        self.start(self.evaluator, "broker", "--poll-seconds", "0.2")
        self.plan = self.operator.plan(sealed=folder / "data.sealed")

    def start(self, party, *arguments):
        dying = [sys.executable, CHECKOUT / "tests/support/dying.py", self.notes, *arguments]
        with (self.folder / f"{arguments[0]}.log").open("w") as log:
            env = os.environ | {"HELDOUT_HOME": str(party.home)}
            process = subprocess.Popen([*self.lab.enter, *dying], env=env, stdout=log, stderr=log)
        self.started.append(process)

    def join(self, role):
        party = Desk(self.folder, self.lab)
        party.home = self.folder / role
        invited = self.insist(self.operator, "invite", f"our-{role}", "--role", role, "--json")
        key = Home(self.lab.home).trust.site("lab").key
        self.insist(party, "join", URL, "--code", json.loads(invited)["code"], "--site-key", key)
        return party

    def insist(self, party, *arguments):
        """As a user does when the service is down: the same command again."""
        for _ in range(20):
            if (done := party.heldout(*arguments)).returncode == 0:
                return done.stdout
            assert "127.0.0.1:8750" in done.stderr, done.stderr
        raise AssertionError(done.stderr)

    def read(self, field):
        notes = map(json.loads, self.notes.read_text().splitlines())
        return [note for note in notes if field in note]

    def run_until_nobody_dies(self, holder):
        data, sealed = self.folder / "items.txt", self.folder / "data.sealed"
        data.write_text("an item")
        sealed.unlink(missing_ok=True)
        self.insist(self.evaluator, "seal", data, "-o", sealed, "--key-holder", holder, *ANY_HOST)
        deaths, runs = None, Home(self.lab.home).plane.runs
        while deaths != (deaths := len(self.read("died"))):
            submitted = self.insist(self.evaluator, "submit", self.plan, "--json")
            self.numbers.append(json.loads(submitted)["run"])
            until(lambda: "recorded" in runs.get(self.numbers[-1]), 150)
            assert all(process.poll() is None for process in self.started)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("operator")) as lab:
        crashing = Crashing(lab, tmp_path_factory.mktemp("crashes"))
        for holder in ("operator", "evaluator"):
            crashing.run_until_nobody_dies(holder)
        crashing.jobs = lab.sh("squeue --noheader --states=all --format=%j").split()
    for process in crashing.started:
        process.wait()
    crashing.home = Home(lab.home)
    crashing.runs = [crashing.home.plane.runs.get(number) for number in crashing.numbers]
    return crashing


def test_each_died_on_both_sides_of_its_writes(crashed):
    deaths = [note["died"] for note in crashed.read("died")]
    kinds = "registered admitted submitting submitted started requested released recorded"
    expected = [("serve", f"event {kind}") for kind in kinds.split()]
    expected += [("serve", "INTO answers"), ("broker", "INTO answers"), ("broker", "/broker/keys")]
    expected += [("courier", what) for what in ("sbatch", "/claim", "answer.json", "/close")]
    for who, what in expected:
        for when in ("before", "after"):
            assert any(d.startswith(f"{who}: {when}") and what in d for d in deaths), (who, what)


def test_no_acknowledged_event_is_lost(crashed):
    runs, acknowledged = crashed.home.plane.runs, crashed.read("event")
    assert {note["event"] for note in acknowledged} >= {"submitting", "started", "released"}
    assert [note for note in acknowledged if note["event"] not in runs.get(note["run"])] == []


def test_no_job_is_submitted_twice(crashed):
    plane = crashed.home.plane
    assert [run.number for run in plane.runs.newest(None, None, 99)] == crashed.numbers[::-1]
    plans = {n: statements.unverified(Plan, plane.plan(n)) for n in crashed.numbers}
    with_job = [plans[run.number].nonce for run in crashed.runs if run.job]
    assert sorted(note["sbatch"] for note in crashed.read("sbatch")) == sorted(with_job)
    assert sorted(crashed.jobs) == sorted(f"heldout-{nonce}" for nonce in with_job)


def test_no_key_is_released_twice(crashed):
    handed = Counter(run for run, _ in {(n["run"], n["key"]) for n in crashed.read("key")})
    assert handed == {run.number: 1 for run in crashed.runs if run.job}
    homes = {"operator": crashed.home, "evaluator": Home(crashed.evaluator.home)}
    for dataset in crashed.home.plane.datasets.all():
        holder = homes[dataset.key_holder]
        count = sum(handed[run.number] for run in crashed.runs if run.terms == dataset.terms)
        logged = keys_given(crashed.home, dataset.terms)[0]
        assert (dataset.releases, logged, holder.broker.releases(dataset.terms)) == (count,) * 3


def test_every_run_ends_in_a_record_and_every_job_succeeds(crashed):
    for run in crashed.runs:
        path = crashed.folder / f"{run.number}.zip"
        crashed.home.view.write_bundle(run.number, path)
        verdict = bundle_checks.verify(path, crashed.home.trust)
        # A courier that dies between its claim and sbatch cannot know that no job exists.
        assert (verdict.verified, verdict.reason) == (True, None if run.job else "submit-failed")
    assert sum(not run.job for run in crashed.runs) == 2  # after the claim, and before sbatch
