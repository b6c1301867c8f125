"""A home: the folder with one party's keys and state, and the parts wired together on it."""

import fcntl
import os
import secrets
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import tomli_w

from heldout import age, files, typed_files
from heldout.errors import InputError
from heldout.formats.base import Format, SiteKind, Version
from heldout.formats.policy import Policy
from heldout.formats.trust import KeyRole, Trust, TrustedKey, TrustedSite
from heldout.keys import PrivateKey
from heldout_cli.link import Link
from heldout_control.board import Board
from heldout_control.broker import Broker
from heldout_control.courier import Courier
from heldout_control.desk import Desk
from heldout_control.filestore import FileStore
from heldout_control.interface import EvaluatorPlane
from heldout_control.ledger import Ledger
from heldout_control.plane import ControlPlane
from heldout_control.site import Site
from heldout_simulate import site as simulator

_ROLES: tuple[KeyRole, ...] = ("operator", "evaluator", "ledger", "broker")
_LONGEST_PATH = 480  # SQLite opens no path over 512 bytes, its own file names included


class Settings(Format):
    version: Version
    origin: str  # the ledger's name in its checkpoints


def default_path() -> Path:
    return Path(os.environ.get("HELDOUT_HOME") or Path.home() / ".heldout").absolute()


def exists(path: Path) -> bool:
    return (path / "home.toml").exists()


def create(path: Path) -> bool:
    """Make an embedded control plane with the simulator as its site. False if there is one."""
    if len(os.fsencode(os.path.realpath(path))) > _LONGEST_PATH:
        raise InputError(
            f"the home's path is over {_LONGEST_PATH} bytes, which its database cannot use. "
            "Point $HELDOUT_HOME at a shorter one."
        )
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(path):
        if exists(path):
            return False
        draft = Path(tempfile.mkdtemp(prefix=".init-", dir=path))
        try:
            _fill(draft)
            if taken := [made.name for made in draft.iterdir() if (path / made.name).exists()]:
                raise InputError(
                    f"{path} is not a heldout home, but holds {taken[0]}. "
                    "Point $HELDOUT_HOME at a new folder."
                )
            for made in sorted(draft.iterdir(), key=lambda made: made.name == "home.toml"):
                made.rename(path / made.name)
        finally:
            shutil.rmtree(draft)
    return True


def _fill(path: Path) -> None:
    for name in ("blobs", "keys", "results", "sequences", "simulator", "spool"):
        (path / name).mkdir(mode=0o700)
    origin = f"heldout/{secrets.token_hex(8)}"
    keys = []
    for role in _ROLES:
        name = origin if role == "ledger" else role
        keys.append(TrustedKey(role=role, name=name, key=_new_key(path, role).public.text))
    for name in ("results.key", "storage.key"):
        files.write(path / "keys" / name, f"{age.generate_identity()}\n".encode(), 0o600)
    site_key = _new_key(path, simulator.NAME)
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
    _write_toml(path / "trust.toml", Trust(version=1, keys=keys, sites=[trusted]))
    _write_toml(path / "site.toml", site)
    _write_toml(path / "home.toml", Settings(version=1, origin=origin))


def _new_key(home: Path, name: str) -> PrivateKey:
    key = PrivateKey.generate()
    files.write(home / "keys" / f"{name}.key", key.pem(), 0o600)
    files.write(home / "keys" / f"{name}.pub", key.public.pem())
    return key


