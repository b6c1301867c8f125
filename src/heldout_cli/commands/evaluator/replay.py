"""The commands for running a plan again, and for comparing two runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import click

from heldout.formats.base import printable
from heldout_app import output_paths
from heldout_app.auditor import bundle_checks, comparison
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import sweep_text, text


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
    from heldout_cli.commands.evaluator.runs import report_run, wait_for_result
    from heldout_cli.output import progress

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
@click.option("--ranking", is_flag=True, help="Take two lists of bundles: A1 A2... B1 B2...")
@click.option("--metric", help="The metric to rank by.  [default: the sweep's, or the only one]")
@click.option(
    "--better",
    type=click.Choice(["higher", "lower"]),
    help="Which scores rank first.  [default: the sweep's, or higher]",
)
@json_option
def compare_command(
    paths: tuple[Path, ...],
    trust: tuple[Path, ...],
    ranking: bool,
    metric: str | None,
    better: Literal["higher", "lower"] | None,
    as_json: bool,
) -> int:
    """Verify two runs on one dataset. Status 0 if their metrics agree, and 3 if not.

    Given two folders from `heldout sweep`, or --ranking, status 0 means that the ranking held.
    """
    sweeps = len(paths) == 2 and any(path.is_dir() for path in paths)
    if len(paths) % 2 or (len(paths) > 2 and not ranking):
        raise click.UsageError("Name two bundles, two sweeps, or --ranking and two equal lists.")
    if (metric or better) and not (sweeps or ranking):
        raise click.UsageError("--metric and --better are for two sweeps, or for --ranking.")
    if not trust:
        from heldout_app.home.home import Home

        trust = (Home().path / "trust.toml",)
    trusts = {str(path): bundle_checks.read_trust(path) for path in trust}
    if sweeps or ranking:
        from heldout_app.evaluator.sweep import held

        order = (held.of_sweeps if sweeps else held.of_bundles)(paths, trusts, metric, better)
        good, result, lines = order.held, order.to_json(), sweep_text.held_lines(order)
    else:
        found = comparison.compare(paths[0], paths[1], trusts)
        good, result, lines = found.agree, found.to_json(), _lines(found)
    if as_json:
        text.print_json(result)
    else:
        limits = "The kernel was the host's, not the image's. Reproduced does not mean correct."
        click.echo("\n".join([*lines, limits]))
    return 0 if good else 3


def _lines(found: comparison.Comparison) -> Iterator[str]:
    first, second = found.runs
    if found.one_run:
        yield f"Both bundles are of ONE run, number {first}, so nothing was reproduced."
    else:
        yield f"Runs {first} and {second} {'agree' if found.agree else 'DO NOT agree'}."
    if found.public:
        yield f"  {text.PUBLIC}"
    for run, outcome, trusted in zip(found.runs, found.outcomes, found.trusted, strict=True):
        yield f"  Run {run} verified {trusted}."
        if outcome != "succeeded":
            yield f"  Run {run} has no metrics: its outcome is {outcome}."
    cpu = "another CPU" if "CPU" in found.differences["environment"] else "the same kind of CPU"
    for score in found.metrics:
        values = " and ".join(
            "none" if v is None else f"{v:.15g}" for v in (score.first, score.second)
        )
        words = "within" if score.agrees else f"outside, on {cpu}"
        words = "missing" if None in (score.first, score.second) else words
        yield f"  {printable(score.name)}: {values}, tolerance {score.tolerance:g}: {words}"
    for run, cautions in zip(found.runs, found.cautions, strict=True):
        if cautions:
            yield from (f"The cautions for run {run}:", *text.cautions(cautions))
    for run, claims in zip(found.runs, found.claims, strict=True):
        if claims:
            yield from (f"The claims that run {run} signed:", *text.claims(claims))
    yield "What differed:"
    for layer, names in found.differences.items():
        yield f"  {layer}: {printable(', '.join(names)) or 'nothing that the bundles record'}"
