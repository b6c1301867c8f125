"""`heldout site reference` and `revoke`: what a centre publishes of its nodes."""

import time
from datetime import UTC, datetime
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_app.centre import centre_file, revoked_nodes
from heldout_app.trust import hardware, trust_file
from heldout_cli.commands import PATH
from heldout_node.root.attest import EVENT_LOG
from heldout_node.setup import enrolment


@click.command("reference")
@click.argument("site")
@click.argument("log", type=PATH, default=EVENT_LOG)
@click.option("--name", default="known-good", show_default=True, help="What to call this boot.")
def reference_command(site: str, log: Path, name: str) -> None:
    """Print reference values for trust files, from the event LOG of a good node of SITE.

    Without LOG it reads this machine's, which needs root.
    """
    click.echo(trust_file.table(hardware.boot(site, name, log)), nl=False)


@click.command("revoke")
@click.argument("site_file", type=PATH)
@click.argument("nodes", nargs=-1, required=True)
@click.option("--key", type=PATH, required=True, help="The site's key.")
@click.option("-o", "--output", type=PATH, required=True, help="The list to make, or to add to.")
@click.option(
    "--since",
    type=click.DateTime(["%Y-%m-%d", "%Y-%m-%dT%H:%M"]),
    metavar="DATE[THH:MM]",
    help="In UTC. Runs that got their key earlier still count.  [default: now]",
)
def revoke_command(
    site_file: Path, nodes: tuple[str, ...], key: Path, output: Path, since: datetime | None
) -> None:
    """Add NODES to the site's signed list of revoked nodes.

    Give each one's certificate, or NAME=FINGERPRINT as `certify` printed them.
    """
    start = int(since.replace(tzinfo=UTC).timestamp() if since else time.time())
    if not 0 <= start <= time.time():
        raise InputError("--since must lie between 1970 and now.")
    site = centre_file.load(site_file).site
    for node in revoked_nodes.revoke(site, enrolment.read_key(key), nodes, start, output):
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(node.since))
        click.echo(f"{node.node}  {node.key}  revoked since {when}")
    click.echo(f"Publish {output}. Every party then runs `heldout trust import` on it.", err=True)
