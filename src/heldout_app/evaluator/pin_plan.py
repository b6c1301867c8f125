"""Turns a typed plan into the one that is signed: every file pinned, every default explicit."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import heldout_node
from heldout import archive, validation
from heldout.config import config_files, pinned_env, planfile
from heldout.crypto import age
from heldout.errors import InputError
from heldout.formats import plan as formats
from heldout.formats.base import printable
from heldout.formats.plan import PUBLIC_INPUT
from heldout.statements import Signed
from heldout_app.evaluator import (
    artifacts,
    dataset_checks,
    lm_eval_routes,
    memory_fit,
    named_offer,
    outbox,
    pin_microvm,
    plaintext_guard,
    plan_version,
    sealing,
)
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control.interface import NotFound
from heldout_images import images, readers
from heldout_node import harness as builtin
from heldout_node.harness.dataset import Files

_OUR_CODE = Path(heldout_node.__file__).parent  # with the folders `relay` and `harness`
_Served = planfile.Model | planfile.OfferedModel


@dataclass(frozen=True)
class Resolved:
    plan: formats.Plan  # its sequence number is given when it is signed
    terms: formats.Terms
    sources: list[artifacts.Source]
    items: builtin.Checked | None  # what the built-in harness will find
    releases: int
    offer: named_offer.Named | None = None


def resolve(
    home: Home, typed: planfile.PlanFile, folder: Path, report: Reporter, shards: int = 1
) -> Resolved:
    """`shards` is the number of runs over which the items will be split."""
    home.require_evaluator()
    keep_secrets_out(home.path, typed, folder)
    dataset_checks.follow(home)
    pins = _Pins(home, folder, typed, report)
    harness, public = typed.harness, typed.dataset.public if typed.dataset else None
    if public:
        _check_public(folder / public)
        harness = harness.model_copy(update={"inputs": harness.inputs | {PUBLIC_INPUT: public}})
    # Before anything is hashed, which for real weights takes minutes.
    given = [name for part in typed.parts() for name in (part.image, *part.inputs.values())]
    least = sum(artifacts.size(folder / name) for name in (*given, public, typed.sealed) if name)
    memory_fit.check(home, typed.resources, least, typed.sandbox)
    offer = next((named_offer.read(home, folder / path) for path in typed.offers()), None)
    model = [pins.model(typed.model, offer)] if typed.model else []
    limits = offer.limits(typed.limits) if offer else typed.limits
    harness_part = pins.harness(harness)
    relay = pins.relay()
    further: list[formats.AnyPart] = []
    for name, typed_service in typed.services.items():
        service = pins.service(name, typed_service, offer)
        further += [service, relay.model_copy(update={"name": service.relay})]
    further += [pins.sandbox(typed.sandbox)] if typed.sandbox else []
    expected = _validation(typed.validation, folder)
    sealed = folder / typed.sealed if typed.sealed else sealing.placeholder(home)
    (terms, releases), items = pins.dataset(sealed), None
    if terms.body.key_holder == "evaluator":
        dataset_checks.check_confirmed(home)
    try:
        settings = typed.builtin_settings(offer.offer if offer else None)
    except ValueError as error:
        raise InputError(f"[harness.builtin] does not fit the offered model: {error}.") from None

    def data() -> Files:
        return _public_files(folder / public) if public else _sealed_files(home, terms, sealed)

    if model:
        lm_eval_routes.check(harness, model[0].routes, folder, data)
    if settings:
        env = harness_part.env | {"HELDOUT_BUILTIN": json.dumps(settings)}
        harness_part = harness_part.model_copy(update={"env": env})
        report("checking the table", None)
        try:
            items = builtin.check(settings, data(), limits.calls, limits.out_bytes, shards)
        except ValueError as error:
            named = folder / public if public else sealed
            raise InputError(f"the built-in harness cannot use {named}: {error}") from None
        harness_part = pins.with_readers(harness_part, items.libraries)
    plan = formats.Plan(
        version=pins.version,
        name=typed.name,
        nonce="0" * 32,
        sequence=1,
        site=home.site.name,
        sealed=[
            formats.SealedInput(
                name=formats.DATA,
                terms=terms.digest,
                ciphertext=terms.body.ciphertext,
                extent=terms.body.data,
            ),
            *([offer.sealed] if offer else []),
        ],
        recipient=age.recipient_of(home.results_identity),
        containers=[*model, relay, harness_part, *further],
        metrics=typed.metrics,
        limits=limits,
        resources=typed.resources,
        ambient=pinned_env.pinned(typed.seed, typed.resources.cpus, typed.ambient),
        address_randomisation=typed.address_randomisation,
        validation=expected,
        claims=typed.claims,
    )
    plan_version.check_readable(home, plan)
    outbox.check_signable(plan)
    pages = plan.data.files * os.sysconf("SC_PAGE_SIZE")
    sealed_model = plan.offer.extent.size if plan.offer else 0
    needed = pages + sealed_model + sum(source.memory for source in pins.sources)
    memory_fit.check(home, plan.resources, needed, typed.sandbox)
    if machine := plan.tested.microvm:
        memory_fit.check_guest(
            machine, plan.resources.memory or memory_fit.node_memory(home), needed
        )
    # An embedded home may have made the offer at another of its sites, such as the simulator.
    if offer and (own := dataset_checks.ciphertext_path(home, offer.offer)).exists():
        pins.sources.append(artifacts.kept(own))
    return Resolved(plan, terms.body, pins.sources, items, releases, offer)


def keep_secrets_out(home: Path, typed: planfile.PlanFile, folder: Path) -> None:
    for name in typed.paths():
        if name != typed.sealed:
            plaintext_guard.keep_out(home, folder / name)


def _check_public(path: Path) -> None:
    if not path.exists():
        raise InputError(f"the public data {path} does not exist. Check the plan's path.")
    if path.is_file() and _is_sealed(path):
        raise InputError(f"{path} is sealed. Name it as [dataset] sealed, not as public.")


def _is_sealed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(age.MAGIC)) == age.MAGIC


def _validation(typed: planfile.Validation, folder: Path) -> formats.Validation:
    def schema(name: str) -> str:
        text = config_files.read_text(folder / name, "JSON Schema")
        try:
            return validation.checked_schema(text)
        except ValueError as error:
            raise InputError(f"the JSON Schema {folder / name} needs correcting: {error}") from None

    expected = {
        name: formats.Expected(json_schema=f.json_schema and schema(f.json_schema), ranges=f.ranges)
        for name, f in typed.files.items()
    }
    return formats.Validation(files=expected, relations=typed.relations)


def _public_files(path: Path) -> Files:
    for entry in archive.scan_image(path):
        if entry.path and not entry.is_dir:
            with entry.path.open("rb") as file:
                yield entry.name, file


def _sealed_files(home: Home, terms: Signed[formats.Terms], sealed: Path) -> Files:
    """The data as the node will see it, read here and in memory."""
    key = home.broker.data_key(terms.digest)
    if key is None:
        raise InputError(f"this home's broker holds no key for {sealed}. Seal the data again.")
    limits = archive.Limits(terms.body.data.size, terms.body.data.files)
    with sealed.open("rb") as file:
        yield from archive.members(age.Decryptor(key, file.read).read, limits)


class _Pins:
    def __init__(self, home: Home, folder: Path, plan: planfile.PlanFile, report: Reporter) -> None:
        self._resources, self._sealed = plan.resources, plan.sealed
        self._home, self._folder, self._report = home, folder, report
        self._simulated = home.site.slurm is None
        self._notes = home.path / "digests"
        self.version = plan_version.choose(home)
        self.sources: list[artifacts.Source] = []

    def model(self, typed: _Served, offer: named_offer.Named | None) -> formats.Model:
        return formats.Model(**self._served("model", typed, offer), role="model")

    def service(
        self,
        name: str,
        typed: planfile.Service | planfile.OfferedService,
        offer: named_offer.Named | None,
    ) -> formats.Service:
        self._need_version_2("a service")
        fields = self._served(planfile.container_of(name), typed, offer)
        return formats.Service(**fields, role="service", gpus=typed.gpus)

    def sandbox(self, typed: planfile.Sandbox) -> formats.Sandbox:
        self._need_version_2("a sandbox")
        fields = self._part(formats.SANDBOX, typed, typed.image)
        return formats.Sandbox(**fields, role="sandbox", limits=typed.limits())

    def _served(self, name: str, typed: _Served, offer: named_offer.Named | None) -> dict[str, Any]:
        if isinstance(typed, planfile.OfferedModel):
            assert offer
            self._need_version_2("an offer")
            return {k: v for k, v in offer.offer.model if k != "role"} | {"name": name}
        return self._part(name, typed, typed.image) | {
            "routes": typed.admitted(),
            "ready": typed.readiness(),
            "port": typed.port,
            "startup_seconds": typed.startup_seconds,
        }

    def _need_version_2(self, what: str) -> None:
        if self.version == 1:
            raise InputError(
                f"{what} needs a plan of version 2, and the nodes of {self._home.site.name} read "
                "version 1. Ask the operator to have them upgraded. Nothing was queued."
            )

    def harness(self, typed: planfile.Harness) -> formats.Harness:
        fields = self._part("harness", typed, typed.image)
        return formats.Harness(**fields, role="harness", network=typed.network, allow=typed.allow)

    def with_readers(self, harness: formats.Harness, formats_read: list[str]) -> formats.Harness:
        """The built-in harness, with the libraries for these formats as further inputs."""
        found = {
            name: artifacts.packed(
                readers.folder(name), f"the {name} reader", self._report, self.version
            )
            for name in formats_read
        }
        self.sources += found.values()
        blobs = {name: source.blob() for name, source in found.items()}
        return harness.model_copy(update={"inputs": harness.inputs | blobs})

    def relay(self) -> formats.Relay:
        return formats.Relay(**self._part("relay", planfile.Part(), None), role="relay")

    def _part(self, role: str, typed: planfile.Part, image_path: str | None) -> dict[str, Any]:
        """The fields that all containers have. Without an image, the code is heldout's own."""
        what, report, version = f"the {role}'s image", self._report, self.version
        # From version 2 our code travels as a folder, whose digest anybody can recognise.
        as_folder = self._simulated or (image_path is None and version > 1)
        if image_path is not None:
            path = self._folder / image_path
        else:
            path = _OUR_CODE / role if as_folder else images.cached_build(_OUR_CODE / role)
        needs_run = not typed.command and role != formats.SANDBOX
        image = artifacts.image(
            path, what, report, version, self._notes, folders=as_folder, needs_run=needs_run
        )
        inputs = {
            name: artifacts.packed(
                self._folder / given, f"the {role}'s input '{name}'", report, version, self._notes
            )
            for name, given in typed.inputs.items()
        }
        self.sources += [image, *inputs.values()]
        named = image_path is not None and version > 1
        own = [s for name, s in inputs.items() if (role, name) != ("harness", PUBLIC_INPUT)]
        return {
            "name": role,
            "label": typed.label or (_label([image, *own]) if named else None),
            "image": image.blob(),
            "command": typed.command,
            "workdir": typed.workdir,
            "env": typed.env,
            "inputs": {name: source.blob() for name, source in inputs.items()},
            "microvm": self._microvm(typed, path) if isinstance(typed, planfile.Isolated) else None,
        }

    def _microvm(self, typed: planfile.Isolated, image: Path) -> formats.MicroVm | None:
        if typed.isolation == "microvm":
            self._need_version_2("a microVM")
        sealed = self._sealed if isinstance(typed, planfile.Harness) else None
        data = artifacts.size(self._folder / sealed) if sealed else 0
        found = pin_microvm.pin(typed, image, self._folder, self._resources, self._report, data)
        self.sources += [found[1]] if found else []
        return found[0] if found else None

    def dataset(self, path: Path) -> tuple[Signed[formats.Terms], int]:
        source = artifacts.file(path, "the sealed dataset", self._report, self._notes)
        try:
            found = dataset_checks.checked(self._home, source.digest)
        except NotFound:
            if source.digest in dataset_checks.own(self._home):
                raise InputError(
                    f"the control plane does not know {path}: was it restored from a backup? "
                    f"Register it again with `heldout resume {path} --releases N`."
                ) from None
            if not _is_sealed(path):
                raise InputError(
                    f"{path} is not sealed. Seal the data with `heldout seal`."
                ) from None
            raise InputError(
                f"the ciphertext {path} has a digest that no registered dataset has: it was "
                "changed after sealing, or sealed in another home. Restore it, or seal again."
            ) from None
        self.sources.append(source)
        return found


def _label(sources: list[artifacts.Source]) -> str | None:
    """The default label: the names of the image and of its inputs."""
    names = (Path(os.path.abspath(source.path)).name for source in sources)
    return printable(" + ".join(names), 200) or None
