"""The provider's commands for offering a model and approving its runs."""

import sys
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_app.home.home import Home
from heldout_app.provider import approval, offering
from heldout_cli.commands import PATH
from heldout_cli.output import progress, text


@click.command("offer")
@click.argument("source", metavar="OFFER.toml", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The offer file to write.")
@click.option("--no-send", is_flag=True, help="Leave the ciphertext here, for `heldout send`.")
def offer_command(source: Path, output: Path, no_send: bool) -> None:
    """Seal a model under a fresh key, sign its terms, and send the ciphertext to the site."""
    home = Home()
    with progress.shown() as report:
        made = offering.offer(home, source, output, report)
        try:
            if not no_send:
                offering.send(home, made.ciphertext, report)
        except (OSError, InputError) as error:
            raise InputError(
                f"{output} is made, but its ciphertext did not reach the site: {error}\n"
                f"Send it with `heldout send {output}`."
            ) from None
    offer = made.offer
    click.echo(f"Offered {offer.name} as {output} (ciphertext sha256 {offer.ciphertext})")
    click.echo(f"  minimum level: {offer.min_level}; runs: {offer.max_runs or 'no limit'}")
    click.echo(f"  each run: {offer.max_calls} calls, and {offer.max_reply_bytes} bytes of replies")
    click.echo(f"  Give {output} to the evaluator. It holds no secret.")
    if home.joined:
        click.echo("  Only this home holds the key. Runs need `heldout broker`.")


@click.command("approve")
@click.argument("run", type=click.IntRange(1))
@click.option("--decline", is_flag=True, help="Refuse the plan instead.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def approve_command(run: int, decline: bool, yes: bool) -> None:
    """Show what a run's plan asks of your offer, and approve it."""
    home = Home()
    asked = approval.request(home, run)
    click.echo(f"Run {run} asks for:")
    for name, value in asked.asks.items():
        click.echo(text.wrapped(f"{name}: {value}", "  "))
    if not (decline or yes or (sys.stdin.isatty() and click.confirm("Approve it?", err=True))):
        raise InputError(f"run {run} is not approved yet. Give --yes, or --decline.")
    approval.answer(home, asked, approved=not decline)
    click.echo(f"{'Declined' if decline else 'Approved'} run {run}.")
