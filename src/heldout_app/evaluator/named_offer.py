"""The offer that a plan names: read from its file, and checked against the control plane."""

from dataclasses import dataclass
from pathlib import Path

from heldout import bundle, statements
from heldout.crypto import dsse
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.offer import PROVIDER, Offer
from heldout.formats.plan import MODEL, Limits, SealedInput
from heldout.formats.trust import Trust, TrustedKey
from heldout.reasons import explain
from heldout_app.home.home import Home
from heldout_app.progress import warn
from heldout_control.interface import DatasetView, NotFound


@dataclass(frozen=True)
class Named:
    offer: Offer
    registered: DatasetView
    new_keys: list[TrustedKey]  # the provider's and their broker's, if this home lacks them

    @property
    def sealed(self) -> SealedInput:
        ciphertext, extent = self.offer.ciphertext, self.offer.data
        return SealedInput(
            name=MODEL, terms=self.registered.terms, ciphertext=ciphertext, extent=extent
        )

    def limits(self, typed: Limits) -> Limits:
        """A limit that the plan leaves unset falls to the offer's."""
        most = {"calls": self.offer.max_calls, "reply_bytes": self.offer.max_reply_bytes}
        if (offered := self.offer.model.offered) and offered.log:  # the log counts as replies
            most["log_bytes"] = max(1024, min(typed.log_bytes, self.offer.max_reply_bytes // 2))
            log = typed.log_bytes if "log_bytes" in typed.model_fields_set else most["log_bytes"]
            most["reply_bytes"] = max(1, self.offer.max_reply_bytes - log)
        return typed.model_copy(
            update={name: most[name] for name in most.keys() - typed.model_fields_set}
        )

    def trust(self, home: Home) -> Trust:
        """The home's trust, as it will be once a run is submitted."""
        return home.trust.model_copy(update={"keys": [*home.trust.keys, *self.new_keys]})


def envelope_of(path: Path) -> bytes:
    """An offer file's signed bytes. Raises InputError."""
    try:
        with path.open("rb") as file:
            envelope = file.read(bundle.MAX_MEMBER_BYTES + 1)
        statements.unverified(Offer, envelope)
    except OSError as error:
        raise InputError(
            f"cannot read the offer {path}: {error.strerror}. Check the path."
        ) from None
    except EvidenceError as error:
        raise InputError(
            f"{path} is not an offer, or was changed ({error}). Name the file that the provider's "
            "`heldout offer` wrote."
        ) from None
    return envelope.strip()  # mail and editors add line ends, which no signature covers


def read(home: Home, path: Path) -> Named:
    """Raises InputError unless the file is an offer that a provider has registered."""
    envelope = envelope_of(path)
    try:
        return registered(home, sha256(envelope))
    except NotFound:
        raise InputError(
            f"{path} would be refused (offer-unknown): {explain('offer-unknown')}. Ask its "
            "provider for the file again."
        ) from None


def registered(home: Home, digest: str) -> Named:
    """The offer with this digest. Raises NotFound."""
    view = home.view.offer_named(digest)
    if sha256(view.envelope) != digest:
        raise EvidenceError("the control plane shows another offer than was asked for.")
    offer = statements.unverified(Offer, view.envelope)
    # The offer names both keys by their digests, so the operator can choose only their names.
    named = {(PROVIDER, dsse.split(view.envelope)[1]), ("broker", offer.broker)}
    known = {key.key for key in home.trust.keys}
    new = [k for k in home.site_view.trust.keys if (k.role, k.public.id) in named]
    return Named(offer, view, [key for key in new if key.key not in known])


def adopt_keys(home: Home, named: Named) -> None:
    """List the provider's keys in the home's trust file, without which no bundle would verify."""
    if named.new_keys:
        home.add_to_trust(*(key.model_copy(update={"replaces": []}) for key in named.new_keys))
        keys = " and ".join(f"{key.role} {key.name} ({key.public.id})" for key in named.new_keys)
        warn(f"added the keys that the offer names to trust.toml: {keys}.")
