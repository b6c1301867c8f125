"""`heldout site diff`."""

import json
from pathlib import Path

import click

from heldout.formats.base import printable
from heldout_app.auditor import bundle_checks, site_diff
from heldout_cli.commands import PATH, json_option
from heldout_cli.commands.auditor.verify import trust_option
from heldout_cli.output import text


@click.command("diff")
@click.argument("first", type=PATH)
@click.argument("second", type=PATH)
@trust_option
@json_option
def diff_command(first: Path, second: Path, trust: Path, as_json: bool) -> None:
    """Verify two bundles, and show how site policy, node and Slurm's configuration differ."""
    found = site_diff.differences(first, second, bundle_checks.read_trust(trust))
    if as_json:
        text.print_json({"differences": found})
        return
    for name, (before, after) in found.items():
        click.echo(printable(f"{name}: {json.dumps(before)} -> {json.dumps(after)}"))
    if not found:
        click.echo("The two runs show the same site policy, node settings and scheduler.")
