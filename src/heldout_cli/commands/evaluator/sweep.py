"""The command for running several models, parameters or seeds of one plan."""

import signal
from pathlib import Path

import click

from heldout_app.progress import warn
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import progress, sweep_text, text


@click.command("sweep")
@click.argument("file", type=PATH)
@click.option(
    "-o", "--output", required=True, type=PATH, help="A new folder, or one to go on with."
)
@click.option("--dry-run", is_flag=True, help="Check every variant and count the releases only.")
@json_option
def sweep_command(file: Path, output: Path, dry_run: bool, as_json: bool) -> int:
    """Run several models, parameters or seeds of one plan, and rank them.

    Variants share a rank unless a paired test on their items tells them apart.
    Each is a run of its own, and spends a key release. FILE is TOML:

    \b
      plan = "plan.toml"
      seeds = [0, 1, 2]
      metric = "accuracy"
      better = "higher"
      [models.small]
      image = "small.sif"
      [models.large]
      image = "large.sif"
      [parameters.model]
      TEMPERATURE = ["0", "0.7"]
    """
    from heldout_app.evaluator.sweep import grid, report, running
    from heldout_app.home.home import Home

    sweep_file, home = grid.Grid(file), Home()
    with progress.shown() as say:
        sweep = running.Sweep(home, sweep_file, output, say)
    cost = (
        f"Runs: {len(sweep.listed.cells)}, of which {sweep.done} are done. "
        f"Key releases to spend: {sweep.releases}; used: {sweep.used} of "
        f"{sweep.allowed or 'any number'}."
    )
    releases = {"releases": {"needed": sweep.releases, "used": sweep.used, "most": sweep.allowed}}
    if dry_run:
        if as_json:
            text.print_json(
                {"variants": list(sweep_file.variants), "seeds": sweep_file.seeds} | releases
            )
        else:
            seeds = ", ".join(map(str, sweep_file.seeds))
            listed = [f"  {label}" for label in sweep_file.variants]
            click.echo("\n".join([f"These can run, each with seeds {seeds}:", *listed, cost]))
        return 0
    click.echo(cost, err=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress.shown() as say:
            found = report.result(home, sweep.listed, sweep.run(say))
    except KeyboardInterrupt:
        warn("stopped. Give the same command again: it goes on, and repeats no run.")
        raise
    report.write(found, output)
    if as_json:
        text.print_json(found.to_json() | releases | {"folder": str(output)})
    else:
        click.echo("\n".join(sweep_text.lines(found)))
        click.echo(f"The bundles, runs.csv, ranking.csv and plot.svg are in {output}.")
    return 3 if found.failed else 0
