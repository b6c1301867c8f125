"""A home's own datasets and offers: what it knows of them, against what the control plane says."""

import re
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from heldout import files, statements
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.offer import PROVIDER, Offer
from heldout.formats.plan import Resumption, Terms
from heldout.statements import Signed
from heldout_app.evaluator import artifacts, named_offer
from heldout_app.home.home import Home
from heldout_app.progress import Reporter, warn
from heldout_control.interface import DatasetView, NotFound
from heldout_control.keys.broker import LedgerRewound

HOW_TO_CONFIRM = "Get the site's key from the centre itself, and run `heldout join --site-key KEY`."
_HOW_TO_RESUME = (
    "Ask the operator why. If you accept it, see `heldout datasets`, and run "
    "`heldout resume X.sealed --releases N` for each dataset."
)


@dataclass(frozen=True, kw_only=True)
class Holding:
    name: str
    sha256: str
    key_holder: str  # "provider" for an offer
    max_runs: int | None
    releases: int | None  # by the control plane's word
    releases_known_here: int
    standing: str
    key_here: bool


def follow(home: Home) -> None:
    """Check that the ledger extends what this home saw of it. Raises LedgerRewound."""
    if home.joined:
        try:
            home.broker.follow(home.view)
        except LedgerRewound as error:
            raise rewound(home, str(error), home.broker.checkpoint()) from None
        return
    seen = home.broker.checkpoint()
    if home.plane.notice_rewind():
        raise rewound(home, "the ledger has lost events, so its datasets are frozen", seen)


def follow_or_warn(home: Home) -> None:
    try:
        follow(home)
    except LedgerRewound as error:
        warn(str(error))


def rewound(home: Home, what: str, checkpoint: bytes | None) -> LedgerRewound:
    """Keeps the checkpoint, which the ledger signed and can no longer extend."""
    if checkpoint:
        evidence = home.folder("rewinds") / f"{sha256(checkpoint)[:16]}.checkpoint"
        files.write(evidence, checkpoint)
        what += f". Its earlier checkpoint is kept in {evidence}"
    return LedgerRewound(f"{what}. {_HOW_TO_RESUME}")


def check_confirmed(home: Home) -> None:
    name = home.site.name
    keys = [site for site in home.trust.live().sites if site.name == name]
    if not keys:
        raise InputError(
            f"trust.toml does not list the site {name}, or revokes it, so it would get no key from "
            "you. "
            "Join again, with --site-key."
        )
    if all(site.unconfirmed for site in keys):
        raise InputError(
            f"the site {name} is unconfirmed: its key came from the operator, who could pose "
            f"as the site and get the data. {HOW_TO_CONFIRM}"
        )


def register(home: Home, envelope: bytes, key: str) -> None:
    for_operator = statements.terms_in(envelope).key_holder == "operator"
    wrapped = age.encrypt(home.site_view.recipient, key.encode()) if for_operator else None
    home.view.register(envelope, wrapped)


def own(home: Home) -> dict[str, Signed[Terms]]:
    """The terms and offers that this home signed, by ciphertext."""
    found, roles = {}, ("evaluator", PROVIDER)
    keys = [home.key(role).public for role in roles if (home.path / f"keys/{role}.key").exists()]
    for envelope in home.broker.envelopes():
        with suppress(EvidenceError):  # an operator's broker holds other evaluators' too
            terms = statements.verified(statements.kind_of_terms(envelope), envelope, keys)
            found[terms.body.ciphertext] = terms
    return found


def find(home: Home, named: str, report: Reporter) -> Signed[Terms]:
    """By its sealed file, or by that file's digest. It needs no control plane."""
    if re.fullmatch("[0-9a-f]{12,64}", named) and not Path(named).exists():
        digest = named
    elif offer := offer_in(Path(named)):
        digest = offer.ciphertext
    elif Path(named).is_file():
        digest = artifacts.file(Path(named), "the sealed dataset", report).digest
    else:
        raise InputError(
            f"{named} is not a file. Name a sealed file or an offer, or give its SHA-256."
        )
    found = [terms for known, terms in own(home).items() if known.startswith(digest)]
    if len(found) != 1:
        what = "an offer" if home.is_providers or offer_in(Path(named)) else "a dataset"
        raise InputError(f"{named} is not {what} that this home sealed. See `heldout datasets`.")
    return found[0]


def ciphertext_path(home: Home, offer: Terms) -> Path:
    """Where a home keeps the ciphertext of its own offer."""
    return home.path / "offers" / offer.ciphertext


def offer_in(path: Path) -> Offer | None:
    with suppress(InputError):
        return statements.unverified(Offer, named_offer.envelope_of(path))
    return None


