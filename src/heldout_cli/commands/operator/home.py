"""The operator's commands for making, backing up and restoring a home."""

from pathlib import Path

import click

from heldout.errors import InputError
from heldout_app.home import backup, home
from heldout_cli.commands import PATH


@click.command("init")
def init_command() -> None:
    """Make a control plane in $HELDOUT_HOME, with the simulator as its site."""
    path = home.default_path()
    if home.create(path):
        click.echo(f"Made a home in {path}. Give auditors its trust.toml; keep the rest private.")
    else:
        click.echo(f"{path} is a home already. Nothing was changed.")


@click.command("backup")
@click.option("-o", "--output", required=True, type=PATH, help="A new file, outside the home.")
def backup_command(output: Path) -> None:
    """Write an encrypted copy of the home. It may be in use meanwhile."""
    opened = home.Home()
    if output.exists() or output.resolve().is_relative_to(opened.path.resolve()):
        raise InputError(f"{output} exists, or lies in the home. Name a new file elsewhere.")
    backup.write(opened, output)
    click.echo(f"Wrote {output}. It opens only with the storage key, which it does not hold.")


@click.command("restore")
@click.argument("file", type=PATH)
@click.option("--storage-key", required=True, type=PATH, help="The old home's keys/storage.key.")
def restore_command(file: Path, storage_key: Path) -> None:
    """Make $HELDOUT_HOME anew from a backup."""
    restored = backup.restore(file, storage_key, home.default_path())
    click.echo(f"Restored {restored.path}. Revoke again any key or dataset revoked since then.")
    what = "offer" if restored.is_providers else "dataset"
    click.echo(f"Each {what} is suspended (frozen) until its owner runs `heldout resume`.")
    if not restored.joined:
        click.echo("Open runs are being stopped. No credential came back: invite everyone again.")
