"""A job's processes where nothing is installed, and so no sudo: the simulator, or an account."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from heldout.errors import HeldoutError
from heldout_node import spool_pipe
from heldout_node.runner import cgroups
from heldout_node.runner.run import run
from heldout_node.runner.sandbox import Runtime
from heldout_node.settings import Node


def batch(node: Node, runtime: Runtime, job_id: str, nonce: str, spool: Path) -> int:
    """Carry the runner's messages until it ends, and return its status."""
    (requests, their_requests), (their_replies, replies) = os.pipe(), os.pipe()
    cgroup = cgroups.of("self")

    def runner() -> int:
        os.close(requests)
        os.close(replies)
        with open(their_replies, "rb") as source, open(their_requests, "wb") as sink:
            return run(node.job(job_id), node.config, node.accounts, runtime, source, sink, cgroup)

    child = fork(runner)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
    os.close(their_requests)
    os.close(their_replies)
    with open(requests, "rb") as source, open(replies, "wb") as sink:
        spool_pipe.serve(spool, nonce, source, sink)
    return status_of(child)


def status_of(child: int) -> int:
    """Wait for a child, and return its status as a shell would."""
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


def fork(work: Callable[[], int]) -> int:
    """Run `work` in a child process, which exits with its result. Return the child's pid."""
    if child := os.fork():
        return child
    os._exit(reporting(work))


def reporting(work: Callable[[], int | None]) -> int:
    """Run `work` and return its status, or print its error and return 1."""
    try:
        return work() or 0
    except (HeldoutError, OSError) as error:
        print(f"heldout: {error}", file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    return 1
