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
from threading import Thread

from heldout_node import linux, procfs

_PATIENCE = 10.0
_ZEROS = memoryview(bytes(1 << 20))
_LARGE = 16 << 20
_FAR_END = (1 << 63) - (1 << 16)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def end_processes(uids: set[int]) -> bool:
    """Kill every process of these uids, and return whether all have gone in time."""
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
    freeing: list[Thread] = []
    try:
        waiting = ["."]
        while waiting:
            name = waiting.pop()
            with suppress(OSError):
                waiting += _empty(name, top, freeing)
                os.rmdir(name, dir_fd=top)
        return not os.listdir(top)
    finally:
        os.close(top)
        for thread in freeing:
            thread.join()


def _empty(name: str, top: int, freeing: list[Thread]) -> list[str]:
    folder = os.open(name, _FOLDER, dir_fd=top)
    moved = []
    try:
        for entry in os.listdir(folder):
            with suppress(OSError):
                mode = os.lstat(entry, dir_fd=folder).st_mode
                if stat.S_ISDIR(mode):
                    moved.append(secrets.token_hex(16))
                    os.rename(entry, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
                elif stat.S_ISREG(mode):
                    _destroy(entry, folder, freeing)
                else:
                    os.unlink(entry, dir_fd=folder)
    finally:
        os.close(folder)
    return moved


def _destroy(name: str, folder: int, freeing: list[Thread]) -> None:
    file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        _zero(file)
        os.unlink(name, dir_fd=folder)
    finally:
        _close(file, freeing)


def _close(file: int, freeing: list[Thread]) -> None:
    """Freeing a file's memory takes nearly as long as zeroing it, so the next need not wait."""
    if os.fstat(file).st_blocks * 512 >= _LARGE:
        with suppress(RuntimeError):  # no thread can be started
            (thread := Thread(target=os.close, args=[file])).start()
            freeing.append(thread)
            return
    os.close(file)


def _zero(file: int) -> None:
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


def _cut_far_end(file: int, size: int) -> None:
    """The kernel's search for data overflows in the last page that a file can have."""
    for position in range(_FAR_END, size, 4096):
        data = os.pread(file, min(4096, size - position), position)
        if data.strip(b"\0"):  # writing to a hole would fail if node memory is full
            os.pwrite(file, _ZEROS[: len(data)], position)
    os.ftruncate(file, _FAR_END)


def unmount(memory: Path, source: str) -> bool:
    """Unmount node memory. Returns whether it has gone from every process's mount table."""
    deadline = time.monotonic() + _PATIENCE / 5
    device = memory.stat().st_dev if os.path.ismount(memory) else None
    # Once our own mount has gone, the one to look for is root's, which shows no owner.
    owner = next((_owner(m) for m in procfs.mounts("thread-self") if m.device == device), None)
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
            for mount in procfs.mounts(pid):
                alike = (mount.type, mount.source, _owner(mount)) == ("tmpfs", source, owner)
                if alike and device in (mount.device, None):
                    return False
    return True


def _owner(mount: procfs.Mount) -> str | None:
    """Any user can mount a tmpfs with our name and a freed device number, but not as another."""
    return next((option for option in mount.options if option.startswith("uid=")), None)
