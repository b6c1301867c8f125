"""The three steps of a wipe. Each looks again afterwards, and returns what it saw.

File names in node memory may hold data, so nothing here prints one.
"""

import errno
import os
import secrets
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path

from heldout_node import linux, procfs

_PATIENCE = 10.0
_ZEROS = memoryview(bytes(1 << 20))
_FAR_END = (1 << 63) - (1 << 16)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def end_processes(uids: set[int]) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while left := [pid for pid, status in procfs.processes() if _lives(pid, status, uids)]:
        if time.monotonic() > deadline:
            return False
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return True


def _lives(pid: int, status: dict[str, list[str]], uids: set[int]) -> bool:
    dead = status["State"][0] in "ZX" and int(status["Threads"][0]) <= 1
    return pid != os.getpid() and not dead and not uids.isdisjoint(map(int, status["Uid"]))


def overwrite(memory: Path) -> bool:
    """Zero and remove everything. Folders are moved to the top, so depth does not matter."""
    if not os.path.ismount(memory):
        return True
    top = os.open(memory, _FOLDER)
    try:
        waiting = ["."]
        while waiting:
            name = waiting.pop()
            with suppress(OSError):
                waiting += _empty(name, top)
                os.rmdir(name, dir_fd=top)
        return not os.listdir(top)
    finally:
        os.close(top)


def _empty(name: str, top: int) -> list[str]:
    folder = os.open(name, _FOLDER, dir_fd=top)
    moved = []
    try:
        for entry in os.listdir(folder):
            with suppress(OSError):
                mode = os.lstat(entry, dir_fd=folder).st_mode
                if stat.S_ISDIR(mode):
                    moved.append(secrets.token_hex(16))
                    os.rename(entry, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
                    continue
                if stat.S_ISREG(mode):
                    _zero(entry, folder)
                os.unlink(entry, dir_fd=folder)
    finally:
        os.close(folder)
    return moved


def _zero(name: str, folder: int) -> None:
    file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        if (size := os.fstat(file).st_size) > _FAR_END:
            _cut_far_end(file, size)
        end = 0
        while True:  # holes are skipped: a sparse file may claim to be larger than the node
            position = os.lseek(file, end, os.SEEK_DATA)
            end = os.lseek(file, position, os.SEEK_HOLE)
            while position < end:
                position += os.pwrite(file, _ZEROS[: end - position], position)
    except OSError as error:
        if error.errno != errno.ENXIO:  # no more data
            raise
    finally:
        os.close(file)


def _cut_far_end(file: int, size: int) -> None:
    """The kernel's search for data overflows in the last page that a file can have."""
    for position in range(_FAR_END, size, 4096):
        data = os.pread(file, min(4096, size - position), position)
        if data.strip(b"\0"):  # writing to a hole would fail if node memory is full
            os.pwrite(file, _ZEROS[: len(data)], position)
    os.ftruncate(file, _FAR_END)


def unmount(memory: Path, source: str) -> bool:
    deadline = time.monotonic() + _PATIENCE / 5
    device = memory.stat().st_dev if os.path.ismount(memory) else None
    while memory.exists():
        try:
            if os.path.ismount(memory):
                linux.unmount(memory)  # not lazily: this fails while anything holds it
            memory.rmdir()  # which also detaches its copies in other mount namespaces
        except OSError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    for pid, _ in procfs.processes():
        with suppress(OSError):
            if any(m.source == source and device in (m.device, None) for m in procfs.mounts(pid)):
                return False
    return True
