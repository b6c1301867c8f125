"""The auditor's commands."""

from pathlib import Path

import click

from heldout_cli import auditor, text
from heldout_cli.commands import PATH, json_option


@click.command("verify")
@click.argument("bundle", type=PATH)
@click.option("--trust", required=True, type=PATH, help="A trust file that you got separately.")
@json_option
def verify_command(bundle: Path, trust: Path, as_json: bool) -> int:
    """Check a bundle offline."""
    verdict = auditor.verify(bundle, auditor.read_trust(trust))
    if as_json:
        text.print_json(verdict.to_json())
    else:
        click.echo(text.verdict(verdict))
    return text.verdict_status(verdict)
