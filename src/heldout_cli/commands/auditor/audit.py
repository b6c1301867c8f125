"""The commands for a dataset's whole history."""

import sys
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_app.auditor import bundle_checks, ledger_audit
from heldout_app.output_paths import check_output
from heldout_cli.commands import PATH, json_option
from heldout_cli.commands.auditor.verify import trust_option
from heldout_cli.output import history_text


@click.command("ledger")
@click.option("-o", "--output", required=True, type=PATH, help="The export to write.")
@click.option("--dataset", metavar="FILE|DIGEST", help="Only this sealed dataset, or offer.")
@click.option(
    "--head", is_flag=True, help="End at the latest checkpoint, even if fewer witnesses signed it."
)
def ledger_command(output: Path, dataset: str | None, head: bool) -> None:
    """Export the ledger for `heldout audit`. It shows the datasets that this home may see."""
    from heldout_app.home.home import Home
    from heldout_app.provider import broker_keys

    check_output(output)
    if bundle_checks.is_export(output):
        raise InputError(
            f"{output} is an earlier export, which may be the only proof of a fork. Choose "
            "another -o, and give this one to `heldout audit` as --checkpoint."
        )
    if output.exists() and not (output.is_file() and not output.stat().st_size):
        raise InputError(f"{output} exists and is not an export. Choose another -o.")
    ciphertext = None if dataset is None else bundle_checks.ciphertext_of(dataset)
    home = Home()
    home.view.write_ledger(ciphertext, output, head=head)
    broker_keys.adopt_from_export(home, output)
    click.echo(f"Wrote {output}. Check it with `heldout audit {output} --trust TRUST`.")


@click.command("audit")
@click.argument("export", required=False, type=PATH)
@trust_option
@click.option(
    "--bundle",
    "bundles",
    multiple=True,
    type=PATH,
    help="Find this run, or this folder of shards, in it. May be repeated.",
)
@click.option(
    "--checkpoint",
    "checkpoints",
    multiple=True,
    type=PATH,
    help="Require that it extends this checkpoint, bundle or earlier export. May be repeated.",
)
@click.option(
    "--dataset", metavar="FILE|DIGEST", help="Require this dataset or offer, and audit it alone."
)
@click.option(
    "--max-releases",
    type=click.IntRange(0),
    metavar="N",
    help="Require that no dataset's key was released more than N times.",
)
@json_option
def audit_command(
    export: Path | None,
    trust: Path,
    bundles: tuple[Path, ...],
    checkpoints: tuple[Path, ...],
    dataset: str | None,
    max_releases: int | None,
    as_json: bool,
) -> int:
    """Check an exported ledger offline: every run of its datasets, and that none is hidden."""
    found = ledger_audit.audit(
        export,
        bundle_checks.read_trust(trust),
        bundles=bundles,
        checkpoints=checkpoints,
        dataset=None if dataset is None else bundle_checks.ciphertext_of(dataset),
        max_releases=max_releases,
    )
    if as_json:
        sys.stdout.writelines(found.json_pieces())
        click.echo()
    else:
        sys.stdout.writelines(f"{line}\n" for line in history_text.lines(found))
    return 0 if found.verified else 4
