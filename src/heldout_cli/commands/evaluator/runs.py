"""The evaluator's commands for runs."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from heldout import scores
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.reasons import explain
from heldout_app import output_paths
from heldout_app.evaluator import dataset_checks, outbox, run_plan, waiting
from heldout_app.home.home import Home
from heldout_app.progress import warn
from heldout_cli.commands import PATH, json_option
from heldout_cli.commands.evaluator.shards import run_shards, shards_option
from heldout_cli.output import progress, text
from heldout_cli.output.run_text import report_run
from heldout_control.interface import RunStatus

_RUN = click.IntRange(1, 2**53 - 1)
bundle_option = click.option(
    "--bundle", "output", type=PATH, help="Where to write the bundle.  [default: run-N.zip]"
)


@click.command("run")
@click.argument("plan", type=PATH)
@bundle_option
@shards_option
@json_option
def run_command(plan: Path, output: Path | None, shards: int | None, as_json: bool) -> int:
    """Run a plan, wait for its record, and write its bundle.

    With --shards, --bundle names a folder, which is PLAN-shards by default. Given again, the
    command runs only the shards that have not succeeded.
    """
    home = Home()
    if shards:
        return run_shards(home, plan, shards, output or Path(f"{plan.stem}-shards"), as_json)
    output_paths.check_bundle_output(output or Path("run.zip"))
    return report_run(wait_for_result(home, _submit(home, plan), output), as_json)


@click.command("submit")
@click.argument("plan", type=PATH)
@json_option
def submit_command(plan: Path, as_json: bool) -> int:
    """Sign a plan and queue it, without waiting for the run."""
    home = Home()
    number = _submit(home, plan)
    with _leaving(number), progress.shown() as report:
        waiting.until_queued(home, number, report)
        try:
            run = waiting.status(home, number)
        except OSError as error:
            raise InputError(
                f"the plan is run {number}, so do not submit it again. Then: {error}\n"
                f"Pick it up with `heldout wait {number}`."
            ) from None
    _show(home, run, as_json)
    return 3 if run.outcome in ("refused", "failed") else 0


def _submit(home: Home, plan: Path) -> int:
    try:
        with progress.shown() as report:
            return run_plan.submit(home, plan, report)
    except KeyboardInterrupt:
        warn("stopped. Give the same command again, and it goes on from here.")
        raise


@click.command("status")
@click.argument("run", type=_RUN)
@json_option
def status_command(run: int, as_json: bool) -> None:
    """Say where a run stands, and what it waits for."""
    home = Home()
    dataset_checks.follow_or_warn(home)
    _show(home, waiting.status(home, run), as_json)


def _show(home: Home, run: RunStatus, as_json: bool) -> None:
    (described,) = waiting.describe(home, [run])
    if as_json:
        text.print_json(described)
        return
    lines = [f"plan: {run.name}; dataset: {run.dataset}"]
    if run.job:
        lines.append(f"job: {run.job.id}" + (f" on {run.job.node}" if run.job.node else ""))
    if run.report:
        lines.append(f"courier, {run.courier_silent_seconds} s ago: {run.report.doing}")
    if run.reason:
        lines.append(f"reason: {explain(run.reason, run.detail)}")
    lines = [f"  {printable(line)}" for line in lines] + text.metrics(run.metrics)
    click.echo("\n".join([f"Run {run.run}: {waiting.words(run)}", *lines, *described["notes"]]))


@click.command("list")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@click.option("--before", type=_RUN, metavar="RUN", help="Only runs with a lower number.")
@json_option
def list_command(limit: int, before: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    home = Home()
    dataset_checks.follow_or_warn(home)
    runs: list[RunStatus] = []
    while len(runs) < limit and (page := home.view.runs(before, min(50, limit - len(runs)))):
        runs, before = runs + page, page[-1].run
    described = waiting.describe(home, runs)
    if as_json:
        text.print_json({"runs": described})
        return
    rows = [
        (run.run, run.name, run.dataset, waiting.words(run), scores.one_line(run.metrics, 80))
        for run in runs
    ]
    heads = ("RUN", "PLAN", "DATASET", "STATE", "SCORE")
    none = "There are no runs" + (
        " of your offers." if home.is_providers else ". See `heldout submit`."
    )
    click.echo(text.table(heads, rows) if rows else none)
    if any(run["needs_broker"] for run in described):
        click.echo("Some of these need your broker: keep `heldout broker` running.")


@click.command("fetch")
@click.argument("run", type=_RUN)
@bundle_option
@json_option
def fetch_command(run: int, output: Path | None, as_json: bool) -> int:
    """Write the bundle of a run that has ended, once it verifies."""
    home, output = Home(), output or Path(f"run-{run}.zip")
    output_paths.check_bundle_output(output)
    _require_record(home, run)
    return report_run(run_plan.fetch(home, run, output), as_json)


@click.command("logs")
@click.argument("run", type=_RUN)
def logs_command(run: int) -> None:
    """Print the logs of a run that has ended. They may quote your held-out data.

    A provider gets what their model wrote while it started.
    """
    home = Home()
    _require_record(home, run)
    result, logs = run_plan.logs(home, run)
    decoded = {name: log.decode(errors="replace") for name, log in logs.items()}
    lines = list(text.logs(decoded)) or [f"Run {run} left no log: {result.message}."]
    click.echo("\n".join(lines))


def _require_record(home: Home, run: int) -> None:
    dataset_checks.follow_or_warn(home)
    if (found := waiting.status(home, run)).state != "recorded":
        raise InputError(
            f"run {run} has no record yet: it is {waiting.words(found)}. Use `heldout wait {run}`."
        )


@click.command("wait")
@click.argument("run", type=_RUN)
@bundle_option
@json_option
def wait_command(run: int, output: Path | None, as_json: bool) -> int:
    """Pick up a run, wait for its record, and write its bundle."""
    output_paths.check_bundle_output(output or Path(f"run-{run}.zip"))
    return report_run(wait_for_result(Home(), run, output), as_json)


@click.command("cancel")
@click.argument("run", type=_RUN)
@bundle_option
@click.option("--no-wait", is_flag=True, help="Do not wait for the record.")
@json_option
def cancel_command(run: int, output: Path | None, no_wait: bool, as_json: bool) -> None:
    """End a run. It is wiped and recorded like any other."""
    home = Home()
    home.require_evaluator(f"To refuse the run, use `heldout approve {run} --decline`.")
    if not no_wait:
        output_paths.check_bundle_output(output or Path(f"run-{run}.zip"))
    if home.joined and (plan := outbox.plan_of(home, run)):
        home.broker.withdraw(plan)
    dataset_checks.follow(home)
    stopping = home.view.cancel(run)
    if no_wait:
        _show(home, stopping, as_json)
    else:
        report_run(wait_for_result(home, run, output), as_json)


def wait_for_result(home: Home, number: int, output: Path | None) -> run_plan.RunResult:
    """Show a run's progress until it has a record, then write and verify its bundle."""
    with _leaving(number), progress.shown() as report:
        return run_plan.collect(home, number, output or Path(f"run-{number}.zip"), report)


@contextmanager
def _leaving(number: int) -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        click.echo(
            f"heldout: run {number} goes on. Pick it up with `heldout wait {number}`, "
            f"or end it with `heldout cancel {number}`. A job waits ten minutes for its key.",
            err=True,
        )
        raise
