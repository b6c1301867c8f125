"""`heldout courier` on real Slurm: through sshd, from a login node, and past Slurm's mishaps."""

import json
import re
import shutil

import pytest

from courier_lab_rig import STOP_CONTROLLER, Centre, running
from rig import ANY_HOST, Lab, until

HOME = "/run/lab/home/evaluator"


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    with Lab(folder / "home") as lab:
        lab.sh("""printf 'MessageTimeout=2\\nSlurmdTimeout=6\\n' >>/etc/slurm/slurm.conf
            scontrol reconfigure; /run/lab/bin/parties""")
        yield Centre(folder, lab)


def test_a_run_passes_through_sshd_and_one_through_a_courier_on_the_login_node(centre):
    lab, shared = centre.lab, centre.lab.path("/run/lab/shared")

    def act(user, script):
        return lab.sh(f"/run/lab/bin/as {user} sh -ec '{script}'")

    def join(user, role):
        code = json.loads(act("operator", f"heldout invite lab-{user} --role {role} --json"))[
            "code"
        ]
        act(user, f"heldout join http://127.0.0.1:8400 --code {code}")

    def run(number):
        options = " ".join(ANY_HOST)
        act("evaluator", f"echo {number} >items.txt; heldout seal items.txt -o {number} {options}")
        plan = centre.template.read_text().replace(str(centre.folder), "/run/lab/shared")
        (shared / "plan.toml").write_text(
            re.sub("sealed = .*", f'sealed = "{HOME}/{number}"', plan)
        )
        lab.sh("chmod -R a+rX /run/lab/shared")
        act("evaluator", f"heldout run /run/lab/shared/plan.toml --bundle {number}.zip")
        command = f"heldout verify {number}.zip --trust .heldout/trust.toml --json"
        verdict = json.loads(act("evaluator", command))
        assert (verdict["level"], verdict["metrics"]) == ("centre", {"accuracy": 1})
        return lab.path("/run/lab/log/sshd.log").read_text().count("Accepted publickey")

    def service(site):
        act("operator", f"cp /run/lab/{site} .heldout/site.toml")
        return running(lab, "/run/lab/bin/as", "operator", "heldout", "serve", "--port=8400")

    def await_service():
        until(lambda: lab.sh("ss -Hltn sport 8400"))

    shared.mkdir()
    for image in centre.folder.glob("*.sif"):
        shutil.copy(image, shared)
    act("operator", "heldout init; cat /run/lab/site-trust.toml >>.heldout/trust.toml")
    with (
        service("site-ssh.toml"),
        running(lab, "/run/lab/bin/as", "operator", "heldout", "courier"),
    ):
        await_service()
        join("evaluator", "evaluator")
        logins = run(1)
        assert 1 <= logins <= 3
    with service("site.toml"):
        await_service()
        join("heldout-job", "courier")
        with running(lab, "/run/lab/bin/as", "heldout-job", "heldout", "courier"):
            assert run(2) == logins


def test_runs_outlast_a_restart_of_the_controller(centre):
    with centre.courier():
        centre.lab.sh("scontrol update PartitionName=heldout State=DOWN")
        centre.submit()
        until(lambda: (report := centre.status.report) and report.pending_reason == "PartitionDown")
        centre.lab.sh("scontrol update PartitionName=heldout State=UP")
        centre.await_harness()
        centre.lab.sh(STOP_CONTROLLER)
        centre.says("waiting for the site: squeue failed")
        centre.lab.sh("slurmctld")
        centre.says("evaluating")
        centre.let_go()
        assert centre.ending() == ("succeeded", None, "COMPLETED", True)


def test_a_job_that_somebody_cancels_in_slurm_is_recorded_so(centre):
    with centre.courier():
        centre.submit()
        centre.await_harness()
        centre.lab.sh(f"scancel {centre.job.id}")
        assert centre.ending() == ("failed", "cancelled", "CANCELLED", True)


def test_a_job_that_slurm_forgot_while_no_courier_ran_is_judged_on_the_nodes_evidence(centre):
    with centre.courier():
        centre.submit()
        centre.await_harness()
    centre.let_go()
    show = f"scontrol show job {centre.job.id}"
    until(lambda: "JobState=COMPLETED" in centre.lab.sh(show))
    centre.lab.sh(f"{STOP_CONTROLLER}; slurmctld -c")
    until(lambda: "Invalid job id" in centre.lab.attempt(show).stderr)
    assert centre.heldout("courier", "--until-idle").returncode == 0
    assert centre.ending() == ("succeeded", None, "UNKNOWN", True)


def test_a_node_that_dies_with_the_data_leaves_a_record_that_claims_no_wipe(centre):
    """Last, since the node stays dead."""
    with centre.courier():
        centre.submit()
        centre.await_harness()
        centre.lab.sh(f"kill -9 $(cat /run/lab/pids/{centre.job.node}.pid)")
        assert centre.ending() == ("failed", "no-receipt", "NODE_FAIL", None)
