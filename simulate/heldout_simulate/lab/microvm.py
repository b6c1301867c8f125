"""Lets the lab run microVMs, although it has no network and starts without QEMU."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from heldout_images import microvm, tools
from heldout_simulate.lab import kernel

_OTHER_CACHE = Path("/usr/local/lib/heldout-cache")
# Its arguments are the two pipes, and then the command. It ends with the lab's launcher.
_FETCH = 'ask=$1 answer=$2; shift 2; while read -r _ <"$ask"; do "$@" >"$answer" 2>&1; done'


@contextmanager
def fetching_on_request(shared: Path) -> Iterator[None]:
    """Unless the cache has the tools, wait on the host for the lab to ask for them."""
    if microvm.tools_path().exists():
        yield
        return
    shared.mkdir(exist_ok=True)
    pipes = [shared / pipe.name for pipe in microvm.FETCH_PIPES]
    for pipe in pipes:
        os.mkfifo(pipe, 0o600)
    fetch = [sys.executable, "-P", "-m", microvm.__name__]
    with subprocess.Popen(
        ["/bin/sh", "-c", _FETCH, "sh", *pipes, *fetch],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=kernel.die_with_parent,
    ) as waiting:
        try:
            yield
        finally:
            os.killpg(waiting.pid, signal.SIGKILL)


def lend_cache() -> None:
    """A cache of the caller's choice may lie where the nodes cannot go."""
    if not microvm.tools_path().is_relative_to(tools.SYSTEM_CACHE) and tools.cache().is_dir():
        kernel.bind(tools.cache(), _OTHER_CACHE, read_only=True)


def node_policy() -> dict[str, object]:
    """The keys of node-policy.toml by which the lab's nodes allow microVMs."""
    path = microvm.tools_path()
    if not path.is_relative_to(tools.SYSTEM_CACHE):
        path = _OTHER_CACHE / path.name
    return {"microvm_tools": str(path), "microvm_emulation": True}
