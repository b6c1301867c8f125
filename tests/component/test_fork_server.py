"""A forked command behaves as the installed one does, or the tests that use it prove little."""

import os
import signal
import subprocess

import pytest

from fork_server import HELDOUT, Forked, serves


@pytest.mark.parametrize("arguments", [["--help"], ["no-such-command"], ["show", "missing.zip"]])
def test_output_and_status_are_those_of_the_installed_command(arguments, tmp_path):
    env = os.environ | {"HELDOUT_HOME": str(tmp_path / "home")}
    real = subprocess.run([HELDOUT, *arguments], env=env, cwd=tmp_path, capture_output=True)
    forked = Forked(arguments, env, tmp_path)
    assert forked.communicate(60) == (real.stdout.decode(), real.stderr.decode())
    assert forked.returncode == real.returncode


def test_a_signal_reaches_the_command(simulated):
    with simulated.start("serve", "--port", "0") as process:
        assert "url" in process.stderr.readline()
        assert process.poll() is None
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_another_program_or_another_start_up_is_not_forked():
    assert serves(HELDOUT, os.environ | {"HELDOUT_HOME": "/elsewhere"})
    assert not serves("/elsewhere/heldout", os.environ)
    assert not serves(HELDOUT, os.environ | {"PYTHONPATH": "/elsewhere"})
