"""A home: the folder with one party's keys and state, and the parts wired together on it.

An embedded home holds a control plane. A joined home reaches somebody else's over HTTPS.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from heldout import files
from heldout.config import config_files
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.base import SiteKind
from heldout.formats.policy import Policy
from heldout.formats.trust import KeyRole, Trust, TrustedSite
from heldout_app.home import creation
from heldout_app.home.creation import Settings, create, default_path, exists
from heldout_app.home.site_connection import Link
from heldout_app.locking import locked
from heldout_app.operator.uploads import Uploads
from heldout_app.trust import trust_file
from heldout_control.courier import Courier
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import CourierPlane, EvaluatorPlane, SiteView
from heldout_control.keys.broker import Broker
from heldout_control.ledger.log import Ledger
from heldout_control.plane import ControlPlane
from heldout_control.site import Site
from heldout_control.status_cache import StatusCache
from heldout_control.storage.disk_room import Room
from heldout_control.storage.file_store import FileStore

if TYPE_CHECKING:
    from heldout_control.client.remote import Connection

__all__ = ["Home", "connect", "create", "default_path", "exists"]


class Home:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path.absolute() if path else default_path()
        if not exists(self.path):
            raise InputError(
                f"{self.path} is not a heldout home. Run `heldout init` or `heldout join`, "
                "or set $HELDOUT_HOME."
            )
        self.settings = config_files.load(Settings, self.path / "home.toml", "home's settings")
        self._trust: tuple[object, Trust] | None = None

    @property
    def joined(self) -> bool:
        return self.settings.url is not None

    @property
    def is_providers(self) -> bool:
        """Whether it joined as a provider. An embedded home plays every party."""
        return self.joined and (self.path / "keys" / "provider.key").exists()

    def require_evaluator(self, instead: str = "Use a home that joined as an evaluator.") -> None:
        if self.is_providers:
            raise InputError(
                f"this is for evaluators, and {self.path} is a provider's home. {instead}"
            )

    @property
    def trust(self) -> Trust:
        """Read again when the file changes, so that a running service sees a new or revoked key."""
        path = self.path / "trust.toml"
        found = path.stat()
        stamp = (found.st_ino, found.st_mtime_ns, found.st_size)
        if not (self._trust and self._trust[0] == stamp):
            self._trust = stamp, config_files.load(Trust, path, "trust file")
        return self._trust[1]

    def add_to_trust(self, *entries: trust_file.Entry) -> None:
        with trust_file.editing(self.path / "trust.toml") as draft:
            draft.add(*entries)

    @cached_property
    def site_view(self) -> SiteView:
        return self.view.site_view()

    @cached_property
    def site(self) -> Site:
        if self.joined and not (self.path / "site.toml").exists():
            return self.site_view.site
        return config_files.load(Site, self.path / "site.toml", "site file")

    @property
    def site_kind(self) -> SiteKind:
        """The site's kind by the trust file, or else by the site's own word."""
        return (self.trust.site(self.site.name) or self.site).kind

    @cached_property
    def policy(self) -> Policy:
        if self.joined:
            return self.site_view.policy
        return config_files.load(Policy, self.path / self.site.policy, "site policy")

    def key(self, name: str) -> PrivateKey:
        if name == "evaluator":
            self.require_evaluator()
        return creation.read_key(self.path, name)

    def signing_key(self, role: KeyRole) -> PrivateKey:
        """Read each time. During a rotation, the new key signs once trust.toml lists it."""
        with suppress(FileNotFoundError):
            if (new := self.key(role + creation.NEXT)).public in self.trust.keys_of(role):
                return new
        return self.key(role)

    def folder(self, name: str) -> Path:
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    @property
    def results_identity(self) -> str:
        return (self.path / "keys" / "results.key").read_text().strip()

    def count(self, folder: str, terms: str) -> int:
        counter = self.path / folder / terms
        return int(counter.read_text()) if counter.exists() else 0

    def next_sequence(self, terms: str, first: Callable[[int], object] = int) -> int:
        """The evaluator's own count of their plans for a dataset. It moves once `first` is done."""
        with locked(self.folder("sequences")):
            first(number := 1 + self.count("sequences", terms))
            files.write(self.path / "sequences" / terms, b"%d\n" % number)
        return number

    def skip_sequences(self, terms: str, used: int) -> None:
        """After a restore, when the counter has fallen behind the ledger."""
        with locked(self.folder("sequences")):
            if used > self.count("sequences", terms):
                files.write(self.path / "sequences" / terms, b"%d\n" % used)

    def trust_own_site(self, name: str, kind: SiteKind) -> Path:
        """List a site whose key this home keeps, and return that key's file."""
        with locked(self.path):
            key = creation.own_key(self.path, name)
        entry = TrustedSite(name=name, kind=kind, key=key.public.text)
        if not self.trust.counts(key.public.id):
            raise InputError(f"trust.toml revokes this home's key for {name}. Use a new home.")
        if self.trust.site(name) and entry not in self.trust.sites:
            raise InputError(f"trust.toml lists another site named {name}. Use a new home.")
        self.add_to_trust(entry)
        return self.path / "keys" / f"{name}.key"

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
        return Broker(
            path, lambda: self.signing_key("broker"), lambda: self.trust, self.storage_key
        )

    @cached_property
    def plane(self) -> ControlPlane:
        if self.joined:
            raise InputError(
                f"{self.path} is joined to {self.settings.url}, and has no control plane of its "
                "own. Run this command in the operator's home."
            )
        ledger = Ledger(self.path / "ledger.sqlite", self.settings.origin, self.key("ledger"))
        room = Room(ledger, self.path / "results")
        return ControlPlane(
            ledger=ledger,
            broker=self.broker,
            operator=lambda: self.signing_key("operator"),
            trust=lambda: self.trust,
            site=self.site,
            policy=self.policy,
            policy_digest=sha256((self.path / self.site.policy).read_bytes()),
            blobs=Uploads(self.path, room.reserved, lambda: self.trust),
            results=FileStore(self.path / "results", room.for_ledger),
            status_cache=StatusCache(self.path / "board.sqlite"),
        )

    @cached_property
    def link(self) -> Link:
        return Link(self.path, self.site, self._reserved)

    def _reserved(self, folder: Path) -> int:
        return 0 if self.joined else self.plane.recorder.room.reserved(folder)

    @cached_property
    def view(self) -> EvaluatorPlane:
        if not self.settings.url:
            return EvaluatorView(self.plane, None, self.link.blobs)
        from heldout_control.client.remote import RemoteView

        return RemoteView(connect(self.path, self.settings.url))

    @cached_property
    def courier_plane(self) -> CourierPlane:
        if not self.settings.url:
            return self.plane
        from heldout_control.client.remote import RemoteCourier

        return RemoteCourier(connect(self.path, self.settings.url))

    def courier(self, *numbers: int) -> Courier:
        return self.link.courier(self.plane, *numbers)


def connect(home: Path, url: str) -> "Connection":
    from heldout_control.client.remote import Connection  # httpx is slow to import

    credential = config_files.load(creation.Credential, home / creation.CREDENTIAL, "credential")
    if credential.url != url:
        raise InputError(
            f"this home's credential is for {credential.url}. "
            f"Run `heldout join {url} --code CODE` with a new code."
        )
    ca = home / creation.CA
    return Connection(url, credential.token, ca if ca.exists() else None)
