"""The transport seam: how the courier runs a command at the site, and moves files to and fro."""

import ctypes
import errno
import hashlib
import os
import pwd
import shutil
import socket
import stat
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from heldout import files, spool
from heldout.encoding import sha256, size_in_words
from heldout.errors import InputError
from heldout_control.interface import Held
from heldout_control.storage.file_store import is_full

SECONDS = 60
# Commands get no other variables: SBATCH_* and SQUEUE_* would change what they do and print.
KEPT_VARIABLES = ("LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")


@dataclass(frozen=True)
class Entry:
    """Something in a folder, as it is found without following a link."""

    mode: int
    size: int
    age: float  # seconds since it last changed, by the site's clock


@dataclass(frozen=True)
class Access:
    """A folder's mode, and whether it belongs to the account that we act as."""

    mode: int
    ours: bool


class Transport(Protocol):
    """What the courier needs of a site: running commands, and reading and writing files.

    Every method raises OSError if the site cannot be reached, and may be called from any thread.
    Others can write to the spool, so no link is followed at a path's end, and no FIFO blocks. What
    `put` makes is readable by all, whatever the umask.
    """

    def run(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Run a command in a clean environment, and return its status and output."""

    def put(self, path: PurePosixPath, data: bytes) -> None:
        """Write the whole file, and any folders above it, or nothing."""

    def read(self, path: PurePosixPath, offset: int, size: int) -> bytes:
        """Read up to `size` bytes of a regular file."""

    def digest(self, path: PurePosixPath) -> str:
        """Return the SHA-256 of a regular file, computed at the site."""

    def sizes(self, folder: PurePosixPath, prefix: str = "") -> dict[str, int]:
        """Return the size of each regular file with this prefix. A missing folder has none."""

    def remove(self, path: PurePosixPath) -> None:
        """Remove a file, or a folder with all below it, if it exists."""

    def append(self, path: PurePosixPath, offset: int, piece: bytes, mode: int = 0o600) -> bool:
        """Write a piece at an offset, and return whether it was written.

        Nothing is written if that would leave a hole or reach another file. A new file gets `mode`,
        and a folder that is made for it is ours alone.
        """

    def restrict(self, folder: PurePosixPath) -> Access | None:
        """Close a folder of ours to whoever cannot write to it, and say how it then stands.

        Nothing is changed through a link. Returns None if there is no such folder.
        """

    def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        """Sync the file, and put it in the place of whatever bears that name."""

    def free(self, folder: PurePosixPath) -> int | None:
        """Return the bytes that may be added to a folder, or None if that is not known."""

    def entries(self, folder: PurePosixPath) -> dict[str, Entry]:
        """List a folder, if it exists. Raises NotADirectoryError if it is a link."""

    def discard(self, folder: PurePosixPath, name: str) -> None:
        """Remove an entry, with all below it. Raises NotADirectoryError if `folder` is a link."""


class SpoolBlobs:
    """The spool as a `Receiver`.

    Each sender has pieces of their own, so that none spoils another's. Two processes of one sender
    write the same bytes to the same places. Whoever ends first ends the transfer for all.

    Only those who may add files can read them. That is the submitting account, which the job runs
    as, unless the centre has let a group write to the folder.
    """

    def __init__(self, transport: Transport, folder: PurePosixPath, sender: str = "") -> None:
        self._transport, self._spool = transport, folder
        self._sender = sha256((sender or f"{os.getuid()}@{socket.gethostname()}").encode())[:16]
        self._restricted = False

    def _partial(self, digest: str) -> PurePosixPath:
        return spool.blob(self._spool, f"{digest}.{self._sender}.partial")

    def _sizes(self, digest: str) -> dict[str, int]:
        return self._transport.sizes(self._partial(digest).parent, digest)

    def held(self, digest: str) -> Held:
        """Say how much of the file has arrived."""
        if not self._restricted:  # the first release left the folder open to all
            self._transport.restrict(self._partial(digest).parent)
            self._restricted = True
        sizes = self._sizes(digest)
        size = sizes.get(digest, sizes.get(self._partial(digest).name, 0))
        return Held(size=size, whole=digest in sizes)

    def require_room(self, digest: str, size: int) -> None:
        """Raises OSError if a file would fill the spool, where running jobs must write too."""
        held = self.held(digest)
        free = None if held.whole else self._transport.free(self._spool)
        if free is not None and free < size - held.size:
            raise OSError(
                errno.ENOSPC,
                f"the spool is too full for a file of {size_in_words(size)}: it can spare "
                f"{size_in_words(free)}. The operator can make room with `heldout prune`",
            )

    def append(self, digest: str, offset: int, piece: bytes) -> None:
        """Write one piece of the file.

        A transfer that fills the spool is dropped, so that running jobs can still write.
        """
        try:
            self._append(digest, offset, piece)
        except OSError as error:
            if is_full(error):
                self._transport.remove(self._partial(digest))
            raise

    def _append(self, digest: str, offset: int, piece: bytes) -> None:
        partial = self._partial(digest)
        mode = 0o600 if offset else self._mode_in(partial.parent)
        if self._transport.append(partial, offset, piece, mode) or self.held(digest).whole:
            return
        self._transport.remove(partial)
        if not self._transport.append(partial, offset, piece, mode):
            raise InputError("what had arrived of the file is gone from the spool. Send it again.")

    def _mode_in(self, folder: PurePosixPath) -> int:
        """Return the mode at which the folder's other writers, and nobody else, can read a file."""
        found = self._transport.restrict(folder)
        if not found or (found.ours and not found.mode & 0o022):
            return 0o600
        if found.mode & stat.S_IWOTH or found.mode == _closed(found.mode):
            return 0o644
        if found.mode & stat.S_ISGID and found.mode & stat.S_IWGRP:
            return 0o640
        raise PermissionError(
            errno.EACCES,
            f"{folder} is not this account's own, and others could read images and weights there. "
            "Its owner must let the senders' group write to it, and run chmod o-rwx on it",
        )

    def commit(self, digest: str) -> None:
        """Name the file if it has this digest. Otherwise drop it, and raise InputError."""
        partial = self._partial(digest)
        with suppress(FileNotFoundError):  # another sender may have ended first
            if self._transport.digest(partial) == digest and not self.held(digest).whole:
                self._transport.rename(partial, spool.blob(self._spool, digest))
        sizes = self._sizes(digest)
        if digest not in sizes:
            self._transport.remove(partial)
            raise InputError("the file was changed on its way, or while read. Send it again.")
        for name in sizes.keys() - {digest}:
            with suppress(OSError):
                self._transport.remove(partial.with_name(name))

    def drop(self, digest: str) -> None:
        """Remove the file from the spool."""
        self._transport.remove(spool.blob(self._spool, digest))

    def drop_if_changed(self, digest: str) -> None:
        """Remove the file from the spool if it no longer has this digest."""
        if self._transport.digest(spool.blob(self._spool, digest)) != digest:
            self.drop(digest)


class Local:
    """A `Transport` to a site on this machine. Root acts there as `account`."""

    def __init__(
        self, account: str | None = None, reserved: Callable[[Path], int] = lambda folder: 0
    ) -> None:
        """Check the account. `reserved` gives the bytes of a disk that are promised elsewhere."""
        self._reserved = reserved
        try:
            found = pwd.getpwnam(account) if account else None
        except KeyError:
            raise InputError(f"there is no account {account}. Mend submit_as.") from None
        self._account = None if found and found.pw_uid == os.geteuid() else found
        if self._account and os.geteuid():
            raise InputError(f"this site's jobs are submitted as {account}. Use that account.")

    def run(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        env = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        env |= {"PATH": f"{os.environ.get('PATH', '')}:/usr/bin:/bin".lstrip(":"), "LC_ALL": "C"}
        account = self._account
        try:
            return subprocess.run(
                command,
                input=stdin,
                capture_output=True,
                text=True,
                errors="replace",
                env=env,
                cwd="/",
                timeout=SECONDS,
                start_new_session=True,  # Ctrl-C must not cut a submission in half
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command[0]} gave no answer in {SECONDS} s") from None

    def put(self, path: PurePosixPath, data: bytes) -> None:
        with self._acting():
            _make_folder(Path(path.parent))
            files.write(Path(path), data)

    def read(self, path: PurePosixPath, offset: int, size: int) -> bytes:
        with self._acting(), files.open_regular(Path(path)) as file:
            file.seek(offset)
            return file.read(size)

    def digest(self, path: PurePosixPath) -> str:
        with self._acting(), files.open_regular(Path(path)) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def sizes(self, folder: PurePosixPath, prefix: str = "") -> dict[str, int]:
        found = {}
        with self._acting(), suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(folder):
                with suppress(FileNotFoundError):
                    if entry.name.startswith(prefix) and entry.is_file(follow_symlinks=False):
                        found[entry.name] = entry.stat(follow_symlinks=False).st_size
        return found

    def remove(self, path: PurePosixPath) -> None:
        with self._acting():
            if _is_folder(path):
                shutil.rmtree(path)
            else:
                Path(path).unlink(missing_ok=True)

    def restrict(self, folder: PurePosixPath) -> Access | None:
        with self._acting():
            # It may be a link, or another account's, or on a read-only file system.
            with suppress(OSError), _opened_folder(folder) as descriptor:
                mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
                if mode != _closed(mode):
                    os.fchmod(descriptor, _closed(mode))
            try:
                found = os.stat(folder)
            except (FileNotFoundError, NotADirectoryError):
                return None
        uid = self._account.pw_uid if self._account else os.geteuid()
        return Access(stat.S_IMODE(found.st_mode), found.st_uid == uid)

    def append(self, path: PurePosixPath, offset: int, piece: bytes, mode: int = 0o600) -> bool:
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if offset else os.O_CREAT)
        with self._acting():
            _make_folder(Path(path.parent), 0o700)
            try:
                with suppress(FileNotFoundError):
                    if not stat.S_ISREG(os.lstat(path).st_mode):
                        return False
                descriptor = os.open(path, flags, mode)
            except FileNotFoundError:
                return False
            with open(descriptor, "wb") as file:
                found = os.fstat(descriptor)
                if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1 or found.st_size < offset:
                    return False
                if not offset:
                    os.fchmod(descriptor, mode)
                file.seek(offset)
                file.write(piece)
                files.start_writing_out(file, offset, len(piece))
        return True

    def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        with self._acting(), files.open_regular(Path(path)) as file:
            os.fsync(file.fileno())
            if _is_folder(target):
                shutil.rmtree(target)
            Path(path).replace(target)
            files.sync_folder(Path(target.parent))

    def free(self, folder: PurePosixPath) -> int | None:
        try:
            disk = shutil.disk_usage(folder)
        except (FileNotFoundError, PermissionError):
            return None
        return max(0, disk.free - self._reserved(Path(folder))) if disk.total else None

    def entries(self, folder: PurePosixPath) -> dict[str, Entry]:
        found = {}
        with self._acting(), suppress(FileNotFoundError), _opened_folder(folder) as descriptor:
            for name in os.listdir(descriptor):
                with suppress(FileNotFoundError):
                    seen = os.lstat(name, dir_fd=descriptor)
                    found[name] = Entry(seen.st_mode, seen.st_size, time.time() - seen.st_mtime)
        return found

    def discard(self, folder: PurePosixPath, name: str) -> None:
        with self._acting(), suppress(FileNotFoundError), _opened_folder(folder) as descriptor:
            if stat.S_ISDIR(os.lstat(name, dir_fd=descriptor).st_mode):
                shutil.rmtree(name, dir_fd=descriptor)
            else:
                os.unlink(name, dir_fd=descriptor)

    @contextmanager
    def _acting(self) -> Iterator[None]:
        """The account controls the spool's paths, so this thread follows them with its rights."""
        if self._account is None:
            yield
            return
        libc = ctypes.CDLL(None)
        gid = libc.setfsgid(self._account.pw_gid)
        uid = libc.setfsuid(self._account.pw_uid)
        try:
            yield
        finally:
            libc.setfsuid(uid)
            libc.setfsgid(gid)


@contextmanager
def _opened_folder(folder: PurePosixPath) -> Iterator[int]:
    """Held open, so that it cannot be swapped for a link while it is in use."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_folder(path: PurePosixPath) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _closed(mode: int) -> int:
    """A folder's mode without the rights of those who cannot write to it."""
    if mode & stat.S_IWOTH:
        return mode
    return mode & ~(0o007 if mode & stat.S_IWGRP else 0o077)


def _make_folder(folder: Path, mode: int = 0o755) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir(mode)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) | mode)
            finally:
                os.close(descriptor)
