"""The scheduler seam on real Slurm with its commands, and the choice of a driver."""

import subprocess
import sys

import pytest

from heldout.errors import InputError
from heldout_control.scheduler.pyslurm_driver import Pyslurm
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_control.site import SlurmSettings
from heldout_control.transport.base import Local
from scheduler_rig import SchedulerTests


class TestCommands(SchedulerTests):
    driver = SlurmCommands


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"driver": "pyslurm", "ssh": "login"}, "only the Slurm of the host"),
        ({"driver": "pyslurm", "cluster": "far"}, "only the Slurm of the host"),
        ({"driver": "pyslurm", "options": ["--constraint=big"]}, "cannot pass on --constraint"),
        ({"options": ["--clusters=far"]}, "name the cluster in `cluster`"),
        ({"options": ["-M", "far"]}, "name the cluster in `cluster`"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        SlurmSettings(partition="heldout", **settings)


def test_a_missing_pyslurm_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = f"{tmp_path}/bin/python"
    settings = SlurmSettings(partition="heldout", driver="pyslurm", pyslurm_python=python)
    with pytest.raises(InputError, match=r"No module named 'pyslurm'\. Install the pyslurm for"):
        Pyslurm(Local(), settings)
