"""An operator, a service and evaluators who give their commands in this process."""

import io
import json
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import pytest

from heldout.encoding import sha256
from heldout_app.evaluator import dataset_checks
from heldout_app.home.home import Home
from heldout_cli import main
from rig import Desk
from service_rig import Served

HELD = ("--key-holder", "evaluator", "--min-level", "simulated")


class User(Desk):
    """Gives commands in this process, which is quicker. `start` still makes a real one."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.lab, self._count = folder, None, 0
        self.home, self.trust = folder / "home", folder / "home/trust.toml"

    def heldout(self, *arguments, stdin=""):
        out, errors, before = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
            patch.chdir(self.folder)
            patch.setenv("HELDOUT_HOME", str(self.home))
            patch.setattr(sys, "argv", ["heldout", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.StringIO(stdin))
            with pytest.raises(SystemExit) as ended:
                main.main()
        signal.signal(signal.SIGTERM, before)
        return subprocess.CompletedProcess(
            arguments, ended.value.code, out.getvalue(), errors.getvalue()
        )

    def says(self, status, *arguments, **more):
        done = self.heldout(*arguments, **more)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def json(self, *arguments, status=0):
        done = self.heldout(*arguments, "--json")
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)

    def key(self, sealed):
        home = Home(self.home)
        return home.broker.data_key(dataset_checks.own(home)[sha256(sealed.read_bytes())].digest)


class World:
    def __init__(self, folder):
        self.operator = User(folder / "operator")
        self.operator.says(0, "init")
        self.served = Served(self.operator.home, tls=True)
        self.site_key = Home(self.operator.home).trust.sites[0].key

    def joining(self, name, role="evaluator"):
        code = self.served.invite(name, role)
        return "join", self.served.url, "--ca", self.served.ca, "--code", code

    def evaluator(self, folder):
        user = User(folder)
        user.says(0, *self.joining(folder.name), "--site-key", self.site_key)
        return user

    def provider(self, folder):
        user = User(folder)
        user.says(0, *self.joining(folder.name, "provider"), "--site-key", self.site_key)
        return user

    @contextmanager
    def carrying(self):
        with running(self.operator, "courier"):
            yield

    @contextmanager
    def down(self):
        self.served.stop()
        try:
            yield
        finally:
            self.served.start()


@contextmanager
def running(user, *arguments):
    with user.start(*arguments) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()  # its last words need the pipes open
