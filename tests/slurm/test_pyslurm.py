"""The scheduler tests, and a whole run, with real pyslurm."""

import sys

import pytest

from heldout.errors import InputError
from heldout_control.scheduler.pyslurm_driver import Pyslurm
from no_key_rig import Bench
from rig import Lab
from scheduler_rig import SchedulerTests, connect


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pyslurm")) as running:
        yield running


class TestPyslurm(SchedulerTests):
    driver = Pyslurm


def test_a_run_is_submitted_and_observed_with_no_sbatch_or_squeue(tmp_path):
    with Lab(tmp_path / "home") as lab:
        lab.sh("""rm /usr/bin/sbatch /usr/bin/squeue /usr/bin/scancel
            scontrol create reservation ReservationName=ours Nodes=n2 Users=heldout-job \
                StartTime=now Duration=60""")
        bench = Bench(tmp_path, lab)
        chosen = {"account": "paid", "reservation": "ours"}
        options = [f"--{name}={value}" for name, value in chosen.items()]
        bench.edit_site(lambda site: site["slurm"].update(driver="pyslurm", options=options))
        ran = bench.run(bench.echo())
        assert (ran.ending, bench.verify(ran.bundle)[0]) == ((0, "succeeded", None), 0)
        assert {name: ran.record["job"][name] for name in chosen} == chosen
        memory = lab.sh("sinfo --noheader --nodes=n2 --format=%m")
        assert f"MinMemoryNode={memory}M" in lab.sh("scontrol show job").split()


def test_a_pyslurm_of_another_release_is_refused(lab):
    """The installed pyslurm, with the version of an older one."""
    older = "/run/lab/older"
    lab.sh(f"""cp -a {sys.prefix} {older}
        echo '__version__ = "23.2.3"' >>$(echo {older}/lib/*/site-packages/pyslurm/version.py)""")
    with pytest.raises(InputError, match=r"for Slurm 23\.02, and this host has Slurm 24\.11"):
        connect(Pyslurm, lab, pyslurm_python=f"{older}/bin/python")
