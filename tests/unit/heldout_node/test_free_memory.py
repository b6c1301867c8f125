"""When the epilog leaves free memory alone. The overwrite itself runs only in tests/machine."""

import pytest

from heldout_node.root import epilog, free_memory
from heldout_node.settings import JobFolder

UNIFIED = {
    "proc/self/status": "Mems_allowed_list:\t0-1\n",
    "sys/devices/system/node/has_memory": "0-1\n",
    "proc/self/cgroup": "0::/system.slice/slurmd.service\n",
    "sys/fs/cgroup/system.slice/slurmd.service/memory.max": "max\n",
}
OLDER = {"proc/self/cgroup": "5:memory:/slurm/system\n1:name=systemd:/\n"}
OLDER_LIMIT = "sys/fs/cgroup/memory/slurm/system/memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("changes", "confined"),
    [
        ({}, False),
        ({"sys/fs/cgroup/system.slice/slurmd.service/memory.max": "1073741824\n"}, True),
        ({"sys/fs/cgroup/system.slice/memory.high": "1073741824\n"}, True),
        ({"proc/self/status": "Mems_allowed_list:\t0\n"}, True),
        (OLDER | {OLDER_LIMIT: "9223372036854771712\n"}, False),
        (OLDER | {OLDER_LIMIT: "1073741824\n"}, True),
    ],
)
def test_any_limit_on_the_epilogs_memory_is_seen(tmp_path, changes, confined):
    for name, text in (UNIFIED | changes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory.confined(tmp_path) is confined


@pytest.mark.parametrize("text", [None, "", "overwrite_free_memory = false", "overwrite = ["])
def test_it_is_off_unless_the_centre_turns_it_on(tmp_path, text):
    if text is not None:
        (tmp_path / "node-policy.toml").write_text(text)
    assert free_memory.overwrite(tmp_path, alone=lambda: False) is None


@pytest.mark.parametrize("sign", ["jobs/8", "runs/7/overlap.8"])
def test_either_sign_of_another_job_stops_it(tmp_path, sign):
    job = JobFolder(tmp_path, "7")
    job.path.mkdir(parents=True)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/7").touch()
    assert epilog._alone(job)
    (tmp_path / sign).touch()
    assert not epilog._alone(job)