def _write_toml(path: Path, value: Format) -> None:
    """Lists become [[tables]], so that more can be appended."""
    fields = value.model_dump(exclude_unset=True)
    text = tomli_w.dumps({name: v for name, v in fields.items() if not isinstance(v, list)})
    for name, rows in fields.items():
        if isinstance(rows, list):
            text += "".join(f"\n[[{name}]]\n{tomli_w.dumps(row)}" for row in rows)
    files.write(path, text.encode())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Home:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path.absolute() if path else default_path()
        if not exists(self.path):
            raise InputError(
                f"{self.path} is not a heldout home. Run `heldout init`, or set $HELDOUT_HOME."
            )
        self.settings = typed_files.load(Settings, self.path / "home.toml", "home's settings")
        self._trust: tuple[object, Trust] | None = None

    @property
    def trust(self) -> Trust:
        """Read again when the file changes, so that a running service sees a new or revoked key."""
        path = self.path / "trust.toml"
        found = path.stat()
        stamp = (found.st_ino, found.st_mtime_ns, found.st_size)
        if not (self._trust and self._trust[0] == stamp):
            self._trust = stamp, typed_files.load(Trust, path, "trust file")
        return self._trust[1]

    def add_to_trust(self, *entries: TrustedKey | TrustedSite) -> None:
        """Appended, so that the owner's comments stay. A listed entry is skipped."""
        with _locked(self.path):
            listed, file = (*self.trust.keys, *self.trust.sites), self.path / "trust.toml"
            text = file.read_text(encoding="utf-8-sig")
            for entry in (entry for entry in entries if entry not in listed):
                table = "keys" if isinstance(entry, TrustedKey) else "sites"
                text += f"\n[[{table}]]\n{tomli_w.dumps(entry.model_dump(exclude_unset=True))}"
            typed_files.validate(Trust, tomllib.loads(text), "with that key, the trust file")
            files.write(file, text.encode())

    @cached_property
    def site(self) -> Site:
        return typed_files.load(Site, self.path / "site.toml", "site file")

    @cached_property
    def policy(self) -> Policy:
        return typed_files.load(Policy, self.path / self.site.policy, "site policy")

    def key(self, name: str) -> PrivateKey:
        path = self.path / "keys" / f"{name}.key"
        try:
            return PrivateKey.from_pem(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is {error}. Restore it from a backup.") from None

    @property
    def results_identity(self) -> str:
        return (self.path / "keys" / "results.key").read_text().strip()

    def next_sequence(self, terms: str) -> int:
        """The evaluator's own count of the plans that they have signed for a dataset."""
        counter = self.path / "sequences" / terms
        with _locked(counter.parent):
            number = 1 + (int(counter.read_text()) if counter.exists() else 0)
            files.write(counter, b"%d\n" % number)
        return number

    def trust_own_site(self, name: str, kind: SiteKind) -> Path:
        """List a site whose key this home keeps, and return that key's file."""
        path = self.path / "keys" / f"{name}.key"
        with _locked(self.path):
            key = self.key(name) if path.exists() else _new_key(self.path, name)
        entry = TrustedSite(name=name, kind=kind, key=key.public.text)
        if self.trust.site(name) not in (None, entry):
            raise InputError(f"trust.toml lists another site named {name}. Use a new home.")
        self.add_to_trust(entry)
        return path

    @property
    def storage_key(self) -> str:
        """Encrypts the data keys at rest, so it is best kept on another disk."""
        path = Path(os.environ.get("HELDOUT_STORAGE_KEY_FILE") or self.path / "keys/storage.key")
        identity = path.read_text(errors="replace").strip()
        try:
            age.recipient_of(identity)
        except ValueError:
            raise InputError(f"{path} is not a storage key. Put the right file there.") from None
        return identity

    @cached_property
    def broker(self) -> Broker:
        path = self.path / "broker.sqlite"
        return Broker(path, self.key("broker"), lambda: self.trust, self.storage_key)

    @cached_property
    def plane(self) -> ControlPlane:
        return ControlPlane(
            ledger=Ledger(self.path / "ledger.sqlite", self.settings.origin, self.key("ledger")),
            broker=self.broker,
            operator=self.key("operator"),
            trust=lambda: self.trust,
            site=self.site,
            policy=self.policy,
            blobs=FileStore(self.path / "blobs"),
            results=FileStore(self.path / "results"),
            board=Board(self.path / "board.sqlite"),
        )

    @cached_property
    def link(self) -> Link:
        return Link(self.path, self.site)

    @cached_property
    def desk(self) -> EvaluatorPlane:
        return Desk(self.plane, None, self.link.blobs)

    def courier(self, number: int) -> Courier:
        return self.link.courier(self.plane, number)
