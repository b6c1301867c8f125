"""The command that publishes a ledger's scores."""

from pathlib import Path

import click

from heldout import scores
from heldout.formats.base import printable
from heldout_app.auditor import bundle_checks, leaderboard
from heldout_cli.commands import PATH
from heldout_cli.commands.auditor.verify import trust_option


@click.command("leaderboard")
@click.argument("export", type=PATH)
@click.argument("bundles", nargs=-1, type=PATH)
@trust_option
@click.option("-o", "--output", required=True, type=PATH, help="The folder of the site.")
@click.option("--metric", metavar="NAME", help="Rank by this.  [default: accuracy, or the first]")
@click.option(
    "--better",
    type=click.Choice(["higher", "lower"]),
    help="Which scores win.  [default: lower for errors and losses]",
)
@click.option("--check", is_flag=True, help="Write nothing, and require that the page is the same.")
def leaderboard_command(
    export: Path,
    bundles: tuple[Path, ...],
    trust: Path,
    output: Path,
    metric: str | None,
    better: str | None,
    check: bool,
) -> None:
    """Audit an export, verify its bundles, and write a static site that ranks the models.

    BUNDLES are files or folders, and must cover every run that succeeded.
    """
    made = leaderboard.build(export, bundles, bundle_checks.read_trust(trust), metric, better)
    (leaderboard.check if check else leaderboard.write)(made, output)
    for each in made.standings:
        for board in each.boards:
            click.echo(f"{printable(each.dataset.name)}, by {printable(board.metric)}:")
            for row in board.rows:
                score = scores.in_words(row.first.verdict.metrics)[board.metric]
                notes = [f"level {row.first.verdict.level}", *["tied"] * bool(row.tied_with)]
                notes += [caution.label for caution in row.first.verdict.cautions]
                click.echo(f"  {row.rank}. {row.first.name}: {score}; {'; '.join(notes)}")
    index = output / leaderboard.INDEX
    click.echo(f"VERIFIED: {index} is what its evidence gives." if check else f"Wrote {index}")
