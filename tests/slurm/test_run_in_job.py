"""From Slurm 24.05, PrologFlags=RunInJob makes a job's own mounts before the prolog runs."""

from rig import Desk
from site_check_rig import check, contain_jobs, lab_on_one_cpu


def test_run_in_job_needs_shared_mounts(tmp_path):
    with lab_on_one_cpu(tmp_path / "home") as lab:
        desk = Desk(tmp_path, lab)
        contain_jobs(lab, "RunInJob")
        result, found = check(desk, "--job")
        assert (result["at_best"], found["job-container"]["status"]) == ("operator", "failed")
        assert "Shared=true" in found["job-container"]["fix"]
        assert desk.run(desk.plan()).result["outcome"] == "failed"
        contain_jobs(lab, "RunInJob", "Shared=true")
        result, found = check(desk, "--job")
        assert (result["level"], result["proven"]) == ("centre", True), found
