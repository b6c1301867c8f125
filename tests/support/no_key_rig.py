"""Runs in the lab that wait while a test interferes, and the check of how they ended."""

import tomllib

import tomli_w

from heldout_app.home.home import Home
from heldout_simulate.lab import layout
from office import keys_given
from rig import ECHO_HARNESS, ECHO_MODEL, Desk, until

# With HOLD set, a part waits at its start until the test lets it go.
HOLD = """
import os, time
if "HOLD" in os.environ:
    open("/tmp/held", "w").close()
    while os.path.exists("/tmp/held"): time.sleep(0.02)
"""
HELD = {"env": {"HOLD": "1"}}


class Bench(Desk):
    """A desk in a lab, which builds each image once for all the tests."""

    built = {}

    def image(self, program):
        if program not in self.built:
            self.built[program] = super().image(program)
        return self.built[program]

    def echo(self, **tables):
        return self.plan(HOLD + ECHO_MODEL, HOLD + ECHO_HARNESS, **tables)

    def held(self, role):
        """Wait for the part to hold. Returns its node, and the job's node memory there."""

        def find():
            script = f"ls -d /run/heldout/runs/*/memory/{role}/tmp/held"
            found = ((node, self.lab.attempt(script, node).stdout) for node in layout.NODES)
            return next(((node, out.split(f"/{role}/")[0]) for node, out in found if out), None)

        return until(find)

    def run_held(self, role, script):
        """Run, and while the part holds, do `script` as root in node memory."""

        def meanwhile(process):
            self.node, memory = self.held(role)
            self.lab.sh(f"cd {memory}; {script}\nrm {role}/tmp/held", self.node)

        return self.run(self.echo(**{role: HELD}), meanwhile)

    def edit_site(self, change):
        file = self.lab.path("/run/lab/site.toml")
        site = tomllib.loads(file.read_text())
        change(site)
        file.write_text(tomli_w.dumps(site))

    def await_queued(self):
        until(lambda: "submitted" in self.events(1))

    def events(self, number):
        return [entry.event.kind for entry in Home(self.home).plane.ledger.entries(number)]


def assert_ended(desk, ran, outcome, reason, keys=0):
    assert ran.ending == (3, outcome, reason), ran.stderr
    assert reason in ran.stderr
    status, verdict = desk.verify(ran.bundle)
    assert (status, verdict["verified"], verdict["outcome"]) == (3, True, outcome)
    assert verdict["metrics"] == ran.result["metrics"] == {}
    home = Home(desk.home)
    run = home.plane.runs.get(ran.result["run"])
    assert keys_given(home, run.terms) == (keys, keys)
    assert ("release.json" in ran.members) == ("released" in run)
