"""The evaluator's commands for runs."""

import shlex
import signal
from pathlib import Path

import click

from heldout import bundle
from heldout.formats.base import ROLES, printable
from heldout.formats.record import Member
from heldout_cli import evaluator, progress, text
from heldout_cli.commands import PATH, json_option
from heldout_cli.home import Home

bundle_option = click.option(
    "--bundle", "output", type=PATH, help="Where to write the bundle.  [default: run-N.zip]"
)


@click.command("run")
@click.argument("plan", type=PATH)
@bundle_option
@json_option
def run_command(plan: Path, output: Path | None, as_json: bool) -> int:
    """Run a plan, wait for its record, and write its bundle."""
    home = Home()
    evaluator.check_bundle_output(output or Path("run.zip"))
    with progress.shown() as report:
        number = evaluator.submit(home, plan, report)
    return report_run(follow(home, number, output), as_json)


@click.command("wait")
@click.argument("run", type=int)
@bundle_option
@json_option
def wait_command(run: int, output: Path | None, as_json: bool) -> int:
    """Pick up a run, wait for its record, and write its bundle."""
    evaluator.check_bundle_output(output or Path("run.zip"))
    return report_run(follow(Home(), run, output), as_json)


@click.command("cancel")
@click.argument("run", type=int)
@bundle_option
@json_option
def cancel_command(run: int, output: Path | None, as_json: bool) -> None:
    """End a run. It is wiped and recorded like any other."""
    home = Home()
    evaluator.check_bundle_output(output or Path("run.zip"))
    home.desk.cancel(run)
    report_run(follow(home, run, output), as_json)


def follow(home: Home, number: int, output: Path | None) -> evaluator.RunResult:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress.shown() as report:
            return evaluator.collect(home, number, output or Path(f"run-{number}.zip"), report)
    except KeyboardInterrupt:
        click.echo(
            f"heldout: run {number} goes on. Pick it up with `heldout wait {number}`, "
            f"or end it with `heldout cancel {number}`.",
            err=True,
        )
        raise


def report_run(result: evaluator.RunResult, as_json: bool) -> int:
    if as_json:
        text.print_json(result.to_json())
    else:
        level = f", at level {result.level}" if result.level else ""
        lines = [f"Run {result.run}: {result.outcome}{level}", *text.metrics(result.metrics)]
        click.echo("\n".join([*lines, *text.calls(result.calls), f"  bundle: {result.bundle}"]))
    if result.reason:
        click.echo(explain_failure(result), err=True)
    return 3 if result.reason else 0


def explain_failure(result: evaluator.RunResult) -> str:
    lines = [f"heldout: run {result.run} {result.outcome} ({result.reason}): {result.message}."]
    members = bundle.read(result.bundle)
    log = members.content.get(Member.START_LOG, b"").decode(errors="replace").splitlines()
    if log and result.reason in ("model-exited", "model-never-listened"):
        lines += ["The model's last words:", *(f"  {printable(line, 300)}" for line in log[-10:])]
    if result.outcome == "failed" and Member.RESULTS in members.digests:
        command = f"heldout open {shlex.quote(str(result.bundle))} -o FOLDER"
        part = next((r for r in ROLES if str(result.reason).startswith(r)), "runner")
        lines.append(
            f"The logs are sealed to you: run `{command}` and read FOLDER/logs/{part}.log."
        )
    return "\n".join(lines)
