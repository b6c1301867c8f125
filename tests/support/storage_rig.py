"""Small real disks, and an operator and evaluators who give their commands in this process."""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from heldout.encoding import sha256
from heldout_app.home.home import Home
from heldout_cli import main
from heldout_control.storage.file_store import upload
from rig import Desk

MIB = 1 << 20


@contextmanager
def small_disk(folder, mebibytes):
    """A tmpfs in a mount namespace of its own, reached through the process that holds it."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={mebibytes}m small "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(disk, leaving=0):
    """Take all but so many bytes, as another program might."""
    filler = disk / "filler"
    filler.unlink(missing_ok=True)
    space = os.statvfs(disk)
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, space.f_bavail * space.f_frsize - leaving)
    return filler


def send(receiver, size):
    """Upload so many random bytes, and return their digest."""
    data = os.urandom(size)
    upload(receiver, sha256(data), lambda write: write(data))
    return sha256(data)


class Person(Desk):
    """A `Desk` whose commands need no process of their own."""

    def __init__(self, folder, *first_command):
        folder.mkdir(exist_ok=True)
        self.folder, self.home, self.lab, self._count = folder, folder / "home", None, 0
        self.says(0, *first_command)

    @classmethod
    def joined(cls, folder, served, role="evaluator"):
        code, site = served.invite(folder.name, role), Home(served.home).trust.sites[0]
        return cls(folder, "join", served.url, "--code", code, "--site-key", site.key)

    def heldout(self, *arguments):
        out, errors, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
            patch.chdir(self.folder)
            patch.setenv("HELDOUT_HOME", str(self.home))
            patch.setattr(sys, "argv", ["heldout", *map(str, arguments)])
            status = main._status()
        signal.signal(signal.SIGTERM, handler)
        return subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())

    def says(self, status, *arguments):
        done = self.heldout(*arguments)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def json(self, *arguments):
        done = self.heldout(*arguments, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)
