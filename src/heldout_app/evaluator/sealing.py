"""Seals data under a fresh key, and registers its terms."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from heldout import files, sealing, statements
from heldout.config import config_files
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import HIGHEST_LEVEL, Level, Property, SiteKind, printable
from heldout.formats.plan import Allowance, KeyHolder, Terms
from heldout.formats.v1 import plan as v1
from heldout.verdict import properties
from heldout_app.evaluator import dataset_checks, plaintext_guard, plan_version
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.output_paths import check_output
from heldout_app.progress import Reporter, silent, warn


@dataclass(frozen=True, kw_only=True)
class Dataset:
    path: Path
    sha256: str
    size: int
    min_level: Level
    max_runs: int | None
    key_holder: KeyHolder


def seal(
    home: Home,
    path: Path,
    output: Path,
    report: Reporter,
    *,
    max_runs: int | None = None,
    min_level: Level | None = None,
    allow: Sequence[Allowance] = (),
    site_kinds: Sequence[SiteKind] = (),
    key_holder: KeyHolder = "operator",
    max_bits: int | None = None,
    require: Sequence[Property] = (),
    endorsement_keys: Sequence[str] = (),
    node_releases: Sequence[str] = (),
) -> Dataset:
    home.require_evaluator("To seal a model, use `heldout offer`.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Name the file or folder to seal.")
    check_output(output)
    if output.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{output} would overwrite the data, or lie inside it. Choose another -o.")
    if output.exists():
        raise InputError(
            f"{output} exists, and runs may depend on it. Choose another -o, or remove it."
        )
    ours = key_holder == "evaluator"
    if ours and not home.joined:
        raise InputError(
            "in this home you are the operator too. To hold the key apart from the operator, "
            "seal in a home made by `heldout join`."
        )
    dataset_checks.follow(home)
    if ours:
        dataset_checks.check_confirmed(home)
    kind = home.site_kind
    chosen: dict[str, Any] = {
        "name": printable(output.stem, 200) or "dataset",
        # Below `centre`, the operator's account could read the data on the node.
        "min_level": min_level or ("centre" if ours else HIGHEST_LEVEL[kind]),
        "site_kinds": admitted_kinds(home, site_kinds),
        "max_runs": max_runs,
        "allow": sorted(set(allow)),
        "key_holder": key_holder,
    }
    if max_bits or not set(allow) <= set(get_args(v1.Allowance)):
        if plan_version.choose(home) == 1:
            raise InputError(
                f"these terms need plans of version 2, and the nodes of {home.site.name} read "
                "version 1. Ask the operator to have them upgraded. Nothing was sealed."
            )
        chosen |= {"version": 2, "max_bits": max_bits}
    if require or endorsement_keys:
        pins = list(dict.fromkeys(endorsement_keys))
        chosen |= {"version": 2, "require": sorted(set(require)), "endorsement_keys": pins}
    if node_releases:
        chosen |= {"version": 2, "node_releases": sorted(set(node_releases))}
    terms = _register(home, path, output, chosen, report)
    warn_if_impossible(home, terms)
    if ours and terms.min_level != "centre":
        warn("below level centre the operator can still read the data, on the node.")
    elif ours and HIGHEST_LEVEL[kind] != "centre":
        warn(f"the site {home.site.name} cannot reach level centre, so it will refuse these runs.")
    return Dataset(
        path=output,
        sha256=terms.ciphertext,
        size=terms.data.size,
        min_level=terms.min_level,
        max_runs=max_runs,
        key_holder=key_holder,
    )


def warn_if_impossible(home: Home, terms: Terms) -> None:
    """Terms outlast a site's present state, so a property that it lacks today is no error."""
    if (terms.required or terms.node_releases) and max(plan_version.stated(home).nodes_read) == 1:
        warn(f"the nodes of {home.site.name} read only version 1, which these terms refuse.")
    try:
        properties.check_possible(terms, home.site.name, home.site_kind, home.trust)
    except ReasonError as error:
        warn(f"runs at {home.site.name} are refused for now. The terms require {error.detail}.")


def admitted_kinds(home: Home, chosen: Sequence[SiteKind]) -> list[SiteKind]:
    """The kinds of site that new terms admit. With no repeats, no terms are too large to read."""
    # What is sealed for a real centre does not go to a lab unless its owner says so.
    usual = ("centre",) if home.site_kind == "centre" else get_args(SiteKind)
    return list(dict.fromkeys(chosen or usual))


def placeholder(home: Home) -> Path:
    """The empty dataset of this home's public runs, which are gated and recorded like any other."""
    path = home.folder("public") / "empty.sealed"
    with locked(path.parent):
        terms = dataset_checks.own(home).get(sha256(path.read_bytes())) if path.exists() else None
        # It guards nothing, so one that was revoked or restored is simply replaced.
        if (
            not terms
            or not home.broker.data_key(terms.digest)
            or home.broker.is_frozen(terms.digest)
        ):
            path.unlink(missing_ok=True)
            chosen = {
                "name": "public",
                "min_level": "simulated",
                "site_kinds": list(get_args(SiteKind)),
                "max_runs": None,
                "allow": sorted(get_args(v1.Allowance)),
                "key_holder": "operator",
            }
            _register(home, None, path, chosen, silent)
    return path


def _register(
    home: Home, path: Path | None, output: Path, chosen: dict[str, Any], report: Reporter
) -> Terms:
    evaluator, envelope = home.key("evaluator"), None
    broker = home.broker.id if chosen["key_holder"] == "evaluator" else _operators_broker(home)
    try:
        with files.replacing(output) as file:
            sealed = sealing.seal(path, file, lambda done, size: report("sealing", done / size))
            file.flush()  # a full disk shows before anything is registered
            fields = chosen | {
                "ciphertext": sealed.digest,
                "data": sealed.extent,
                "signers": [evaluator.public.id],
                "broker": broker,
                "salt": secrets.token_hex(16),
            }
            terms = config_files.validate(Terms, fields, "the dataset's terms")
            envelope = statements.sign(evaluator, terms)
            home.broker.hold(envelope, age.encrypt(home.broker.recipient, sealed.key.encode()))
            dataset_checks.register(home, envelope, sealed.key)
            if path:
                plaintext_guard.remember(home.path, sealed.digest, path, output)
    except BaseException:
        if envelope and not output.exists():
            home.broker.destroy(sha256(envelope))
        raise
    return terms


def _operators_broker(home: Home) -> str:
    named = home.site_view.broker
    trusted = named in [key.id for key in home.trust.live().keys_of("broker")]
    # Terms that named this home's broker would have it release a key that is the operator's.
    if not trusted or (home.joined and home.broker.answers_for(named)):
        raise EvidenceError(
            f"the control plane's broker, {named}, is not the one that this home trusts. "
            "Ask its operator, by another route, whether it was rotated, before you change "
            "trust.toml."
        )
    return named
