"""Clears what a skipped epilog left. Slurm is never asked: a job shows by its slurmstepd."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from heldout_node import procfs
from heldout_node.root.epilog import epilog
from heldout_node.settings import IDLE_SECONDS, JobFolder

_START_SECONDS = 3600  # from our prolog to the batch step, with the site's own prologs between


def jobs_with_steps() -> set[str]:
    """Return the ids of the jobs that have a slurmstepd on this node.

    Anyone can choose a command line, but not with uid 0.
    """
    jobs = set()
    for pid, status in procfs.processes():
        with suppress(*procfs.GONE):
            if set(status["Uid"]) == {"0"}:
                title = Path(f"/proc/{pid}/cmdline").read_bytes().decode("latin-1")
                jobs.update(re.findall(r"^slurmstepd: \[(\d+)", title))
    return jobs


def wipe_ended_runs(state: Path, config: Path, starting: str | None) -> None:
    """Wipe the runs whose epilog was skipped, unless any run is alive or may yet start."""
    runs = [JobFolder(state, path.name) for path in state.glob("runs/*")]
    # Asked before the steps are, so that a run which starts meanwhile shows in one or the other.
    waiting = any(map(_may_yet_start, runs))
    # A wipe ends every process of the runner's, so one live run puts off them all.
    if waiting or jobs_with_steps() & {run.id for run in runs}:
        return
    for run in runs:
        with suppress(OSError, ValueError):  # one damaged run must not leave the others unwiped
            # Without a runner there was no batch step to end, so the job may be idle and alive.
            ended = _claimed(run) and run.id != starting
            if epilog(run, config, spool_seconds=0) and ended:
                (state / "jobs" / run.id).unlink(missing_ok=True)


def _claimed(run: JobFolder) -> bool:
    """The runner's first act is to make `run_digest`. That name could be a link."""
    return os.path.lexists(run.run_digest)


def _may_yet_start(run: JobFolder) -> bool:
    """Such a run holds no data."""
    made = run.notes if run.notes.exists() else run.path
    return not _claimed(run) and _age(made) < _START_SECONDS


def drop_stale_markers(state: Path, config: Path) -> None:
    """Remove the markers of jobs that have no step and are older than the site's idle limit.

    Age counts because an allocation can sit with no step and then start one with no prolog.
    """
    with suppress(OSError, ValueError):  # in doubt, a marker stays
        limit, alive = int((config / IDLE_SECONDS).read_text()), jobs_with_steps()
        for marker in state.glob("jobs/*"):
            if _age(marker) > limit and marker.name not in alive:
                marker.unlink()


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
