"""How one run ended, for its evaluator."""

import shlex
from pathlib import Path

import click

from heldout import bundle, statements
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_app.evaluator import run_plan
from heldout_app.home.home import Home
from heldout_cli.output import text


def report_run(result: run_plan.RunResult, as_json: bool) -> int:
    """Print how a run ended, and return the exit status."""
    if as_json:
        text.print_json(result.to_json())
        for line in text.warnings(result.warnings):
            click.echo(line, err=True)
    else:
        level = f", at level {result.level}" if result.level else ""
        lines = text.run_scores(f"Run {result.run}: {result.outcome}{level}", result.metrics)
        lines += text.warnings(result.warnings)
        lines += [*text.cautions(result.cautions), *text.claims(result.claims)]
        if result.public:
            lines.append(f"  {text.PUBLIC}")
        lines += [*text.calls(result.calls, result.error_replies), f"  bundle: {result.bundle}"]
        click.echo("\n".join([*lines, see_caveats(result.bundle, Home())]))
    if result.reason:
        click.echo(explain_failure(result), err=True)
    return 3 if result.reason else 0


def see_caveats(path: Path, home: Home) -> str:
    """Return one line with the command that lists what a run does not establish."""
    command = shlex.join(["heldout", "verify", str(path), "--trust", str(home.path / "trust.toml")])
    return f"For what this run does not establish, see: {command}"


def explain_failure(result: run_plan.RunResult) -> str:
    """Say why a run did not succeed, and where its logs are."""
    lines = [f"heldout: run {result.run} {result.outcome} ({result.reason}): {result.message}."]
    members = bundle.read(result.bundle)
    if Member.OFFER in members.content:
        return "\n".join([*lines, *_whose_logs(result, members)])
    log = members.content.get(Member.START_LOG, b"").decode(errors="replace").splitlines()
    if log and result.reason in ("model-exited", "model-never-listened"):
        lines += ["The model's last words:", *(f"  {printable(line, 300)}" for line in log[-10:])]
    if result.outcome == "failed" and Member.RESULTS in members.digests:
        lines.append(f"The logs are sealed to you. Read them with `heldout logs {result.run}`.")
    return "\n".join(lines)


def _whose_logs(result: run_plan.RunResult, members: bundle.Bundle) -> list[str]:
    """Say who can read the logs of a run on an offered model."""
    offered = statements.unverified(Plan, members.content[Member.PLAN]).offered
    command = f"`heldout logs {result.run}`"
    if result.outcome != "failed" or Member.RESULTS not in members.digests or not offered:
        return []
    if Member.REQUEST not in members.digests:
        return [f"The model's start-up log is sealed to its provider, who can run {command}."]
    if offered.results == "metrics":
        return ["The offer lets only metrics leave the node, so this run has no logs."]
    return [f"The evaluator can read the harness's log with {command}."]
