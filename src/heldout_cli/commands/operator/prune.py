"""The command that frees room in the home and in the spool."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import click

from heldout.config import config_files
from heldout.encoding import size_in_words
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.operator import uploads
from heldout_app.operator.prune import Item, Pruner
from heldout_app.progress import warn
from heldout_cli.commands import json_option
from heldout_cli.output import text


@click.command("prune")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option(
    "--keep-hours",
    type=click.IntRange(1, 10**6),
    default=24,
    show_default=True,
    help="Keep what was written or asked for within this time.",
)
@json_option
def prune_command(dry_run: bool, keep_hours: int, as_json: bool) -> int:
    """Remove the uploads, unfinished transfers and run folders that nothing needs.

    Run it in the operator's home, or in a courier's for the spool alone. Runs may be open.
    """
    home = Home()
    _refuse_other_roles(home)
    quotas = uploads.read_quotas(home.path)
    pruned = Pruner(home, keep_hours * 3600, dry_run=dry_run).run()
    usage = [] if home.joined else _usage(home, quotas)
    freed = sum(item.bytes for item in pruned.removed)
    if as_json:
        text.print_json({"dry_run": dry_run, "bytes": freed, **asdict(pruned), "quotas": usage})
    else:
        verb = "Would remove" if dry_run else "Removed"
        for item in pruned.removed:
            click.echo(printable(f"{verb} {item.path} ({size_in_words(item.bytes)}): {item.why}."))
        click.echo(f"{verb} {_amount(pruned.removed)} in all.")
        _show_kept(pruned.kept)
        for row in usage:
            used, quota = size_in_words(row["used"]), size_in_words(row["quota"])
            click.echo(printable(f"{row['name']} uses {used} of a quota of {quota}."))
    for name in sorted(quotas.evaluator_gib.keys() - {row["name"] for row in usage}):
        warn(printable(f"{uploads.QUOTA_FILE} names '{name}', who has not joined. Check the name."))
    for problem in pruned.problems:
        click.echo(printable(f"heldout: {problem} Mend that, and prune again."), err=True)
    return 2 if pruned.problems else 0


def _refuse_other_roles(home: Home) -> None:
    if not home.joined:
        return
    credential = config_files.load(
        creation.Credential, home.path / creation.CREDENTIAL, "credential"
    )
    if credential.role != "courier":
        raise InputError(
            f"this home is joined to {home.settings.url}, where its uploads are kept. "
            "Ask the operator to run `heldout prune` there."
        )


def _usage(home: Home, quotas: uploads.Quotas) -> list[dict[str, Any]]:
    """Of the evaluators who have joined. The home's own uploads go straight to the spool."""
    own, folder = home.key("evaluator").public.id, home.folder("blobs")
    return [
        {"name": name, "used": uploads.used_by(key, folder), "quota": quotas.of(name)}
        for key, name in uploads.evaluator_names(home.trust).items()
        if key != own
    ]


def _amount(items: list[Item]) -> str:
    count = "1 item" if len(items) == 1 else f"{len(items)} items"
    return f"{count} ({size_in_words(sum(item.bytes for item in items))})"


def _show_kept(kept: list[Item]) -> None:
    by_reason = defaultdict(list)
    for item in kept:
        by_reason[item.why].append(item)
    for why, items in by_reason.items():
        click.echo(f"Kept {_amount(items)}: {why}.")
