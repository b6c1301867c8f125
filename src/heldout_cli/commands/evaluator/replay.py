"""The commands for running a plan again, and for comparing two runs."""

from pathlib import Path
from typing import Literal

import click

from heldout.formats.trust import Trust
from heldout_app import output_paths
from heldout_app.auditor import bundle_checks, comparison
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import comparison_text, sweep_text, text


@click.command("replay")
@click.argument("bundle", type=PATH)
@click.option(
    "--bundle", "output", type=PATH, help="Where to write the new one.  [default: run-N.zip]"
)
@json_option
def replay_command(bundle: Path, output: Path | None, as_json: bool) -> int:
    """Run a bundle's pinned plan again, as a new run. It spends a key release."""
    from heldout_app.evaluator import replay  # `compare` needs no control plane
    from heldout_app.home.home import Home
    from heldout_cli.commands.evaluator.runs import wait_for_result
    from heldout_cli.output import progress
    from heldout_cli.output.run_text import report_run

    home = Home()
    if output and output.resolve() == bundle.resolve():
        raise click.UsageError("The new bundle would replace the old one. Choose another --bundle.")
    output_paths.check_bundle_output(output or Path("run.zip"))
    with progress.shown() as report:
        number = replay.submit(home, bundle, report)
    return report_run(wait_for_result(home, number, output), as_json)


@click.command("compare")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="FIRST SECOND")
@click.option(
    "--trust",
    multiple=True,
    type=PATH,
    help="A trust file. Repeat it for runs from several homes.  [default: the home's]",
)
@click.option("--paired", is_flag=True, help="Test SECOND minus FIRST, item by item.")
@click.option("--ranking", is_flag=True, help="Take two lists of bundles: A1 A2... B1 B2...")
@click.option(
    "--metric",
    help="The metric to rank by or to test.  [default: the sweep's, or the only one; "
    "with --paired, accuracy or else the first]",
)
@click.option(
    "--better",
    type=click.Choice(["higher", "lower"]),
    help="Which scores rank first.  [default: the sweep's, or higher]",
)
@json_option
def compare_command(
    paths: tuple[Path, ...],
    trust: tuple[Path, ...],
    paired: bool,
    ranking: bool,
    metric: str | None,
    better: Literal["higher", "lower"] | None,
    as_json: bool,
) -> int:
    """Verify two runs on one dataset. Status 0 if their metrics agree, and 3 if not.

    With --paired, test whether one model is better than the other on the same items. That reads
    the sealed results, so it needs the evaluator's home. The status is 0 whatever the test finds.

    Given two folders from `heldout sweep`, or --ranking, status 0 means that the ranking held.
    """
    sweeps = len(paths) == 2 and any(path.is_dir() for path in paths)
    if len(paths) % 2 or (len(paths) > 2 and not ranking):
        raise click.UsageError("Name two bundles, two sweeps, or --ranking and two equal lists.")
    if paired and sweeps:
        raise click.UsageError(
            "--paired takes two bundles, and no folder. Of sharded runs, it can compare only one "
            "shard-N.zip with the other run's shard of that number."
        )
    if paired and (ranking or better):
        raise click.UsageError("--paired takes two bundles, and neither --ranking nor --better.")
    if (metric or better) and not (sweeps or ranking or paired):
        raise click.UsageError(
            "--metric and --better are for two sweeps, or for --ranking. --paired takes --metric."
        )
    if not trust:
        from heldout_app.home.home import Home

        trust = (Home().path / "trust.toml",)
    trusts = {str(path): bundle_checks.read_trust(path) for path in trust}
    if paired:
        _compare_items(paths, trusts, metric, as_json)
        return 0
    if sweeps or ranking:
        from heldout_app.evaluator.sweep import held

        order = (held.of_sweeps if sweeps else held.of_bundles)(paths, trusts, metric, better)
        good, result = order.held, order.to_json()
        lines = [*sweep_text.held_lines(order), comparison_text.REPLAY_LIMITS]
    else:
        found = comparison.compare(paths[0], paths[1], trusts)
        good, result, lines = found.agree, found.to_json(), list(comparison_text.lines(found))
    if as_json:
        text.print_json(result)
    else:
        click.echo("\n".join(lines))
    return 0 if good else 3


def _compare_items(
    paths: tuple[Path, ...], trusts: dict[str, Trust], metric: str | None, as_json: bool
) -> None:
    from heldout_app.evaluator.paired import runs
    from heldout_app.home.home import Home

    opened = runs.opened(paths[0], paths[1], trusts)
    found = runs.compare(Home(), opened, metric)
    if as_json:
        text.print_json(found.to_json())
    else:
        click.echo("\n".join(comparison_text.paired_lines(found, opened)))
