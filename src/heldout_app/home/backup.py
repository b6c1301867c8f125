"""A home's backup: one age file around a tar stream, made while the home is in use."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from heldout import archive, files
from heldout.config import config_files
from heldout.crypto import age
from heldout.errors import EvidenceError, InputError
from heldout_app.home.home import Home

_VERSION = archive.Entry("backup-version", data=b"1\n")
_PURPOSE = b"heldout backup v1"
# Only the folders themselves are kept: what they hold is sent again, or belongs to running jobs.
# An offer's key is kept, and its ciphertext, which is as large as the model, is at the site.
_EMPTIED = ("blobs", "digests", "offers", "spool", "simulator/jobs")
_LEFT_OUT = ("keys/storage.key", "board.sqlite", "credentials.sqlite", "sessions.sqlite")
_ANY_SIZE = archive.Limits(2**53, 2**53)


def _identity(storage_key: str) -> str:
    """Evaluators know the storage key's public half, and must not be able to forge a backup."""
    return age.derive_identity(storage_key, _PURPOSE)


def write(home: Home, output: Path) -> None:
    recipient = age.recipient_of(_identity(home.storage_key))
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=home.path) as scratch:
        # The ledger first: each key and result that it names was stored before it was named.
        databases = sorted(home.path.glob("*.sqlite"), key=lambda path: path.stem != "ledger")
        copies = [_snapshot(db, Path(scratch)) for db in databases if db.name not in _LEFT_OUT]
        entries = [_VERSION, *copies, *_entries(home.path, home.path)]
        with files.replacing(output, 0o600) as file:
            sealed = age.Encryptor(recipient, file.write)
            archive.pack(entries, sealed.write)
            sealed.close()


def _snapshot(database: Path, folder: Path) -> archive.Entry:
    copy = folder / database.name
    with closing(sqlite3.connect(database, 60)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return archive.Entry(database.name, copy, copy.stat().st_size)


def _entries(home: Path, folder: Path) -> Iterator[archive.Entry]:
    for path in sorted(folder.iterdir()):
        name = str(path.relative_to(home))
        passing = path.name.startswith(".") or path.suffix == ".partial" or ".sqlite" in path.name
        if passing or name in _LEFT_OUT:
            continue
        if path.is_dir():
            yield archive.Entry(name, is_dir=True)
            yield from () if name in _EMPTIED else _entries(home, path)
        elif path.is_file() and (size := path.stat().st_size) > 1 << 16:
            yield archive.Entry(name, path.resolve(), size)
        elif path.is_file():  # counters and settings change, so they are read at once
            yield archive.Entry(name, data=path.read_bytes())


def restore(backup: Path, storage_key: Path, path: Path) -> Home:
    """The home appears only once its datasets are frozen."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} is in use. Move it aside, or point $HELDOUT_HOME at a new folder."
        )
    key = config_files.read_text(storage_key, "storage key").strip()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".restoring-", dir=path.parent))
    try:
        _unpack(backup, key, draft)
        if not os.environ.get("HELDOUT_STORAGE_KEY_FILE"):
            files.write(draft / "keys" / "storage.key", f"{key}\n".encode(), 0o600)
        if (restored := Home(draft)).joined:
            restored.broker.freeze_all()
        else:
            restored.plane.mark_restored()
        os.sync()
        draft.replace(path)
    except BaseException:
        shutil.rmtree(draft)
        raise
    files.sync_folder(path.parent)
    return Home(path)


def _unpack(backup: Path, storage_key: str, folder: Path) -> None:
    with backup.open("rb") as file:
        try:
            opened = age.Decryptor(_identity(storage_key), file.read)
            archive.unpack(opened.read, folder, _ANY_SIZE, private=True)
        except (EvidenceError, ValueError) as error:
            raise InputError(
                f"cannot open {backup}: {error}. Check that it is a whole backup, and that "
                "--storage-key is the keys/storage.key of the home that made it."
            ) from None
    if (folder / _VERSION.name).read_bytes() != _VERSION.data:
        raise InputError(f"{backup} is from a later release. Upgrade heldout.")
    (folder / _VERSION.name).unlink()
    for file_path in filter(Path.is_file, folder.rglob("*")):
        file_path.chmod(0o600)
