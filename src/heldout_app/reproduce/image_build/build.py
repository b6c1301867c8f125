"""From a recipe to a stored image, or to a finding."""

import hashlib
import json
import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout import files, sif
from heldout.config import config_files
from heldout.errors import InputError
from heldout_app import output_paths, progress
from heldout_app.evaluator import plaintext_guard
from heldout_app.home import creation
from heldout_app.reproduce.image_build import (
    bases,
    inventory,
    mirrors,
    recipe,
    root,
    sandbox,
    snapshot,
    source,
)
from heldout_app.reproduce.image_build.store import Failure, Store
from heldout_images import images, tools

_SETUP = ["/bin/sh", f"{mirrors.KIT}/build"]


@dataclass(frozen=True)
class Built:
    key: str
    digest: str
    stored: Path
    cached: bool


@dataclass(frozen=True)
class Failed:
    failure: Failure
    stored: Path


def build(
    home: Path,
    file: Path,
    output: Path,
    *,
    seconds: int,
    again: bool = False,
    report: progress.Reporter = progress.silent,
) -> Built | Failed:
    typed = recipe.read(file)
    output_paths.check_replaceable(output, sif.is_sif, "a SIF", "-o")
    sandbox.host_uids()  # refuses before any work is spent
    if typed.system and "@apt" not in typed.network:
        raise InputError(f'{file} lists system packages. Add "@apt" to its network.')
    folder = (file.parent / typed.source).resolve()
    report("reading the source", None)
    state, members = _source(typed, folder, [file.resolve(), output.parent.resolve() / output.name])
    script = _script(home, typed, file.parent.resolve(), folder)
    _keep_data_out(home, folder, members)
    access = mirrors.access(typed.network)
    for lent in access.lent.values():
        plaintext_guard.keep_out(home, Path(lent))
    trunk = bases.trunk(installers=bool(set(typed.network) & set(recipe.MIRRORS)))
    added = root.programs(typed, script)
    path = ":".join([f"{mirrors.KIT}/bin", *typed.path, tools.SYSTEM_PATH])
    env = access.env | {"PATH": path, "HELDOUT_BUILD": "1"}
    kit = added | {f"{mirrors.KIT}/{name}": content for name, content in access.files.items()}
    inputs = {
        "version": 1,
        "recipe": typed.model_dump(exclude={"source", "setup", *recipe.ISOLATION_KEYS}),
        "script": script,
        "source": state._asdict() | {"files": _digest({n: m[:2] for n, m in members.items()})},
        "base": sif.digest_of(trunk),
        "architecture": platform.machine(),
        "allowed": access.allowed,
        "tools": _digest([env, {n: hashlib.sha256(c).hexdigest() for n, c in kit.items()}]),
    }
    guest = None
    if typed.isolation == "microvm":
        if typed.microvm.kernel:
            plaintext_guard.keep_out(home, file.parent / typed.microvm.kernel)
        guest = snapshot.Builder(typed.microvm, file.parent, report)
        inputs["microvm"] = guest.machine.model_dump(exclude={"boot_seconds"})
    key = _digest(inputs)
    creation.make_folder(home)
    store = Store(home)
    with store.scratch(key) as scratch:
        found = None if again else store.find(key)
        if (image := found) is None:
            report("running the set-up", None)
            tree = scratch / "root"
            images.unpack(trunk, tree)
            root.furnish(tree, kit, folder, members)
            ended = (guest.run if guest else _run)(tree, _SETUP, seconds, env, access)
            if ended.status != 0:
                said = ended.output.decode(errors="backslashreplace")
                failure = Failure(
                    key=key, status=ended.status, output=said, recipe=inputs, network=ended.network
                )
                return Failed(failure, store.keep(failure))
            report("freezing the image", None)
            if not guest:
                root.settle(tree)
            installed = inventory.of(guest.records(scratch) if guest else tree)
            notes = {"inventory.cdx.json": installed, "recipe.json": inputs}
            notes["network.json"] = ended.network
            attached = {name: json.dumps(note).encode() for name, note in notes.items()}
            frozen = guest.freeze(scratch, attached) if guest else images.freeze(tree, attached)
            image = store.add(key, frozen)
    plaintext_guard.remember_image(home, image, image.stem, (folder / name for name in members))
    with image.open("rb") as stored, files.replacing(output) as copy:
        shutil.copyfileobj(stored, copy)
    return Built(key, image.stem, image, cached=found is not None)


def _run(
    tree: Path, command: list[str], seconds: int, env: Mapping[str, str], access: mirrors.Access
) -> sandbox.Ended:
    allowed, lent = access.allowed, access.lent
    return sandbox.run(
        tree, command, seconds=seconds, cwd=root.SOURCE, env=env, allowed=allowed, lent=lent
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _source(
    typed: recipe.Recipe, folder: Path, ours: list[Path]
) -> tuple[source.State, dict[str, source.Member]]:
    inside = [str(path.relative_to(folder)) for path in ours if path.is_relative_to(folder)]
    state, members = source.survey(folder, [*typed.exclude, *inside])
    pinned = source.State(typed.revision, typed.changes)
    if any(pinned) and state != pinned:
        raise InputError(
            f"the source {folder} is at {_words(state)}, but the recipe is for {_words(pinned)}. "
            "Put the source back, or run `heldout resolve` again."
        )
    return state, members


def _words(state: source.State) -> str:
    revision = f"revision {state.revision}" if state.revision else "no revision"
    return f"{revision} with {f'changes {state.changes}' if state.changes else 'no changes'}"


def _script(home: Path, typed: recipe.Recipe, beside: Path, folder: Path) -> str | None:
    if typed.setup is None:
        return None
    path = Path(os.path.realpath(beside / typed.setup))
    if not path.is_relative_to(beside) and not path.is_relative_to(folder):
        raise InputError(
            f"the set-up script {path} is neither beside the recipe nor in the source. Move it."
        )
    if path.exists() and not path.is_file():
        raise InputError(f"the set-up script {path} is not a file. Check the path.")
    _refuse_private(home, path)
    return config_files.read_text(path, "set-up script").replace("\r\n", "\n")


def _keep_data_out(home: Path, folder: Path, members: dict[str, source.Member]) -> None:
    try:
        _refuse_private(home, folder)
    except InputError:  # unless that part is excluded, or ignored by git
        for name in members:
            _refuse_private(home, folder / name)


def _refuse_private(home: Path, path: Path) -> None:
    if path.is_relative_to(home.resolve()):
        raise InputError(f"{path} is in the heldout home, with its keys. Keep the two apart.")
    plaintext_guard.keep_out(home, path)
