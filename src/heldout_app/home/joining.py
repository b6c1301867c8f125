"""Joins a home to somebody else's control plane. Any step may be cut off, and then repeated."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from heldout import files
from heldout.config import config_files
from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.offer import PROVIDER
from heldout.formats.trust import KeyRole, Trust, TrustedKey, TrustedSite
from heldout_app.home import creation
from heldout_app.home.creation import CA, CREDENTIAL, Credential
from heldout_app.home.home import Home, connect
from heldout_app.locking import locked
from heldout_app.trust import trust_file
from heldout_control.client.remote import Connection, RemoteView, sign_in
from heldout_control.interface import SiteView
from heldout_control.service.wire import PROVIDER_CODE
from heldout_control.site import GATE_KEYS

_DRAFT = ".joining"  # keeps the keys that a lost reply may have enrolled


@dataclass(frozen=True)
class Joined:
    credential: Credential
    sites: list[TrustedSite]


def join(path: Path, url: str, code: str, ca: Path | None, site_key: str | None) -> Joined:
    url = url.rstrip("/")
    if site_key:
        _fingerprint(site_key)  # before the code is spent
    role: KeyRole = PROVIDER if code.startswith(PROVIDER_CODE) else "evaluator"
    creation.make_folder(path)
    with locked(path):
        if new := not creation.exists(path):
            if not (path / _DRAFT).exists():
                creation.refuse_taken(path, ("keys", "trust.toml", "site.toml", CA, CREDENTIAL))
            folder = path / _DRAFT
            folder.mkdir(mode=0o700, exist_ok=True)
        else:
            folder = path
            _check_same_plane(Home(path), url)
            _check_same_side(Home(path), role)
        credential = _sign_in(folder, url, code, ca, role)
        view = RemoteView(connect(folder, url)).site_view()
        if new:
            _install(folder, path, credential, view, site_key, role)
        shutil.rmtree(path / _DRAFT, ignore_errors=True)
    home = Home(path)
    if not new:
        _compare(home, view)
        if site_key:
            confirm(home, site_key)
    return Joined(credential, home.trust.live().sites)


def _check_same_plane(home: Home, url: str) -> None:
    if not home.joined:
        raise InputError(
            f"{home.path} has a control plane of its own. Point $HELDOUT_HOME at a new folder."
        )
    if home.settings.url != url:
        raise InputError(
            f"{home.path} is joined to {home.settings.url}. Point $HELDOUT_HOME at a new folder, "
            "or, if that service has moved, change the url in home.toml first."
        )


def _check_same_side(home: Home, role: KeyRole) -> None:
    if home.is_providers and role != PROVIDER:
        raise InputError(
            f"{home.path} is a provider's home, and that is not a provider's code. Copy the code "
            "again, or point $HELDOUT_HOME at a new folder."
        )
    if role == PROVIDER and not home.is_providers:
        raise InputError(
            f"that is a provider's code, and {home.path} joined in another role. Point "
            "$HELDOUT_HOME at a new folder."
        )


def _sign_in(folder: Path, url: str, code: str, ca: Path | None, role: KeyRole) -> Credential:
    (folder / "keys").mkdir(mode=0o700, exist_ok=True)
    key, broker = creation.own_key(folder, role), creation.own_key(folder, "broker")
    creation.make_identities(folder)
    authority, spent = ca.read_bytes() if ca else None, sha256(code.encode())
    held = folder / CREDENTIAL
    credential = config_files.load(Credential, held, "credential") if held.exists() else None
    if not credential or (credential.url, credential.code) != (url, spent):
        ca = ca or (folder / CA if (folder / CA).exists() else None)
        given = sign_in(Connection(url, None, ca), code, key, broker)
        credential = Credential(
            version=1, url=url, token=given.token, role=given.role, name=given.name, code=spent
        )
        creation.write_toml(held, credential, 0o600)
    elif ca:
        RemoteView(Connection(url, credential.token, ca)).site_view()  # keep no CA that fails
    if authority:
        files.write(folder / CA, authority)
    return credential


def _install(
    draft: Path,
    path: Path,
    credential: Credential,
    view: SiteView,
    site_key: str | None,
    own: KeyRole,
) -> None:
    keys, sites = _offered(view)
    origins = [key.name for key in keys if key.role == "ledger"]
    if not origins:
        raise EvidenceError("the control plane names no ledger key. Tell its operator.")
    if site_key:
        named = _matching([s for s in sites if view.trust.counts(s.public.id)], site_key)
        confirmed = TrustedSite(name=named.name, kind=named.kind, key=named.key)
        sites = [confirmed if site is named else site for site in sites]
    roles: tuple[KeyRole, ...] = (own, "broker")
    keys += [
        TrustedKey(role=role, name=f"own-{role}", key=creation.read_key(draft, role).public.text)
        for role in roles
    ]
    Trust.parse({"version": 1, "keys": keys, "sites": sites})  # each key has one role
    entries: list[trust_file.Entry] = [*keys, *view.trust.revoked, *sites]
    (path / "keys").mkdir(mode=0o700, exist_ok=True)
    for unused in draft.glob("keys/evaluator.*" if own == PROVIDER else "keys/provider.*"):
        unused.unlink()  # from an attempt with another code
    for made in (*draft.glob("keys/[!.]*"), *draft.glob(CA), draft / CREDENTIAL):
        files.write(path / made.relative_to(draft), made.read_bytes(), made.stat().st_mode & 0o777)
    text = trust_file.EMPTY + "".join(map(trust_file.table, entries))
    files.write(path / "trust.toml", text.encode())
    if credential.role == "courier":  # it is at the site, so it needs no ssh to get there
        site = view.site
        slurm = site.slurm and site.slurm.model_copy(update={"ssh": None})
        local = {"slurm": slurm, **dict.fromkeys(GATE_KEYS)}
        creation.write_toml(path / "site.toml", site.model_copy(update=local))
    settings = creation.Settings(version=1, origin=origins[0], url=credential.url)
    creation.write_toml(path / "home.toml", settings)


def _offered(view: SiteView) -> tuple[list[TrustedKey], list[TrustedSite]]:
    """Never an evaluator's key: this home's broker would obey it. Nor a witness of its choice."""
    keys = [key for key in view.trust.keys if key.role in ("operator", "ledger")]
    brokers = [key for key in view.trust.keys if key.role == "broker"]
    lineage = [k for k in brokers if view.broker in [b.id for b in view.trust.brokers(k.public.id)]]
    # Its broker replaces only its own earlier keys, and so never this home's.
    shown = [key.public.id for key in lineage]
    keys += [
        k.model_copy(update={"replaces": [r for r in k.replaces if r in shown]}) for k in lineage
    ]
    return keys, [site.model_copy(update={"unconfirmed": True}) for site in view.trust.sites]


def _compare(home: Home, view: SiteView) -> None:
    keys, sites = _offered(view.model_copy(update={"trust": view.trust.live()}))
    known = {(key.role, key.key) for key in home.trust.keys}
    changed = [(str(key.role), key.key) for key in keys if (key.role, key.key) not in known]
    ours = {(site.name, site.kind, site.key) for site in home.trust.sites}
    for site in sites:
        if home.trust.site(site.name) and (site.name, site.kind, site.key) not in ours:
            changed.append((f"site {site.name} ({site.kind})", site.key))
    if changed:
        listed = "".join(f"\n  {whose}: {key}" for whose, key in changed)
        raise EvidenceError(
            f"the control plane shows keys other than those that this home trusts:{listed}\n"
            "The credential is renewed, and trust.toml is unchanged. Ask each key's owner by "
            "another route, and only then put the key in trust.toml with `heldout trust add`."
        )
    home.add_to_trust(*(site for site in sites if not home.trust.site(site.name)))


def confirm(home: Home, site_key: str) -> TrustedSite:
    """Mark the site that has this key as confirmed. The rest of trust.toml stays as it is."""
    with trust_file.editing(home.path / "trust.toml") as draft:
        draft.confirm(site := _matching(draft.trust.live().sites, site_key))
    return site


def _fingerprint(given: str) -> str:
    if re.fullmatch(r"SHA256:[A-Za-z0-9+/]{43}", given.strip()):
        return given.strip()
    try:
        return PublicKey.from_text(" ".join(given.split()[:2])).id
    except ValueError:
        raise InputError(
            "--site-key is 'ssh-ed25519 BASE64' or 'SHA256:...'. Get it from the centre itself."
        ) from None


def _matching(sites: list[TrustedSite], site_key: str) -> TrustedSite:
    for site in sites:
        if PublicKey.from_text(site.key).id == _fingerprint(site_key):
            return site
    raise InputError(
        f"no site that the control plane named has the key {_fingerprint(site_key)}, so none was "
        "confirmed. Check it with the centre. If it is right, do not trust this control plane."
    )
