"""Seals a model under a fresh key, signs its terms, and sends the ciphertext to the site."""

import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from heldout import archive, files, sealing, statements
from heldout.config import config_files, offerfile, planfile
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats import plan as formats
from heldout.formats.offer import IMAGE, INPUTS, KERNEL, PROVIDER, START, Offer, Start
from heldout.formats.trust import TrustedKey
from heldout_app.evaluator import (
    artifacts,
    dataset_checks,
    pin_microvm,
    plaintext_guard,
    plan_version,
)
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.output_paths import check_output
from heldout_app.progress import Reporter
from heldout_app.provider import offer_terms


@dataclass(frozen=True)
class Made:
    offer: Offer
    ciphertext: Path  # in the home, from where it can be sent again


def offer(home: Home, source: Path, output: Path, report: Reporter) -> Made:
    """Seal the model that the file `source` describes, and write its signed offer to `output`."""
    made = make(home, offerfile.read(source), source.parent, output, report)
    offer_terms.warn_of_risks(home, made.offer)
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
    entries = _entries(home, typed.model, folder)
    terms = offer_terms.fields(home, typed.terms, folder, report)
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
