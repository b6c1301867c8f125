"""The evaluator's commands for sealing data, and for opening and disclosing results."""

from pathlib import Path
from typing import Any, get_args

import click

from heldout.errors import InputError
from heldout.formats.base import LEVELS, PROPERTIES, SiteKind
from heldout.formats.items import MOST_DISCLOSED
from heldout.formats.plan import Allowance, KeyHolder
from heldout_app.evaluator import disclosing, run_plan, sealing
from heldout_app.home.home import Home
from heldout_app.trust import hardware
from heldout_cli.commands import PATH, digest
from heldout_cli.output import progress


@click.command("seal")
@click.argument("path", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The sealed file to write.")
@click.option("--max-runs", type=click.IntRange(1), help="Most key releases.  [default: no limit]")
@click.option(
    "--max-bits",
    type=click.IntRange(1),
    help="Most bits that the public score of a run, or of a set of shards, may carry.",
)
@click.option(
    "--min-level",
    type=click.Choice(LEVELS),
    help="Lowest level.  [default: the site's; centre for a key that you hold]",
)
@click.option(
    "--allow",
    multiple=True,
    type=click.Choice(get_args(Allowance)),
    help="A risk that the terms accept. May be repeated.",
)
@click.option(
    "--site-kind",
    "site_kinds",
    multiple=True,
    type=click.Choice(get_args(SiteKind)),
    help="Admit only this kind of site. May be repeated.",
)
@click.option(
    "--key-holder",
    type=click.Choice(get_args(KeyHolder)),
    default="operator",
    show_default=True,
    help="Whose broker releases the key. An evaluator's never leaves this home.",
)
@click.option(
    "--require",
    multiple=True,
    type=click.Choice(PROPERTIES),
    help="A property without which no key is released. May be repeated.",
)
@click.option(
    "--endorsement-key",
    "pins",
    multiple=True,
    metavar="DIGEST|FILE",
    help="Release only to this TPM, or those that a trust file pins. May be repeated.",
)
@click.option(
    "--node-release",
    "node_releases",
    multiple=True,
    type=digest,
    metavar="DIGEST",
    help="Release only to nodes whose code has this release digest. May be repeated.",
)
def seal_command(path: Path, output: Path, pins: tuple[str, ...], **terms: Any) -> None:
    """Encrypt a file or folder under a fresh key, and register its terms."""
    terms["endorsement_keys"] = [key for pin in pins for key in hardware.endorsement_keys(pin)]
    with progress.shown() as report:
        sealed = sealing.seal(Home(), path, output, report, **terms)
    click.echo(f"Sealed {output} (sha256 {sealed.sha256})")
    click.echo(
        f"  minimum level: {sealed.min_level}; key releases: {sealed.max_runs or 'no limit'}"
    )
    if sealed.key_holder == "evaluator":
        click.echo("  Only this home holds the key. Runs need `heldout broker` or `heldout wait`.")


@click.command("open")
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A new folder.")
def open_command(bundle: Path, output: Path) -> None:
    """Open a bundle's sealed results: the harness's /out, and the logs."""
    run_plan.open_results(Home(), bundle, output)
    click.echo(f"Opened into {output / 'out'} and {output / 'logs'}. They may hold your data.")


@click.command("disclose")
@click.argument("bundle", type=PATH)
@click.option(
    "--item",
    "items",
    multiple=True,
    type=click.IntRange(1),
    metavar="N",
    help="Prove this item, counting from 1. May be repeated.",
)
@click.option(
    "--sample",
    type=click.IntRange(1, MOST_DISCLOSED),
    metavar="N",
    help="Prove the N items that --seed picks.",
)
@click.option("--seed", metavar="TEXT", help="The text that the auditor chose after the run.")
@click.option("-o", "--output", required=True, type=PATH, help="The JSON file to write.")
def disclose_command(
    bundle: Path, items: tuple[int, ...], sample: int | None, seed: str | None, output: Path
) -> None:
    """Prove the results of single items of a run, and show nothing of the others."""
    if bool(items) == bool(sample or seed) or bool(sample) != bool(seed):
        raise InputError("give either --item N, or both --sample N and --seed TEXT.")
    drawn = (sample, seed) if sample and seed else None
    count = disclosing.disclose(Home(), bundle, output, set(items), drawn)
    click.echo(f"Wrote {output}. Items in it: {count}. Its reader sees their inputs and labels.")
