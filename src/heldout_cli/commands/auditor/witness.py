"""The witness's command."""

import shlex
import signal

import click

from heldout_app.evaluator import waiting
from heldout_app.home.home import Home
from heldout_app.trust import trust_file
from heldout_cli.output import text


@click.command("witness")
@click.option("--entry", is_flag=True, help="Print this witness's trust entry, and cosign nothing.")
@click.option("--follow", is_flag=True, help="Go on until stopped.")
@click.option(
    "--poll-seconds", type=click.FloatRange(0.2, 3600), default=5, show_default=True, metavar="N"
)
def witness_command(entry: bool, follow: bool, poll_seconds: float) -> None:
    """Cosign the ledger's checkpoint, if it extends the last one that this home saw.

    Run it in a home that joined with an auditor's code. A fork or a rollback ends it with status 4.
    """
    from heldout_app.auditor.witness import (
        Inconsistent,
        Witness,  # httpx is slow to import
    )

    witness = Witness(Home())
    if entry:
        command = ["heldout", "trust", "add", "witness", witness.entry.name, witness.entry.key]
        click.echo(f"# {shlex.join(command)}{trust_file.table(witness.entry)}", nl=False)
        return
    if not follow:
        tree, signed = witness.round()
        click.echo(
            f"{'Cosigned' if signed else 'Nothing new:'} {tree.origin} at {tree.size} events."
        )
        return

    say = text.say_with_time

    def cosign() -> None:
        tree, signed = witness.round()
        if signed:
            say(f"cosigned {tree.origin} at {tree.size} events")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        say(f"witnessing as {witness.entry.name}")
        waiting.keep_doing(cosign, say, poll_seconds, Inconsistent)
    except KeyboardInterrupt:
        say("stopped")
