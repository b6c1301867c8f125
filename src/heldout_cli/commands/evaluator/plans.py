"""The evaluator's commands for getting a plan right before anything is spent."""

import signal
from importlib import resources
from pathlib import Path

import click

from heldout import files
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_app import output_paths
from heldout_app.evaluator import rehearsal, run_plan, sharding
from heldout_app.home.home import Home
from heldout_cli.commands import PATH
from heldout_cli.commands.evaluator.shards import cost, shards_option
from heldout_cli.output import progress, text


@click.command("new")
@click.argument("plan", type=PATH, default="plan.toml")
def new_command(plan: Path) -> None:
    """Write a commented plan to start from."""
    output_paths.check_output(plan)
    if plan.exists():
        raise InputError(f"{plan} exists. Name another file.")
    files.write(plan, resources.files("heldout_cli").joinpath("plan-template.toml").read_bytes())
    click.echo(f"Wrote {plan}. Edit it, then try `heldout rehearse {plan} --data SAMPLE`.")


@click.command("check")
@click.argument("plan", type=PATH)
@shards_option
def check_command(plan: Path, shards: int | None) -> None:
    """Find a plan's mistakes without queueing anything."""
    with progress.shown() as report:
        sharded = sharding.Sharded(Home(), plan, shards, None, report) if shards else None
        resolved = sharded.resolved if sharded else run_plan.check(Home(), plan, report)
    terms, checked = resolved.terms, resolved.plan
    lines = [f"{plan} can run at site {checked.site}."]
    lines += [f"  data: {resolved.items.summary}"] if resolved.items else []
    alone = "no model: the harness runs alone"
    lines.append(f"  routes: {', '.join(checked.model.routes)}" if checked.model else f"  {alone}")
    lines += [
        f"  {part.name}: {part.label}" for part in (*checked.services, checked.sandbox) if part
    ]
    lines.append(f"  metrics: {', '.join(checked.metrics)}")
    lines += [f"  claims: {', '.join(checked.claims)}"] if checked.claims else []
    spent = f"key releases used: {resolved.releases} of {terms.max_runs or 'any number'}"
    lines.append(f"  {'no sealed data' if checked.public else spent}")
    lines += [f"  {cost(sharded)}"] if sharded else []
    click.echo("\n".join(lines))


@click.command("rehearse")
@click.argument("plan", type=PATH)
@click.option("--data", type=PATH, help="Unsealed sample data, in place of the sealed data.")
@click.option("-o", "--output", type=PATH, help="A new folder in which to keep /out and the logs.")
def rehearse_command(plan: Path, data: Path | None, output: Path | None) -> int:
    """Run a plan on sample data in the simulator and show every log. It spends no key release.

    A provider tries an offer before sealing it, with a plan whose model.offer is the OFFER.toml.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress.shown() as report:
        done = rehearsal.rehearse(plan, data, output, report)
    for line in text.logs(done.logs):
        click.echo(line)
    result = done.result
    lines = [f"Rehearsal: {result.outcome}. Nothing was recorded."]
    lines += [f"  reason: {result.reason}: {result.message}"] if result.reason else []
    lines += [*text.metrics(result.metrics), *text.warnings(result.warnings)]
    lines += [*text.claims(result.claims), *text.calls(result.calls, result.error_replies)]
    lines += [f"  /out: {printable(', '.join(done.artifacts), 300)}"] if done.artifacts else []
    lines += ["  The simulator has no GPU, so the model ran without."] * done.without_gpus
    if done.offered:
        lines.append("  The offer's evaluators, sites, level and host settings were not tried.")
        lines.append("  In a real run you can read the model's log only until it has started.")
    click.echo("\n".join(lines))
    return 3 if result.reason else 0
