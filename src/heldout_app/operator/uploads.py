"""The evaluators' uploads: whose each file is, their quotas, and when each was last wanted.

Beside `DIGEST` lie two kinds of empty note. `DIGEST.SENDER.owner` charges the file to that sender.
`DIGEST.wanted` says that it came by an upload, and its time says when a sender last relied on it.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import Field

from heldout.config import config_files
from heldout.encoding import size_in_words
from heldout.errors import InputError
from heldout.formats.base import Format
from heldout.formats.trust import Trust
from heldout_app.locking import locked
from heldout_control import logs
from heldout_control.interface import Held
from heldout_control.storage.file_store import (
    FileStore,
    OverQuota,
    left_by_uploads,
    sender_tag,
)
from heldout_control.transport.base import SpoolBlobs, Transport

QUOTA_FILE = "quotas.toml"
OWNER, WANTED = ".owner", ".wanted"
_SENDERS = ("evaluator", "provider")
_BLOCK = 4096  # the least that a file is charged, so that empty ones are not free
Gibibytes = Annotated[float, Field(ge=0, le=1e9)]


class Quotas(Format):
    """The operator's quotas.toml. It is never sent to a client."""

    default_gib: Gibibytes = 200
    evaluator_gib: dict[str, Gibibytes] = {}  # by the name in trust.toml

    def of(self, name: str) -> int:
        """That evaluator's quota, in bytes."""
        return int(self.evaluator_gib.get(name, self.default_gib) * 2**30)


def read_quotas(home: Path) -> Quotas:
    path = home / QUOTA_FILE
    return config_files.load(Quotas, path, "quota file") if path.exists() else Quotas()


def evaluator_names(trust: Trust) -> dict[str, str]:
    """By key id, which is what an evaluator or a provider is called as a sender."""
    return {key.public.id: key.name for key in trust.keys if key.role in _SENDERS}


def used_by(sender: str, folder: Path) -> int:
    """The bytes of the files that this sender has uploaded, or has begun to."""
    sizes: dict[str, int] = {}
    tag = sender_tag(sender)
    for name in os.listdir(folder):
        digest, _, rest = name.partition(".")
        if rest.startswith(tag):
            with suppress(FileNotFoundError):
                size = (folder / (digest if name.endswith(OWNER) else name)).stat().st_size
                sizes[digest] = max(size, _BLOCK, sizes.get(digest, 0))
    return sum(sizes.values())


def note_wanted(folder: Path, digest: str) -> None:
    """Keep `heldout prune` from a file that a plan may be about to name."""
    with locked(folder):
        (folder / f"{digest}{WANTED}").touch(0o600)


class Uploads(FileStore):
    """A home's `blobs/`. It holds each sender to their quota, and leaves reserved room alone."""

    def __init__(
        self, home: Path, reserved: Callable[[Path], int], trust: Callable[[], Trust]
    ) -> None:
        super().__init__(home / "blobs", lambda: left_by_uploads(reserved(self.folder)))
        self._home, self._trust = home, trust

    def held(self, digest: str) -> Held:
        if super().held(digest).whole:
            note_wanted(self.folder, digest)
        else:  # a note would pass a copy from `heldout send` off as an upload
            with locked(self.folder), suppress(FileNotFoundError):
                os.utime(self._partial(digest))
        return super().held(digest)  # a prune may have come before the note

    def commit(self, digest: str) -> None:
        partial = self._partial(digest)
        sent_here = partial.exists()
        super().commit(digest)
        if sent_here:
            partial.with_suffix(OWNER).touch(0o600)
            note_wanted(self.folder, digest)

    def _require_room(self, growth: int) -> None:
        if used_by(self._sender, self.folder) + growth > (quota := self._quota()):
            raise OverQuota(
                f"this upload would take you past your quota of {size_in_words(quota)} at the "
                "control plane, so it was dropped. Ask the operator to run `heldout prune` or to "
                "raise the quota, or copy large files to the centre with `heldout send`."
            )
        super()._require_room(growth)

    def _quota(self) -> int:
        """Read each time, so that a running service sees a change."""
        try:
            quotas = read_quotas(self._home)
        except InputError as error:  # the operator's mistake, and not the sender's
            logs.event("quota-file-unusable", cause=str(error))
            raise OSError(f"the operator's {QUOTA_FILE} needs correcting") from None
        return quotas.of(evaluator_names(self._trust()).get(self._sender, ""))


class SpoolUploads(SpoolBlobs):
    """An embedded home's own uploads. They go straight to the spool, and the notes stay at home."""

    def __init__(self, transport: Transport, spool: PurePosixPath, home: Path) -> None:
        super().__init__(transport, spool)
        self._notes = home / "blobs"

    def held(self, digest: str) -> Held:
        self._notes.mkdir(mode=0o700, exist_ok=True)
        note_wanted(self._notes, digest)
        return super().held(digest)
