"""Judges what came of the trial run, which is the only thing that proves a level."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from heldout.formats.base import Level
from heldout_app.centre.site_check.findings import CENTRE, CLUSTER, Condition, Finding, Status

# One run that went well shows nothing about this.
_BEYOND_ONE_RUN = ("preemption",)


@dataclass(frozen=True)
class Outcome:
    """What came of a trial run, or why there was none."""

    level: Level  # that the run was to reach
    status: Status
    detail: str
    runner_ran: bool = False


def run_id(level: Level | None) -> str:
    """Name the check that proves this level."""
    return f"{level}-run"


def judge(found: list[Finding], outcomes: list[Outcome]) -> Iterator[Finding]:
    """Add the trial's findings. A run that succeeded settles what the facts left unknown."""
    proven = {outcome.level for outcome in outcomes if outcome.status == "passed"}
    for finding in found:
        open_question = finding.status == "unknown" and finding.id not in _BEYOND_ONE_RUN
        if open_question and proven.intersection(finding.levels):
            detail = f"the trial run succeeded, although: {finding.detail}"
            yield replace(finding, status="passed", detail=detail, blocks=())
        else:
            yield finding
    yield from map(_finding, outcomes)


def _finding(outcome: Outcome) -> Finding:
    # Both levels start containers with the same runner, so its failure counts against both.
    both = outcome.runner_ran or outcome.level == "operator"
    condition = Condition(
        run_id(outcome.level),
        "a trial run",
        "Only a whole run shows that containers start, and that the key broker accepts them.",
        "Mend what was found, and run `heldout site check --job` as the submitting account.",
        CLUSTER if both else CENTRE,
    )
    say = {"passed": condition.passed, "failed": condition.failed, "unknown": condition.unknown}
    return say[outcome.status](outcome.detail)
