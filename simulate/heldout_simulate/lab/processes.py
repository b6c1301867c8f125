"""Forking, waiting and passing signals on.

The lab's own processes keep `WATCHED` blocked and take those signals when they are ready, so that
none can interrupt a step or get lost between two.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from heldout.errors import HeldoutError, InputError
from heldout_images import tools

STOPS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
WATCHED = STOPS | {signal.SIGCHLD}
_GRACE_SECONDS = 10
_START_SECONDS = 60
_FROM_TERMINAL = 0x80  # SI_KERNEL


def live(body: Callable[[], int], errors: int = 2) -> NoReturn:
    """Be a forked child: run `body`, and never return into the parent's code.

    A failure that we can explain is written to the descriptor `errors`.
    """
    status = 1
    try:
        status = body()
    except (HeldoutError, OSError) as error:
        os.write(errors, os.fsencode(str(error)))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def start(command: Sequence[str]) -> int:
    """Start a program as a shell would, with none of our signal handling, and return its pid."""
    ignored = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(command[0], [*command], os.environ, setsigmask=(), setsigdef=ignored)


def system(*command: str | Path) -> str:
    """Run a step of the set-up, with nothing of the caller's environment."""
    done = subprocess.run(
        command,
        cwd="/",
        env={"PATH": tools.SYSTEM_PATH},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        # Blocked signals are inherited, and a daemon has to hear SIGTERM.
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
    )
    if done.returncode != 0:
        said = done.stderr.strip() or done.stdout.strip() or "it printed nothing."
        words = " ".join(map(str, command))
        raise InputError(f"`{words}` failed with status {done.returncode}: {said}")
    return done.stdout


def wait_until(ready: Callable[[], bool], seconds: float = _START_SECONDS) -> bool:
    """Wait for a step of the set-up. False if it takes too long."""
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def supervise(pid: int) -> int:
    """Wait for a child, reaping orphans if we are process 1, and return its status as sh would.

    A signal sent to us goes to the child, which has a while to end before it is killed. One from
    the terminal has reached the lab's command already, and that decides what it means.
    """
    stop, deadline = 0, 0.0
    while (status := _reap(pid)) is None:
        remaining = max(deadline - time.monotonic(), 0) if stop else 3600
        received = signal.sigtimedwait(WATCHED, remaining)
        if received is None and stop:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            return 128 + stop
        if received and received.si_signo in STOPS and received.si_code != _FROM_TERMINAL:
            os.kill(pid, received.si_signo)
            if not stop:
                stop, deadline = received.si_signo, time.monotonic() + _GRACE_SECONDS
    return status if status >= 0 else 128 - status


def _reap(pid: int) -> int | None:
    while True:
        ended, status = os.waitpid(-1 if os.getpid() == 1 else pid, os.WNOHANG)
        if ended == pid:
            return os.waitstatus_to_exitcode(status)
        if ended == 0:
            return None
