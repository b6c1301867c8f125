"""Makes a home: its folder, its keys and its first files."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from heldout import files
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.base import Digest, Format, Version, Word
from heldout.formats.trust import KeyRole, Trust, TrustedKey, TrustedSite
from heldout_app.locking import locked
from heldout_control.site import Site
from heldout_simulate import site as simulator

CA, CREDENTIAL = "ca.pem", "credential.toml"
NEXT = ".next"  # after a role, names its new key while that is being rotated in
_ROLES: tuple[KeyRole, ...] = ("operator", "evaluator", "ledger", "broker")
_LONGEST_PATH = 480  # SQLite opens no path over 512 bytes, its own file names included


class Settings(Format):
    version: Version
    origin: str  # the ledger's name in its checkpoints
    url: str | None = None  # of the control plane, in a joined home


class Credential(Format):
    version: Version
    url: str  # the token goes nowhere else
    token: str
    role: Word
    name: str
    code: Digest  # of the code that was spent on it


def default_path() -> Path:
    return Path(os.environ.get("HELDOUT_HOME") or Path.home() / ".heldout").absolute()


def exists(path: Path) -> bool:
    return (path / "home.toml").exists()


def create(path: Path) -> bool:
    """Make an embedded control plane with the simulator as its site. False if there is one."""
    make_folder(path)
    with locked(path):
        if exists(path):
            return False
        draft = Path(tempfile.mkdtemp(prefix=".init-", dir=path))
        try:
            _fill(draft)
            refuse_taken(path, (made.name for made in draft.iterdir()))
            for made in sorted(draft.iterdir(), key=lambda made: made.name == "home.toml"):
                made.rename(path / made.name)
        finally:
            shutil.rmtree(draft)
    return True


def make_folder(path: Path) -> None:
    if len(os.fsencode(os.path.realpath(path))) > _LONGEST_PATH:
        raise InputError(
            f"the home's path is over {_LONGEST_PATH} bytes, which its database cannot use. "
            "Point $HELDOUT_HOME at a shorter one."
        )
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(path.iterdir()):
        path.chmod(0o700)


def refuse_taken(path: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (path / name).exists()]:
        raise InputError(
            f"{path} is not a heldout home, but holds {taken[0]}. "
            "Point $HELDOUT_HOME at a new folder."
        )


def _fill(path: Path) -> None:
    for name in ("blobs", "keys", "results", "sequences", "simulator", "spool"):
        (path / name).mkdir(mode=0o700)
    origin = f"heldout/{secrets.token_hex(8)}"
    keys = []
    for role in _ROLES:
        name = origin if role == "ledger" else role
        keys.append(TrustedKey(role=role, name=name, key=own_key(path, role).public.text))
    make_identities(path)
    site_key = own_key(path, simulator.NAME)
    simulator.create(path / "simulator", site_key)
    trusted = TrustedSite(name=simulator.NAME, kind="simulator", key=site_key.public.text)
    site = Site(
        version=1,
        name=simulator.NAME,
        kind="simulator",
        spool="spool",
        policy="simulator/policy.toml",
        receipt_seconds=0,
    )
    write_toml(path / "trust.toml", Trust(version=1, keys=keys, sites=[trusted]))
    write_toml(path / "site.toml", site)
    write_toml(path / "home.toml", Settings(version=1, origin=origin))


def own_key(home: Path, name: str) -> PrivateKey:
    """Made unless it is there."""
    if not (home / "keys" / f"{name}.key").exists():
        key = PrivateKey.generate()
        files.write(home / "keys" / f"{name}.pub", key.public.pem())
        files.write(home / "keys" / f"{name}.key", key.pem(), 0o600)
    return read_key(home, name)


def read_key(home: Path, name: str) -> PrivateKey:
    path = home / "keys" / f"{name}.key"
    try:
        return PrivateKey.from_pem(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is {error}. Restore it from a backup.") from None


def make_identities(home: Path) -> None:
    for path in (home / "keys/results.key", home / "keys/storage.key"):
        if not path.exists():
            files.write(path, f"{age.generate_identity()}\n".encode(), 0o600)


def write_toml(path: Path, value: Format, mode: int = 0o644) -> None:
    """Write a format as TOML. Lists of tables become [[tables]], so that more can be appended."""
    fields = value.model_dump(exclude_unset=True, exclude_none=True)
    tables = {
        name: rows
        for name, rows in fields.items()
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
    }
    text = tomli_w.dumps({name: v for name, v in fields.items() if name not in tables})
    for name, rows in tables.items():
        text += "".join(f"\n[[{name}]]\n{tomli_w.dumps(row)}" for row in rows)
    files.write(path, text.encode(), mode)
