"""The command that turns a verdict or an audit into files to pass on."""

import zipfile
from pathlib import Path

import click

from heldout.audit import History
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.report import page, table
from heldout.verdict.result import Verdict
from heldout.verdict.verifier import first_failed
from heldout_app.auditor import bundle_checks, ledger_audit
from heldout_cli.commands import PATH
from heldout_cli.commands.auditor.verify import trust_option
from heldout_cli.output import history_text, verdict_text


@click.command("report")
@click.argument("evidence", metavar="BUNDLE_OR_EXPORT", type=PATH)
@trust_option
@click.option(
    "-o", "--output", type=PATH, help="The HTML file. Without this or --csv: beside the input."
)
@click.option("--csv", type=PATH, help="A CSV file, with a row for each run.")
def report_command(evidence: Path, trust: Path, output: Path | None, csv: Path | None) -> int:
    """Verify a bundle or audit a ledger export, and write the result as HTML or CSV.

    The exit status is that of `verify` or `audit`.
    """
    trusted = bundle_checks.read_trust(trust)
    if not evidence.is_file():
        raise InputError(f"cannot read {evidence}: it is not a file. Check the path.")
    if not (output or csv):
        output = evidence.with_suffix(".html")
    if output and csv and output.resolve() == csv.resolve():
        raise InputError("-o and --csv name one file. Give each its own.")
    for path in filter(None, (output, csv)):
        _check_output(path)

    found: Verdict | History
    if _begins(evidence, b"{") and not zipfile.is_zipfile(evidence):
        found = ledger_audit.audit(evidence, trusted)
        status = 0 if found.verified else 4
        click.echo(_brief(found))
    else:
        found = bundle_checks.verify(evidence, trusted)
        status = verdict_text.status(found)
        click.echo(verdict_text.brief(found))
    if output:
        digest = bundle_checks.digest_of(str(evidence.absolute()))
        _write(output, page.render(found, page.Source(evidence.name, digest, trust.name)))
    if csv:
        _write(csv, table.render(found))
    return status


def _brief(found: History) -> str:
    if failed := first_failed(found.checks):
        return f"NOT VERIFIED: {failed.id}: {failed.detail}"
    return history_text.headline(found)


def _begins(path: Path, *starts: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(max(map(len, starts))).startswith(starts)


def _check_output(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}. Make it first.")
    if path.exists():
        empty = path.is_file() and not path.stat().st_size
        if not (empty or (path.is_file() and _begins(path, page.START, *table.STARTS))):
            raise InputError(f"{path} exists and is not a report. Choose another name.")


def _write(path: Path, data: bytes) -> None:
    path.write_bytes(data)  # `files.write` needs Unix
    click.echo(f"Wrote {printable(str(path))}")
