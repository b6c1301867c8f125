"""A courier in the lab, and a run whose harness waits to be let go."""

import json
import signal
import subprocess
from contextlib import contextmanager

from heldout_app.home.home import Home
from office import keys_given
from rig import ECHO_HARNESS, ECHO_MODEL, HELDOUT, Desk, predicate, until

HELD_HARNESS = f"""
import os, time
open("/tmp/held", "w").close()
while "HOLD" in os.environ and os.path.exists("/tmp/held"): time.sleep(0.02)
{ECHO_HARNESS}
"""
STOP_CONTROLLER = """pid=$(cat /run/lab/pids/slurmctld.pid); kill $pid
while [ -e /proc/$pid ]; do sleep 0.05; done"""


@contextmanager
def running(lab, *command):
    """A command that ends well on SIGTERM, which `nsenter` would not pass on."""
    script = 'echo $$; exec "$@"'
    with subprocess.Popen(
        [*lab.enter, "sh", "-c", script, "sh", *command], stdout=subprocess.PIPE, text=True
    ) as process:
        pid = int(process.stdout.readline())
        try:
            yield
        finally:
            lab.attempt(f"kill {pid}")
    assert process.returncode in (0, -signal.SIGTERM if "serve" in command else 0)


class Centre(Desk):
    def __init__(self, folder, lab):
        super().__init__(folder, lab)
        self.own = Home(self.home)
        self.template = self.plan(ECHO_MODEL, HELD_HARNESS)
        self.holding = folder / "holding.toml"
        self.holding.write_text(self.template.read_text() + '[harness.env]\nHOLD = "1"\n')

    def courier(self):
        return running(self.lab, "env", f"HELDOUT_HOME={self.home}", HELDOUT, "courier")

    def submit(self):
        """A run whose harness has the data, and waits to be let go."""
        self.number = json.loads(self.heldout("submit", self.holding, "--json").stdout)["run"]
        self.keys = keys_given(self.own, self.status.terms)[0]

    @property
    def status(self):
        return self.own.view.status(self.number)

    def says(self, words):
        until(lambda: (report := self.status.report) and words in report.doing)

    def await_harness(self):
        until(lambda: self.status.state == "running")
        self.job = self.status.job
        self.held = "/run/heldout/runs/*/memory/harness/tmp/held"
        until(lambda: not self.lab.attempt(f"ls {self.held}", self.job.node).returncode)

    def let_go(self):
        self.lab.sh(f"rm {self.held}", self.job.node)

    def ending(self):
        """Outcome, reason, the job's state and the wipe, from a bundle that verifies."""
        until(lambda: self.status.outcome, 120)
        bundle = self.folder / f"{self.number}.zip"
        self.own.view.write_bundle(self.number, bundle)
        verdict, record = self.verify(bundle)[1], predicate(bundle, "record.json")
        assert (verdict["verified"], record["job"]["id"]) == (True, self.job.id)
        assert keys_given(self.own, self.status.terms) == (self.keys + 1, self.keys + 1)
        wipe = record["summary"]["wipe"]
        ended = verdict["outcome"], record["summary"]["reason"], record["job"]["state"]
        return *ended, wipe and wipe["clean"]
