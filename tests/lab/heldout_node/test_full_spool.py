"""A spool that fills during a run costs it neither its results nor its receipt."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from heldout import files
from heldout_node import spool_pipe
from heldout_node.runner import watchdog
from heldout_simulate import node
from spool_rig import HeldRun, is_cancelled_with_a_full_spool, outlasts_a_full_spool


def test_the_job_waits_for_room_and_the_run_succeeds(anywhere):
    ran = outlasts_a_full_spool(anywhere, HeldRun(anywhere))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert anywhere.verify(ran.bundle)[0] == 0


def test_a_job_that_cannot_wait_has_its_statement_and_receipt_sent_by_the_epilog(anywhere):
    run = HeldRun(anywhere)

    def cancel():
        if anywhere.lab:
            anywhere.lab.sh(f"scancel {run.job.name}")
        else:
            (anywhere.home / "simulator/jobs" / Path(run.run_folder).name / "cancel").touch()

    ran = is_cancelled_with_a_full_spool(anywhere, run, cancel)
    assert ran.ending == (3, "failed", "cancelled"), ran.stderr
    assert ran.record["summary"]["wipe"]["clean"]
    assert "run.json" in ran.members


def test_the_job_waits_for_a_bounded_time_in_all(tmp_path, monkeypatch):
    pauses = []

    def refuse():
        raise spool_pipe.NotStored("spool-error")

    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(watchdog.signal, "signal", lambda *_: None)
    waiting = watchdog.Watch(tmp_path)
    for _ in range(2):
        with pytest.raises(spool_pipe.NotStored):
            waiting.stored(refuse)
        assert sum(pauses) == 120


def test_a_simulated_node_waits_for_room_to_note_its_jobs_ending(tmp_path, monkeypatch):
    failures, write = [OSError(errno.ENOSPC, "full")], files.write

    def write_when_there_is_room(path, data):
        if failures:
            raise failures.pop()
        write(path, data)

    monkeypatch.setattr(node, "_JOB", tmp_path)
    monkeypatch.setattr(files, "write", write_when_there_is_room)
    node._note_ending(b"ended")
    assert (tmp_path / "ended.json").read_bytes() == b"ended"