def checked(home: Home, ciphertext: str) -> tuple[Signed[Terms], int]:
    """A registered dataset's terms and its releases. Raises Unknown, and LedgerRewound."""
    terms = own(home).get(ciphertext)
    seen = home.broker.heard(terms.digest) if terms else 0  # before asking: runs go on
    view = home.view.dataset(ciphertext)
    if terms is None or isinstance(terms.body, Offer):
        raise NotFound("that dataset was not sealed in this home. Seal it first.")
    if sha256(view.envelope) != terms.digest:
        raise EvidenceError(
            f"the control plane shows other terms for {terms.body.name} than this home signed. "
            "Tell its operator."
        )
    if view.releases < seen:
        what = f"the control plane counts {view.releases} releases of {terms.body.name}, not {seen}"
        raise rewound(home, what, None)
    if home.broker.is_frozen(terms.digest):
        raise InputError(
            f"this home was restored, and may not know every release of {terms.body.name}. "
            "See `heldout datasets`, and run `heldout resume X.sealed --releases N`."
        )
    home.broker.hear(terms.digest, view.releases)
    return terms, view.releases


def holdings(home: Home) -> list[Holding]:
    follow_or_warn(home)
    views, found = {view.terms: view for view in home.view.datasets()}, []
    for terms in own(home).values():
        view, body = views.get(terms.digest), terms.body
        key_here = home.broker.data_key(terms.digest) is not None
        if view:
            home.broker.hear(terms.digest, view.releases)
        if view or key_here:
            found.append(
                Holding(
                    name=body.name,
                    sha256=body.ciphertext,
                    key_holder=body.key_holder,
                    max_runs=body.max_runs,
                    releases=view.releases if view else None,
                    releases_known_here=home.broker.releases(terms.digest),
                    standing=_standing(view, key_here, home.broker.is_frozen(terms.digest)),
                    key_here=key_here,
                )
            )
    return found


def _standing(view: DatasetView | None, key_here: bool, frozen_here: bool) -> str:
    if view is None:
        return "unregistered"
    if key_here == (view.standing == "revoked"):  # `heldout revoke` again mends either
        return "revoked-there-only" if key_here else "revoked-here-only"
    return "frozen" if key_here and frozen_here else view.standing


def revoke(home: Home, terms: Signed[Terms]) -> None:
    """The key here goes first. No state of the ledger is a reason to keep either copy."""
    try:
        home.broker.destroy(terms.digest)
    except sqlite3.OperationalError as error:
        raise InputError(f"nothing was revoked: {error}. Mend that, and revoke again.") from None
    ciphertext_path(home, terms.body).unlink(missing_ok=True)
    try:
        with suppress(NotFound):
            _revoke_at_plane(home, terms)
    except (OSError, InputError, EvidenceError) as error:
        left = "The operator still has a copy. " * (terms.body.key_holder == "operator")
        raise InputError(
            f"the key is destroyed here, but the control plane was not told: {error}\n"
            f"{left}Run `heldout revoke {terms.body.ciphertext} --yes` again later."
        ) from None
    follow_or_warn(home)


def _revoke_at_plane(home: Home, terms: Signed[Terms]) -> None:
    """Have the answers that this home's broker signed logged, and then the revocation."""
    with suppress(OSError, InputError):  # they can follow later, and the revocation must not wait
        home.broker.settle(home.view, terms.digest)
    home.view.revoke(terms.body.ciphertext)


def resume(home: Home, terms: Signed[Terms], releases: int) -> bool:
    """Reopen a dataset, and accept the ledger. True if the ledger had been rewound."""
    key, known = home.broker.data_key(terms.digest), home.broker.releases(terms.digest)
    if key is None:
        raise InputError(
            f"{terms.body.name} was revoked, and has no key. "
            "To accept a restored ledger, run `heldout resume` alone."
        )
    if releases < known:
        raise InputError(f"this home knows of {known} releases. Give that many or more.")
    was_rewound = _is_rewound(home)
    try:
        home.view.dataset(terms.body.ciphertext)
    except NotFound:  # it was sealed after the backup was made
        register(home, next(e for e in home.broker.envelopes() if sha256(e) == terms.digest), key)
    sequence = home.count("sequences", terms.digest)
    owner = statements.owners_role(type(terms.body))
    said = Resumption(terms=terms.digest, releases=releases, sequence=sequence)
    view = home.view.resume(terms.body.ciphertext, statements.sign(home.key(owner), said))
    home.skip_sequences(terms.digest, view.sequence)
    home.broker.thaw(terms.digest, releases)
    return accept_ledger(home) or was_rewound


def accept_ledger(home: Home) -> bool:
    """True if it had been rewound. A backup brings revoked keys back, so they go again."""
    was_rewound, ours = _is_rewound(home), own(home)
    for view in home.view.datasets():
        terms = ours.get(view.ciphertext)
        if terms and view.standing != "revoked" and not home.broker.data_key(terms.digest):
            _revoke_at_plane(home, terms)
    if was_rewound:
        home.broker.forget_checkpoint()
    follow(home)
    return was_rewound


def _is_rewound(home: Home) -> bool:
    try:
        follow(home)
    except LedgerRewound:
        return True
    return False
