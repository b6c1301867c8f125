"""Seals a model under a fresh key, signs its terms, and sends the ciphertext to the site."""

import os
import re
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from heldout import archive, files, sealing, statements
from heldout.config import config_files, offerfile, planfile
from heldout.crypto import age
from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats import plan as formats
from heldout.formats.base import HIGHEST_LEVEL, LEVELS
from heldout.formats.offer import IMAGE, INPUTS, KERNEL, PROVIDER, START, Offer, Start
from heldout.formats.trust import TrustedKey
from heldout.verdict import programs
from heldout_app.evaluator import (
    artifacts,
    dataset_checks,
    pin_microvm,
    plaintext_guard,
    plan_version,
)
from heldout_app.evaluator.sealing import admitted_kinds, warn_if_impossible
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.output_paths import check_output
from heldout_app.progress import Reporter, warn


@dataclass(frozen=True)
class Made:
    offer: Offer
    ciphertext: Path  # in the home, from where it can be sent again


def offer(home: Home, source: Path, output: Path, report: Reporter) -> Made:
    """Seal the model that the file `source` describes, and write its signed offer to `output`."""
    made = make(home, offerfile.read(source), source.parent, output, report)
    _warn(home, made.offer, made.offer.data.size)
    return made


def make(
    home: Home, typed: offerfile.OfferFile, folder: Path, output: Path, report: Reporter
) -> Made:
    """As `offer`, with no warnings. The paths in `typed` are relative to `folder`."""
    check_output(output)
    if output.exists():
        raise InputError(
            f"{output} exists, and plans may name it. Choose another -o, or remove it."
        )
    _become_provider(home)
    dataset_checks.follow(home)
    dataset_checks.check_confirmed(home)
    if plan_version.choose(home) == 1:
        raise InputError(
            f"the nodes of {home.site.name} read only plans of version 1, which cannot name an "
            "offer. Ask the operator to have them upgraded."
        )
    entries, terms = _entries(home, typed.model, folder), _terms(home, typed.terms, folder, report)
    image, resources = folder / typed.model.image, formats.Resources()
    machine, kernel = pin_microvm.pin(typed.model, image, folder, resources, report) or (None, None)
    entries += _within(KERNEL, artifacts.scanned(kernel.path, "the kernel")) if kernel else []
    draft = home.folder("offers") / f".{secrets.token_hex(8)}"
    try:
        with files.replacing(draft) as file:
            sealed = sealing.seal_entries(
                entries, file, lambda n, size: report("sealing", n / size)
            )
        ciphertext = draft.rename(draft.with_name(sealed.digest))
    finally:
        draft.unlink(missing_ok=True)
    fields = terms | _sealed_model(home, typed, folder, sealed, machine)
    made = config_files.validate(Offer, fields, "the offer's terms")
    envelope = statements.sign(home.key(PROVIDER), made)
    try:
        home.broker.hold(envelope, age.encrypt(home.broker.recipient, sealed.key.encode()))
        home.view.register(envelope, None)
        files.write(output, envelope)
    except BaseException:
        home.broker.destroy(sha256(envelope))
        ciphertext.unlink()
        raise
    return Made(made, ciphertext)


def send(home: Home, ciphertext: Path, report: Reporter) -> None:
    """Copy an offer's ciphertext to the site, unless it is there."""
    artifacts.send(home.view.blobs, artifacts.kept(ciphertext), report)


def _become_provider(home: Home) -> None:
    """An embedded home plays every party, and gets its provider's key with its first offer."""
    if home.joined:
        if not home.is_providers:
            raise InputError(
                "this home did not join as a provider. Ask the operator for a provider's "
                "invitation, and join with it in a new home."
            )
        return
    with locked(home.path):
        key = creation.own_key(home.path, PROVIDER).public
    if key not in home.trust.keys_of(PROVIDER):
        home.add_to_trust(TrustedKey(role=PROVIDER, name=PROVIDER, key=key.text))


def _entries(home: Home, model: planfile.Model, folder: Path) -> list[archive.Entry]:
    """All that is sealed: the image, the inputs, and how the model starts."""
    image, simulated = folder / model.image, home.site.slurm is None
    for name in (model.image, *model.inputs.values()):
        plaintext_guard.keep_out(home.path, folder / name)
    artifacts.check_image(
        image, "the model's image", folders=simulated, needs_run=not model.command
    )
    start = Start(command=model.command, workdir=model.workdir, env=model.env)
    entries = [archive.Entry(START, data=start.encode()), archive.Entry(INPUTS, is_dir=True)]
    if image.is_dir():
        entries += _within(IMAGE, artifacts.scanned(image, "the model's image"))
    else:
        entries.append(archive.Entry(IMAGE, image.resolve(), image.stat().st_size))
    for name, given in model.inputs.items():
        found = artifacts.scanned(folder / given, f"the model's input '{name}'")
        entries += _within(f"{INPUTS}/{name}", found)
    return entries


def _within(folder: str, entries: list[archive.Entry]) -> list[archive.Entry]:
    moved = (replace(entry, name=f"{folder}/{entry.name}") for entry in entries)
    return [archive.Entry(folder, is_dir=True), *moved]


def _terms(home: Home, typed: offerfile.Terms, folder: Path, report: Reporter) -> dict[str, Any]:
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


def _sealed_model(
    home: Home,
    typed: offerfile.OfferFile,
    folder: Path,
    sealed: sealing.Sealed,
    machine: formats.MicroVm | None,
) -> dict[str, Any]:
    """The fields of an offer that say what was sealed, and how it is called."""
    model, extent = typed.model, sealed.extent
    image = formats.Blob(
        kind="folder" if os.path.isdir(folder / model.image) else "sif",
        digest=sealed.digest,
        size=extent.size,
        files=extent.files,
    )
    offered = formats.Offered(
        recipient=age.recipient_of(home.results_identity),
        results=typed.terms.results,
        log=typed.terms.share_log,
    )
    return {
        "name": typed.name,
        "ciphertext": sealed.digest,
        "data": extent,
        "protocol": model.protocol,
        "served_name": model.name,
        "model": formats.Model(
            name="model",
            role="model",
            label=model.label or typed.name,
            image=image,
            routes=model.admitted(),
            ready=model.readiness(),
            port=model.port,
            startup_seconds=model.startup_seconds,
            offered=offered,
            microvm=machine,
        ),
    }


def _warn(home: Home, made: Offer, size: int) -> None:
    warn_if_impossible(home, made)
    if LEVELS.index(HIGHEST_LEVEL[home.site_kind]) < LEVELS.index(made.min_level):
        warn(f"the site {home.site.name} cannot reach level {made.min_level}, so it gets no key.")
    elif made.min_level != "centre":
        warn(
            "below level centre the account that submits the job can read the weights on the node."
        )
    if made.model.offered and made.model.offered.results == "items":
        runs = made.max_runs
        if runs is None or runs * made.max_reply_bytes >= size:
            warn(
                "all of the runs together may read more bytes of replies than the model has. If "
                "its server has a flaw, only max_runs and max_reply_bytes keep the weights in."
            )
