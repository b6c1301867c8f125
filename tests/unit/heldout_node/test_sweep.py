"""The sweep after a skipped epilog, on folders of the test's own."""

import os

from heldout_node.root import orphans
from heldout_node.settings import JobFolder


def test_an_idle_job_keeps_its_marker_and_a_damaged_run_stops_no_other(tmp_path):
    (tmp_path / "jobs").mkdir()
    for number in ("9000001", "9000002", "9000003"):
        job = JobFolder(tmp_path, number)
        job.path.mkdir(parents=True)
        job.notes.write_text("" if number == "9000002" else '{"uids": []}')
        os.utime(job.notes, (0, 0))
        (tmp_path / "jobs" / number).touch()
    orphans.wipe_ended_runs(tmp_path, tmp_path, "1")
    assert os.listdir(tmp_path / "runs") == ["9000002"]
    assert len(os.listdir(tmp_path / "jobs")) == 3


def test_a_link_in_node_memory_is_judged_without_being_followed(tmp_path, monkeypatch):
    job = JobFolder(tmp_path, "9000001")
    job.memory.mkdir(parents=True)
    job.notes.write_text('{"uids": []}')
    job.run_digest.symlink_to(tmp_path / "nowhere")
    swept = []
    monkeypatch.setattr(orphans, "epilog", lambda run, *_, **__: swept.append(run.id))
    orphans.wipe_ended_runs(tmp_path, tmp_path, "1")
    assert swept == [job.id]
