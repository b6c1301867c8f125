"""`heldout site account`."""

from pathlib import Path

import click

from heldout_app.centre import account_site
from heldout_app.home.home import Home
from heldout_cli.commands import PATH
from heldout_cli.commands.centre.install import base_image_option
from heldout_cli.output import progress


@click.command("account")
@click.argument("folder", type=PATH)
@click.option("--name", required=True, help="The site's name, as verdicts will show it.")
@click.option("--partition", required=True, help="One that gives a job a whole node.")
@click.option("--apptainer", type=PATH, help="Its path on the compute nodes.  [default: on PATH]")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Such as --sbatch=--account=lab.")
@base_image_option
def account_command(
    folder: Path,
    name: str,
    partition: str,
    apptainer: Path | None,
    sbatch: tuple[str, ...],
    base_image: Path | None,
) -> None:
    """On a login node: run at level `operator` from this account, with no root.

    FOLDER is a new one that the compute nodes share. The home's site.toml is replaced.
    """
    home = Home()
    with progress.shown() as report:
        report("copying the node code", None)
        account_site.set_up(home, folder, name, partition, apptainer, list(sbatch), base_image)
    click.echo(f"This home's runs now go to partition {partition}, at level operator.")
    click.echo(f"Review {folder / 'policy.toml'}, then try `heldout demo`.")
