"""The commands for an evaluator's datasets, a provider's offers, and their keys."""

import signal
import sys
from dataclasses import asdict
from pathlib import Path

import click

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_app.evaluator import dataset_checks, waiting
from heldout_app.evaluator.broker_loop import BrokerLoop
from heldout_app.home.home import Home
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import progress, text
from heldout_control.keys.broker import LedgerRewound


@click.command("send")
@click.argument("files", nargs=-1, required=True, type=PATH)
@click.option("--to", metavar="HOST[:SPOOL]", help="The centre, as ssh knows it.")
def send_command(files: tuple[Path, ...], to: str | None) -> None:
    """Copy sealed data or SIFs straight to the centre's spool, over ssh.

    Given an offer, send its ciphertext: over ssh, or without --to through the control plane.
    """
    from heldout_app.evaluator import direct_upload

    with progress.shown() as report:
        where, digests = direct_upload.send(Home(), list(files), to, report)
    for path, digest in zip(files, digests, strict=True):
        click.echo(f"{path} is at {printable(where)} (sha256 {digest})")


@click.command("broker")
@click.option(
    "--poll-seconds", type=click.FloatRange(0.2, 120), default=5, show_default=True, metavar="N"
)
def broker_command(poll_seconds: float) -> None:
    """Release the keys that you hold to runs whose evidence passes. It accepts no connection."""
    home = Home()
    if not home.joined:
        raise InputError("this home's control plane is its own broker. Run `heldout courier`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    say = text.say_with_time
    broker_loop = BrokerLoop(home, say)
    try:
        say(f"serving keys through {home.settings.url}")
        waiting.keep_doing(broker_loop.step, say, poll_seconds, LedgerRewound)
    except KeyboardInterrupt:
        say("stopped. A job that asks for your key now waits ten minutes, and then fails.")


@click.command("datasets")
@json_option
def datasets_command(as_json: bool) -> None:
    """List the datasets and offers that this home sealed."""
    found = dataset_checks.holdings(home := Home())
    if as_json:
        text.print_json({"datasets": [asdict(dataset) for dataset in found]})
        return
    shown = ("key_holder", "standing", "releases", "releases_known_here", "max_runs")
    rows = [(h.name, h.sha256[:16], *(getattr(h, name) for name in shown)) for h in found]
    heads = ("NAME", "SHA256", "KEY HOLDER", "STANDING", "RELEASES", "KNOWN HERE", "LIMIT")
    none = "offers. See `heldout offer`" if home.is_providers else "datasets. See `heldout seal`"
    click.echo(text.table(heads, rows) if rows else f"There are no {none}.")


@click.command("revoke")
@click.argument("dataset")
@click.option("--yes", is_flag=True, help="Do not ask.")
def revoke_command(dataset: str, yes: bool) -> None:
    """Destroy a key, for good. DATASET is a sealed file, its SHA-256, or an offer."""
    home = Home()
    with progress.shown() as report:
        terms = dataset_checks.find(home, dataset, report)
    question = f"Destroy the key of {terms.body.name}? It cannot be undone."
    if not (yes or (sys.stdin.isatty() and click.confirm(question, err=True))):
        raise InputError("nothing was revoked. It cannot be undone, so confirm it, or give --yes.")
    dataset_checks.revoke(home, terms)
    click.echo(f"Revoked {terms.body.name}. Its key is destroyed here; backups may still hold it.")
    if home.joined and terms.body.key_holder == "operator":
        click.echo("The operator was told to destroy its copy. That it did is the operator's word.")


@click.command("resume")
@click.argument("dataset", required=False)
@click.option("--releases", type=click.IntRange(0, 2**52), help="How often its key truly went out.")
def resume_command(dataset: str | None, releases: int | None) -> None:
    """Accept a restored ledger, and reopen DATASET: a sealed file, its SHA-256, or an offer."""
    if (dataset is None) != (releases is None):
        raise click.UsageError("Give a dataset with --releases N. See `heldout datasets`.")
    home = Home()
    if dataset is None or releases is None:
        rolled_back = dataset_checks.accept_ledger(home)
    else:
        with progress.shown() as report:
            terms = dataset_checks.find(home, dataset, report)
        rolled_back = dataset_checks.resume(home, terms, releases)
        click.echo(f"{terms.body.name} is open, with {releases} releases spent.")
    if rolled_back:
        click.echo(f"Accepted the restored ledger. The evidence is in {home.path / 'rewinds'}.")
    else:
        click.echo("The ledger extends all that this home has accepted of it.")
