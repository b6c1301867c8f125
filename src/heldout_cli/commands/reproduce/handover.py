"""The commands for handing plans on to a second reviewer."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from heldout.formats.base import printable
from heldout_cli.commands import PATH
from heldout_cli.output import progress

if TYPE_CHECKING:
    from heldout_app.reproduce.handover.manifest import Manifest
    from heldout_app.reproduce.handover.unpacking import Imported


@click.command("export")
@click.argument("plans", nargs=-1, required=True, type=PATH, metavar="PLAN...")
@click.option("-o", "--output", required=True, type=PATH, help="The zip to write.")
@click.option(
    "--bundle", "bundles", multiple=True, type=PATH, help="A run to compare with. Repeatable."
)
def export_command(plans: tuple[Path, ...], output: Path, bundles: tuple[Path, ...]) -> int:
    """Pack plans with their images and public inputs, for somebody else to run offline."""
    from heldout_app.home.home import Home
    from heldout_app.reproduce.handover import packing

    with progress.shown() as report:
        listed = packing.export(Home(), plans, bundles, output, report)
    click.echo(f"Wrote {output}: {_counted(listed)}.")
    for name in listed.left_out:
        click.echo(f"Left out the sealed data {Path(name).name}: its plans cannot run without it.")
    return 0


@click.command("import")
@click.argument("export", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The folder to make.")
def import_command(export: Path, output: Path) -> int:
    """Check and unpack a hand-over, and say how to run it again. It runs and trusts nothing."""
    from heldout_app.reproduce.handover import unpacking

    with progress.shown() as report:
        found = unpacking.unpack(export, output, report)
    click.echo(f"Made {output}: {_counted(found.manifest)}. Each file has its listed digest.")
    click.echo("\n".join([*_notes(found, output), *_steps(found, output)]))
    if not all(plan.harness.isolation == "microvm" for plan in found.plans.values()):
        click.echo("The kernel is the host's, not the image's. ", nl=False)
    click.echo("Reproduced does not mean correct.")
    return 0


def _counted(listed: "Manifest") -> str:
    counts = {"plan": len(listed.plans), "bundle": len(listed.bundles), "file": len(listed.files)}
    words = [f"1 {word}" if count == 1 else f"{count:,} {word}s" for word, count in counts.items()]
    return f"{words[0]} and {words[1]}, in {words[2]}"


def _notes(found: "Imported", folder: Path) -> Iterator[str]:
    if found.about:
        yield "How the images were built, in their own words:"
        yield from (f"  {folder / name}" for name in found.about)
    if found.images and not shutil.which("unsquashfs"):
        yield "The simulator opens images with unsquashfs. To run offline, install squashfs-tools."
    for name, plan in found.plans.items():
        if plan.sealed:
            yield (
                f"{name} needs sealed data, which no export holds. "
                f"Seal your own copy as {folder / plan.sealed}."
            )
        if plan.harness.allow or plan.harness.network != "none":
            asked = ", ".join(plan.harness.allow) or "all that the node reaches"
            yield f"{name} asks for the network: {printable(asked)}."


def _steps(found: "Imported", folder: Path) -> Iterator[str]:
    from heldout_app.home import creation
    from heldout_app.reproduce.handover.manifest import TRUST

    def command(*words: object) -> str:
        paths = (f"./{w}" if isinstance(w, Path) and str(w)[0] == "-" else str(w) for w in words)
        return f"  heldout {shlex.join(paths)}"

    home = creation.default_path()
    again = {name: folder / f"{Path(name).stem}-again.zip" for name in found.plans}
    yield "An export is not signed, so read the plans first. To run them:"
    if not creation.exists(home):
        yield command("init")
    for name, bundle in again.items():
        yield command("run", folder / name, "--bundle", bundle)
    if found.manifest.bundles:
        yield (
            "The enclosed trust file is only the exporter's word, and was not added to yours. "
            "Confirm its keys with them, then compare:"
        )
        yield command("trust", "--trust", folder / TRUST, "show")
    trusts = ("--trust", folder / TRUST, "--trust", home / "trust.toml")
    for run in found.manifest.bundles:
        for name in (name for name, plan in found.plans.items() if plan.name == run.plan):
            yield command("compare", folder / run.path, again[name], *trusts)
