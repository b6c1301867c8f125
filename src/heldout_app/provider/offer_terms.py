"""Turns the terms that a provider typed into those that are signed."""

import re
import secrets
from pathlib import Path
from typing import Any

from heldout.config import offerfile
from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats import plan as formats
from heldout.formats.base import HIGHEST_LEVEL, LEVELS
from heldout.formats.offer import PROVIDER, Offer
from heldout.formats.trust import TrustedKey
from heldout.verdict import programs
from heldout_app.evaluator import (
    artifacts,
)
from heldout_app.evaluator.sealing import admitted_kinds, warn_if_impossible
from heldout_app.home.home import Home
from heldout_app.progress import Reporter, warn


def fields(home: Home, typed: offerfile.Terms, folder: Path, report: Reporter) -> dict[str, Any]:
    """The fields of an offer that are its terms, with each key and container pinned."""
    copied = {"min_level", "sites", "approve", "max_runs", "max_calls", "max_reply_bytes"}
    return typed.model_dump(include={*copied, "max_metric_bits", "as_service"}) | {
        "version": 2,
        "harnesses": [_pinned("harness", each, folder, report) for each in typed.harnesses],
        "services": [_pinned("service", each, folder, report) for each in typed.services],
        "sandboxes": [_pinned("sandbox", each, folder, report) for each in typed.sandboxes],
        "signers": _evaluators(home, typed.evaluators),
        "site_kinds": admitted_kinds(home, typed.site_kinds),
        "allow": sorted(set(typed.allow)),
        "require": sorted(set(typed.require)),
        "endorsement_keys": list(dict.fromkeys(typed.endorsement_keys)),
        "node_releases": sorted(set(typed.node_releases)),
        "broker": home.broker.id,
        "key_holder": PROVIDER,
        "salt": secrets.token_hex(16),
    }


def warn_of_risks(home: Home, made: Offer) -> None:
    """Say where the terms cannot be met at this site, or protect the weights only weakly."""
    warn_if_impossible(home, made)
    if LEVELS.index(HIGHEST_LEVEL[home.site_kind]) < LEVELS.index(made.min_level):
        warn(f"the site {home.site.name} cannot reach level {made.min_level}, so it gets no key.")
    elif made.min_level != "centre":
        warn(
            "below level centre the account that submits the job can read the weights on the node."
        )
    if made.model.offered and made.model.offered.results == "items":
        runs = made.max_runs
        if runs is None or runs * made.max_reply_bytes >= made.data.size:
            warn(
                "all of the runs together may read more bytes of replies than the model has. If "
                "its server has a flaw, only max_runs and max_reply_bytes keep the weights in."
            )


def _evaluators(home: Home, given: list[str]) -> list[str]:
    """Their key ids. The provider's broker must know each key, so a new one becomes trusted."""
    if not given:
        if home.joined:
            raise InputError(
                'terms.evaluators is missing. Add it, like evaluators = ["KEY"], with the public '
                "key that each evaluator has given you."
            )
        return [home.key("evaluator").public.id]
    ids = []
    for text in given:
        trusted = [k for k in home.trust.live().keys if k.role == "evaluator"]
        if found := [k.public.id for k in trusted if text in (k.name, k.key, k.public.id)]:
            ids += found
            continue
        try:
            key = PublicKey.from_text(text)
        except ValueError:
            raise InputError(
                f"terms.evaluators has {text!r}, which is neither a public key nor an evaluator in "
                f"{home.path / 'trust.toml'}. Ask the evaluator for their key."
            ) from None
        name = f"evaluator-{sha256(key.raw)[:8]}"
        home.add_to_trust(TrustedKey(role="evaluator", name=name, key=key.text))
        ids.append(key.id)
    return list(dict.fromkeys(ids))


def _pinned(role: str, typed: offerfile.Admitted, folder: Path, report: Reporter) -> str:
    """The name under which `offer_rules` will know this container."""
    word = programs.BUILTIN if role == "harness" else "any"
    if typed.image == word or re.fullmatch("[0-9a-fA-F]{64}", typed.image):
        if typed.command or typed.workdir or typed.env or typed.inputs:
            raise InputError(
                f"the {role} {typed.image[:16]} is not named by its path, so it can take no "
                "command, workdir, env or inputs. Give its path, or only its whole digest."
            )
        return typed.image.lower()
    what, version = f"the {role}'s image", 2
    needs_run = not typed.command and role != "sandbox"
    image = artifacts.image(
        folder / typed.image, what, report, version, folders=True, needs_run=needs_run
    )
    inputs = {
        name: artifacts.packed(folder / path, f"the {role}'s input '{name}'", report, version)
        for name, path in typed.inputs.items()
    }
    part = formats.Part(
        name=role,
        image=image.blob(),
        inputs={name: source.blob() for name, source in inputs.items()},
        **typed.model_dump(include={"command", "workdir", "env"}),
    )
    return programs.digest_of(part, part.inputs)
