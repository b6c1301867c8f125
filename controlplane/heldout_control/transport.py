"""The transport seam: how the courier runs a command at the site, and moves files to and fro."""

import ctypes
import hashlib
import os
import pwd
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Protocol

from heldout import files, spool
from heldout.errors import InputError
from heldout_control.filestore import Write
from heldout_control.interface import Held

_SECONDS = 60


class Transport(Protocol):
    """Every method raises OSError if the site cannot be reached."""

    def run(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]: ...

    def put(self, path: PurePosixPath, fill: Callable[[Write], object]) -> None:
        """Write the whole file, and any folders above it, or nothing."""

    def get(self, path: PurePosixPath) -> AbstractContextManager[IO[bytes]]: ...

    def sizes(self, folder: PurePosixPath) -> dict[str, int]:
        """Of the regular files in a folder; empty if there is no such folder."""

    def remove(self, path: PurePosixPath) -> None: ...

    def append(self, path: PurePosixPath, offset: int, piece: bytes) -> None: ...

    def rename_if(self, path: PurePosixPath, digest: str, target: PurePosixPath) -> bool:
        """Sync and rename the file if it has this digest."""


class SpoolBlobs:
    """The spool as a `Receiver`."""

    def __init__(self, transport: Transport, folder: PurePosixPath) -> None:
        self._transport, self._spool = transport, folder

    def held(self, digest: str) -> Held:
        sizes = self._transport.sizes(spool.blob(self._spool, digest).parent)
        return Held(
            size=sizes.get(digest, sizes.get(f"{digest}.partial", 0)), whole=digest in sizes
        )

    def append(self, digest: str, offset: int, piece: bytes) -> None:
        self._transport.append(spool.blob(self._spool, f"{digest}.partial"), offset, piece)

    def commit(self, digest: str) -> None:
        partial = spool.blob(self._spool, f"{digest}.partial")
        if not self._transport.rename_if(partial, digest, spool.blob(self._spool, digest)):
            self._transport.remove(partial)
            raise InputError("the file was changed on its way, or while read. Send it again.")


class Local:
    """The site's files and commands are on this machine. Root acts there as `account`."""

    def __init__(self, account: str | None = None) -> None:
        self._account = pwd.getpwnam(account) if account else None

    def run(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        # SBATCH_* and SQUEUE_* variables would change what the commands do and print.
        kept = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
        env = {name: os.environ[name] for name in kept if name in os.environ}
        env |= {"PATH": f"{env.get('PATH', '')}:/usr/bin:/bin".lstrip(":"), "LC_ALL": "C"}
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
                timeout=_SECONDS,
                start_new_session=True,  # Ctrl-C must not cut a submission in half
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command[0]} gave no answer in {_SECONDS} s") from None

    def put(self, path: PurePosixPath, fill: Callable[[Write], object]) -> None:
        with (
            self._acting(),
            files.replacing(self._made(Path(path))) as file,
            self._acting(as_self=True),
        ):
            fill(file.write)

    def get(self, path: PurePosixPath) -> IO[bytes]:
        with self._acting():
            return files.open_regular(Path(path))

    def sizes(self, folder: PurePosixPath) -> dict[str, int]:
        found = {}
        with self._acting(), suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(folder):
                with suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        found[entry.name] = entry.stat(follow_symlinks=False).st_size
        return found

    def remove(self, path: PurePosixPath) -> None:
        with self._acting():
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                Path(path).unlink(missing_ok=True)

    def append(self, path: PurePosixPath, offset: int, piece: bytes) -> None:
        with self._acting():
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._made(Path(path)), flags, 0o644), "wb") as file:
                file.seek(offset)
                file.write(piece)

    def rename_if(self, path: PurePosixPath, digest: str, target: PurePosixPath) -> bool:
        with self._acting(), files.open_regular(Path(path)) as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                return False
            os.fsync(file.fileno())
            Path(path).replace(target)
            return True

    @staticmethod
    def _made(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @contextmanager
    def _acting(self, as_self: bool = False) -> Iterator[None]:
        """The account controls the spool's paths, so this thread follows them with its rights."""
        if self._account is None:
            yield
            return
        libc = ctypes.CDLL(None)
        gid = libc.setfsgid(os.getegid() if as_self else self._account.pw_gid)
        uid = libc.setfsuid(os.geteuid() if as_self else self._account.pw_uid)
        try:
            yield
        finally:
            libc.setfsuid(uid)
            libc.setfsgid(gid)
