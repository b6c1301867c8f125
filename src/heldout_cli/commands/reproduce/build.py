"""The command that makes images."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from heldout import sif
from heldout.errors import InputError
from heldout_app import output_paths
from heldout_app.evaluator import plaintext_guard
from heldout_app.home.creation import default_path
from heldout_app.progress import warn
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import progress, text
from heldout_images import images

if TYPE_CHECKING:
    from heldout_app.reproduce.image_build.build import Failed
    from heldout_images.docker.registry import Reference

_SHOWN_LINES = 30


@click.command("build")
@click.argument("source", metavar="RECIPE|FOLDER|ARCHIVE|REFERENCE", type=click.Path())
@click.option("-o", "--output", required=True, type=PATH, help="The SIF to write.")
@click.option(
    "--requirements",
    type=PATH,
    help="For a folder: a pip requirements file. pip runs as you, in no sandbox.",
)
@click.option("--again", is_flag=True, help="Run the set-up even if its image is in the store.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 10**6),
    default=7200,
    show_default=True,
    help="Most time for the set-up.",
)
@json_option
def build_command(
    source: str, output: Path, requirements: Path | None, again: bool, seconds: int, as_json: bool
) -> int:
    """Build an image from a recipe.toml, or from a folder with an executable `run`.

    Or convert a Docker or OCI archive, or a reference like docker://REGISTRY/NAME:TAG.
    The SIF keeps its entry point, environment and working folder.

    Exit status 3: the recipe's set-up failed.
    """
    from heldout_app.reproduce.image_build import build
    from heldout_images.docker import archive, registry

    what, in_registry = Path(source), source.startswith(registry.SCHEME)
    facts: dict[str, object]
    if in_registry or archive.is_archive(what):
        if requirements:
            raise InputError("--requirements is for a folder. A converted image gains no packages.")
        digest, origin = _convert(registry.parse(source) if in_registry else what, output)
        facts = {"digest": digest, "cached": False, "origin": origin}
        line = f"Built {output} from {origin.get('pulled', what)}, image ID {origin['image_id']}"
    elif what.is_dir() or not (what.is_file() or what.suffix == ".toml"):
        facts = {"digest": _build_folder(what, output, requirements), "cached": False}
        line = f"Built {output}"
    elif requirements:
        raise InputError("--requirements is for a folder. Run pip in the recipe's set-up script.")
    else:
        with progress.shown() as report:
            result = build.build(
                default_path(), what, output, seconds=seconds, again=again, report=report
            )
        if isinstance(result, build.Failed):
            _show_failure(result, as_json)
            return 3
        facts = vars(result) | {"stored": str(result.stored)}
        how = "Took from the store" if result.cached else "Built"
        line = f"{how} {output}, sha256 {result.digest}"
    if as_json:
        text.print_json({"outcome": "built", "image": str(output), **facts})
    else:
        click.echo(line)
    return 0


def _convert(source: "Path | Reference", output: Path) -> tuple[str, dict[str, str]]:
    """Return the SIF's digest, and its record of where it came from."""
    from heldout_images.docker.convert import convert

    if isinstance(source, Path):
        plaintext_guard.keep_out(default_path(), source)
    output_paths.check_replaceable(output, sif.is_sif, "a SIF", "-o")
    with progress.shown() as report:
        converted = convert(source, output, report)
    for note in converted.notes:
        warn(f"{note}.")
    return sif.digest_of(output), converted.origin


def _build_folder(folder: Path, output: Path, requirements: Path | None) -> str:
    home = default_path()
    if (folder / "recipe.toml").is_file() and not (folder / "run").exists():
        raise InputError(f"{folder} has no `run`. For its recipe, name {folder}/recipe.toml.")
    plaintext_guard.keep_out(home, folder)
    if output.is_file():
        output_paths.check_replaceable(output, sif.is_sif, "a SIF", "-o")
    if requirements:
        warn("pip runs package code as you, in no sandbox. A recipe's set-up has one.")
    with progress.shown() as report:
        report(f"building {output.name}", None)
        images.build(folder, output, requirements=requirements)
    digest = sif.digest_of(output)
    if home.is_dir():
        plaintext_guard.remember_image(home, output, digest, folder.resolve().rglob("*"))
    return digest


def _show_failure(result: "Failed", as_json: bool) -> None:
    failure = result.failure
    requests = failure.network["requests"]
    refused = sorted({str(r["destination"]) for r in requests if r["verdict"] == "refused"})
    if as_json:
        facts = failure.model_dump(include={"key", "status", "output"})
        text.print_json(
            {"outcome": "failed", **facts, "refused": refused, "stored": str(result.stored)}
        )
        return
    how = "ran out of time" if failure.status is None else f"failed with status {failure.status}"
    click.echo(f"The set-up {how}. Its output ends:")
    for line in failure.output.splitlines()[-_SHOWN_LINES:]:
        click.echo("  " + "".join(c if c.isprintable() else " " for c in line[:1000]))
    if refused:
        click.echo(f"Refused, as not in the recipe's network: {', '.join(refused)}")
    click.echo(f"No image was made. The finding is kept in {result.stored}")
