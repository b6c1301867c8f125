"""The commands for running a plan again, and for comparing two runs."""

from collections.abc import Iterator
from pathlib import Path

import click

from heldout.formats.base import printable
from heldout_cli import auditor, comparison, text
from heldout_cli.commands import PATH, json_option


@click.command("replay")
@click.argument("bundle", type=PATH)
@click.option(
    "--bundle", "output", type=PATH, help="Where to write the new one.  [default: run-N.zip]"
)
@json_option
def replay_command(bundle: Path, output: Path | None, as_json: bool) -> int:
    """Run a bundle's pinned plan again, as a new run. It spends a key release."""
    from heldout_cli import evaluator, progress, replaying  # `compare` needs no control plane
    from heldout_cli.commands.running import follow, report_run
    from heldout_cli.home import Home

    home = Home()
    if output and output.resolve() == bundle.resolve():
        raise click.UsageError("The new bundle would replace the old one. Choose another --bundle.")
    evaluator.check_bundle_output(output or Path("run.zip"))
    with progress.shown() as report:
        number = replaying.submit(home, bundle, report)
    return report_run(follow(home, number, output), as_json)


@click.command("compare")
@click.argument("first", type=PATH)
@click.argument("second", type=PATH)
@click.option("--trust", type=PATH, help="A trust file.  [default: the home's]")
@json_option
def compare_command(first: Path, second: Path, trust: Path | None, as_json: bool) -> int:
    """Verify two runs on one dataset. Status 0 if their metrics agree, and 3 if not."""
    if trust is None:
        from heldout_cli.home import Home

        trust = Home().path / "trust.toml"
    found = comparison.compare(first, second, auditor.read_trust(trust))
    if as_json:
        text.print_json(found.to_json())
    else:
        click.echo("\n".join(_lines(found)))
    return 0 if found.agree else 3


def _lines(found: comparison.Comparison) -> Iterator[str]:
    first, second = found.runs
    yield f"Runs {first} and {second} {'agree' if found.agree else 'DO NOT agree'}."
    for run, outcome in zip(found.runs, found.outcomes, strict=True):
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
    yield "What differed:"
    for layer, names in found.differences.items():
        yield f"  {layer}: {printable(', '.join(names)) or 'nothing that the bundles record'}"
    yield "The kernel was the host's, not the image's. Reproduced does not mean correct."
