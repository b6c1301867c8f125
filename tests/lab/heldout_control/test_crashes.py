"""Service, courier and both parties' brokers die at every durable write, on real Slurm.

The first runs are of a plain model on data whose key the operator holds. The later ones are of an
offered model on data whose key the evaluator holds.
"""

import json
import os
import subprocess
import sys
import tomllib
from collections import Counter

import pytest
import tomli_w

import offer_rig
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

    def offer_the_model(self):
        """A provider joins and offers the plan's model, and the plan names that offer instead."""
        self.provider, tables = self.join("provider"), tomllib.loads(self.plan.read_text())
        terms = {
            "evaluators": [Home(self.evaluator.home).key("evaluator").public.text],
            "harnesses": [tables["harness"]["image"]],
            "allow": offer_rig.ANY_HOST,
        }
        typed, made = self.folder / "offer.toml", self.folder / "model.offer"
        typed.write_text(tomli_w.dumps({"name": "echo", "model": tables["model"], "terms": terms}))
        self.insist(self.provider, "offer", typed, "-o", made)
        self.plan.write_text(tomli_w.dumps(tables | {"model": {"offer": str(made)}}))
        self.start(self.provider, "broker", "--poll-seconds", "0.2", who="provider")

    def start(self, party, *arguments, who=None):
        who = who or arguments[0]
        dying = [sys.executable, CHECKOUT / "tests/support/dying.py", self.notes, who, *arguments]
        with (self.folder / f"{who}.log").open("w") as log:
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
        crashing.run_until_nobody_dies("operator")
        crashing.offer_the_model()
        crashing.run_until_nobody_dies("evaluator")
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
    kinds = "admitted requested released recorded"
    expected += [("serve", f"event model-{kind}") for kind in kinds.split()]
    expected += [("serve", "UPDATE offered_runs"), ("provider", "INTO answers")]
    expected += [("provider", "/broker/keys"), ("courier", "model-answer.json")]
    expected += [("courier", "/key for the model"), ("courier", "/key after the model's")]
    for who, what in expected:
        for when in ("before", "after"):
            assert any(d.startswith(f"{who}: {when}") and what in d for d in deaths), (who, what)


def test_no_acknowledged_event_is_lost(crashed):
    runs, acknowledged = crashed.home.plane.runs, crashed.read("event")
    assert {note["event"] for note in acknowledged} >= {
        "submitting",
        "started",
        "released",
        "model-released",
    }
    assert [note for note in acknowledged if note["event"] not in runs.get(note["run"])] == []


def test_no_job_is_submitted_twice(crashed):
    plane = crashed.home.plane
    assert [run.number for run in plane.runs.newest(None, None, 99)] == crashed.numbers[::-1]
    plans = {n: statements.unverified(Plan, plane.plan(n)) for n in crashed.numbers}
    with_job = [plans[run.number].nonce for run in crashed.runs if run.job]
    assert sorted(note["sbatch"] for note in crashed.read("sbatch")) == sorted(with_job)
    assert sorted(crashed.jobs) == sorted(f"heldout-{nonce}" for nonce in with_job)


def test_no_key_is_released_twice(crashed):
    runs = {run.number: run for run in crashed.runs}
    keys = {(n["run"], n["event"], n["key"]) for n in crashed.read("key")}
    handed = Counter((number, runs[number].events[event].terms) for number, event, _ in keys)
    guards = [(run, terms) for run in crashed.runs for terms in (run.terms, run.offer) if terms]
    assert handed == {(run.number, terms): 1 for run, terms in guards if run.job}
    homes = {"operator": crashed.home, "evaluator": Home(crashed.evaluator.home)}
    homes["provider"] = Home(crashed.provider.home)
    datasets = crashed.home.plane.datasets.all()
    assert {dataset.key_holder for dataset in datasets if dataset.releases} == homes.keys()
    for dataset in datasets:
        holder = homes[dataset.key_holder]
        count = sum(handed[number, dataset.terms] for number in runs)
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
