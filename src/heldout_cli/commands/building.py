"""The command that makes images."""

from pathlib import Path

import click

from heldout_cli import plaintext, progress
from heldout_cli.commands import PATH
from heldout_cli.home import default_path
from heldout_control import images


@click.command("build")
@click.argument("folder", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The SIF to write.")
@click.option("--requirements", type=PATH, help="A pip requirements file to install in the image.")
def build_command(folder: Path, output: Path, requirements: Path | None) -> None:
    """Put a folder with an executable `run` on the base image."""
    plaintext.keep_out(default_path(), folder)
    with progress.shown() as report:
        report(f"building {output.name}", None)
        images.build(folder, output, requirements=requirements)
    click.echo(f"Built {output}")
