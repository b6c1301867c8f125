"""The processes that share an audit's work. `test_audit.py` compares their findings with one's."""

import os
import pickle
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from books import Late
from forge import Forged, frozen_run
from heldout.audit.auditor import Asked, examine
from heldout.audit.examiner import Examiner
from heldout.errors import HeldoutError
from heldout_app.auditor import workers
from heldout_app.auditor.workers import count_for

# No guard around the script's body, and no Unix.
SCRIPT = """import pickle, sys
for name in "fcntl pwd grp resource termios ctypes".split():
    sys.modules[name] = None
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from heldout_app.auditor import ledger_audit, workers

print("started")
workers.count_for = lambda size: 2
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
export = Path(sys.argv[1])
trust = pickle.loads(export.with_suffix(".trust").read_bytes())
with ThreadPoolExecutor(2) as threads:
    print(*threads.map(lambda _: ledger_audit.audit(export, trust).verified, "ab"), len(started))
"""


@pytest.fixture(scope="module")
def forged():
    return Forged(frozen_run(2))


def done(running, job):
    running.send(job)
    return running.receive()


def pids(running):
    return {done(running, os.getpid) for _ in range(running.count)}


def test_the_workers_are_other_processes_and_end_with_the_block():
    with workers.started(2) as running:
        found = pids(running)
    assert len(found - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, found))


def test_a_small_export_gets_no_worker_and_a_large_one_gets_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    assert [count_for(size) for size in (0, 5 << 20, 9 << 20, 1 << 30)] == [1, 1, 2, 4]
    monkeypatch.delattr(os, "sched_getaffinity")  # as on macOS and Windows
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert count_for(1 << 30) == 8
    with workers.started(1) as running:
        assert pids(running) == {os.getpid()}


def test_an_audit_goes_on_alone_if_no_worker_can_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with workers.started(2) as running:
        assert pids(running) == {os.getpid()}


def test_an_audit_whose_worker_was_killed_has_no_result(forged):
    with workers.started(2) as running:
        for pid in pids(running):
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(HeldoutError, match="status -9, so nothing was verified") as raised:
            examine(forged.export(), forged.trust, Asked(), running)
    assert raised.type is HeldoutError  # and so not a finding against the ledger


def test_a_worker_that_ends_within_a_job_gives_no_result():
    with workers.started(2) as running, pytest.raises(HeldoutError, match="with status 0"):
        done(running, partial(os._exit, 0))


def test_a_banner_from_the_sites_python_is_not_taken_for_a_result(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "print('Welcome\\nto the centre', end='', flush=True)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with workers.started(2) as running:
        running.send(partial(divmod, 7, 2))
        assert running.receive() == (3, 1)


def test_a_job_that_raises_in_a_worker_raises_the_same_here():
    with workers.started(2) as running, pytest.raises(ZeroDivisionError):
        done(running, partial(divmod, 1, 0))


@pytest.mark.parametrize("tail", [[], [b"[]\n"]])
def test_a_bug_in_a_step_is_not_hidden_by_a_later_fault(forged, monkeypatch, tail):
    monkeypatch.setattr(Examiner, "signed", failing_on_a_release(Examiner.signed))
    with pytest.raises(ZeroDivisionError):
        examine([*forged.export(), *tail], forged.trust, Asked(), Late())


def failing_on_a_release(signed):
    return lambda self, role, *rest: 1 / 0 if role == "broker" else signed(self, role, *rest)


def test_ctrl_c_is_left_to_the_parent():
    with workers.started(2) as running:
        for pid in (found := pids(running)):
            os.kill(pid, signal.SIGINT)
        assert pids(running) == found


def test_a_worker_loads_nothing_from_the_working_folder(monkeypatch, tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    with workers.started(2) as running:
        assert len(pids(running)) == 2


def test_a_script_without_a_guard_can_audit_from_threads(forged, tmp_path):
    (export := tmp_path / "export").write_bytes(b"".join(forged.export()))
    export.with_suffix(".trust").write_bytes(pickle.dumps(forged.trust))
    (script := tmp_path / "script.py").write_text(SCRIPT)
    ended = subprocess.run([sys.executable, script, export], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("started\nTrue True 4\n", "")


def test_the_workers_end_when_their_parent_is_killed():
    program = """import os
from heldout_app.auditor import workers
with workers.started(2) as running:
    running.send(os.getpid)
    os.kill(os.getpid(), 9)"""
    # They hold the parent's standard error open, so this returns only once they have ended.
    ended = subprocess.run([sys.executable, "-c", program], stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (-signal.SIGKILL, b"")
