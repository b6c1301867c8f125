"""The operator's commands."""

import click

from heldout_cli import home


@click.command("init")
def init_command() -> None:
    """Make a control plane in $HELDOUT_HOME, with the simulator as its site."""
    path = home.default_path()
    if home.create(path):
        click.echo(f"Made a home in {path}. Give auditors its trust.toml; keep the rest private.")
    else:
        click.echo(f"{path} is a home already. Nothing was changed.")
