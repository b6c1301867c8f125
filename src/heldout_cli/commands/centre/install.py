"""`heldout site render`, `package`, `microvm`, `install`, `verify` and `uninstall`."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_app.centre import centre_file, centre_render, node_package
from heldout_app.output_paths import check_folder_output
from heldout_cli.commands import PATH
from heldout_node.install import PREFIX, replacing
from heldout_node.setup import changes, integrity

_root = click.option("--root", type=PATH, default="/", help="A node image's root folder.")
_dry_run = click.option("--dry-run", is_flag=True, help="List the changes, and make none.")
base_image_option = click.option(
    "--base-image",
    type=PATH,
    help="The SIF on which nodes run heldout's own code.  [default: built here, on Debian]",
)


@click.command("render")
@click.argument("site_file", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="A new folder, or an earlier one.")
@click.option("--code", is_flag=True, help="Add the node code, a Python, and `node` to install.")
@base_image_option
def render_command(site_file: Path, output: Path, code: bool, base_image: Path | None) -> None:
    """Write the centre's files from SITE_FILE, for review."""
    if base_image and not code:
        raise InputError("the base image goes into the node code. Add --code.")
    for name in centre_render.write(centre_file.load(site_file), output, code, base_image):
        click.echo(output / name)


@click.command("package")
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
@base_image_option
def package_command(output: Path, base_image: Path | None) -> None:
    """Build the node's code as a deb and an rpm, with an SBOM, and print its release digest."""
    built = node_package.build(output, base_image)
    click.echo("\n".join([*map(str, built.files), f"node release: {built.release}"]))


@click.command("microvm")
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
def microvm_command(output: Path) -> None:
    """Gather QEMU and a kernel from Debian's packages, for nodes that run microVMs."""
    from heldout_images import microvm

    check_folder_output(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output.resolve()) as staged:
        shutil.copytree(microvm.site_tools(), staged)
    click.echo(f"Made {output}. Copy it to the nodes, and name it as node.microvm_tools.")


@click.command("verify")
@click.argument("folder", type=PATH, default=PREFIX)
@click.option("--release", metavar="DIGEST", help="Require this release digest.")
def verify_command(folder: Path, release: str | None) -> None:
    """Check every file of a node's install, or of the one in FOLDER."""
    click.echo(integrity.verify(folder, release))


@click.command("install")
@click.argument("source", type=PATH)
@_root
@_dry_run
def install_command(source: Path, root: Path, dry_run: bool) -> None:
    """As root: set up this node, or an image. slurm.conf is left alone.

    SOURCE is a site file, or a folder from `render`. One without code uses the installed package.
    """
    centre = None if source.is_dir() else centre_file.load(source)
    if os.geteuid() != 0:
        raise InputError("this needs root, which alone can read a node's tables. Use sudo.")
    changes.Target(root)  # refuse before the slow part
    with tempfile.TemporaryDirectory(prefix="heldout-") as scratch:
        if centre:
            centre_render.write(centre, source := Path(scratch, "rendered"), code=True)
        changes.carry_out(changes.install(source, root), dry_run, click.echo)


@click.command("uninstall")
@_root
@_dry_run
def uninstall_command(root: Path, dry_run: bool) -> None:
    """As root: remove what `install` recorded, and the node's key."""
    changes.carry_out(changes.uninstall(root), dry_run, click.echo)
