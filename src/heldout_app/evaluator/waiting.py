"""Where a run stands, what it waits for, and waiting with it."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from heldout.errors import EvidenceError
from heldout.formats.base import printable
from heldout_app.evaluator import dataset_checks
from heldout_app.evaluator.broker_loop import BrokerLoop
from heldout_app.home.home import Home
from heldout_app.progress import Reporter, warn
from heldout_control.interface import AWAITS_APPROVAL, AWAITS_PROVIDER, SILENT_SECONDS, RunStatus

T = TypeVar("T")
_FASTEST, _SLOWEST = 0.5, 15  # seconds between two polls


def status(home: Home, number: int) -> RunStatus:
    found = home.view.status(number)
    if found.run != number:
        raise EvidenceError(f"asked for run {number}, the control plane showed run {found.run}.")
    return found


def pending_reason(run: RunStatus) -> str | None:
    return run.report.pending_reason if run.report and run.state == "queued" else None


def words(run: RunStatus) -> str:
    if run.outcome:
        return run.outcome + (f" ({run.reason})" if run.reason else "")
    why = pending_reason(run) or run.reason
    return printable(f"{run.state} ({why})" if why else run.state)


def _unheard(run: RunStatus) -> str | None:
    if run.courier_silent_seconds is None:
        return "no courier has been heard on this run"
    if run.courier_silent_seconds > SILENT_SECONDS:
        return f"no courier has been heard for {run.courier_silent_seconds // 60} min"
    return None


def describe(home: Home, runs: list[RunStatus]) -> list[dict[str, Any]]:
    """The control plane's unsigned word on each run, and what must happen next."""
    held = {t.digest for t in dataset_checks.own(home).values() if t.body.key_holder == "evaluator"}
    described = []
    for run in runs:
        ours = run.terms in held or home.is_providers
        needs = ours and run.state not in ("running", "stopping", "recorded")
        more = {"pending_reason": pending_reason(run), "needs_broker": needs}
        described.append(run.model_dump() | more | {"notes": _notes(home, run, needs)})
    return described


def _notes(home: Home, run: RunStatus, needs_broker: bool) -> list[str]:
    if run.state == "recorded":
        return [f"That is the control plane's word. `heldout fetch {run.run}` gets the proof."]
    wait, notes = f"`heldout wait {run.run}`", []
    doing = run.report.doing if run.report else ""
    if needs_broker:
        its_turn = run.state == "awaiting-key" and (AWAITS_PROVIDER in doing) == home.is_providers
        when = (
            "is waiting for" if its_turn else "may yet need" if home.is_providers else "will need"
        )
        notes.append(
            f"This run {when} your broker: keep `heldout broker` or {wait} running. "
            "A job waits ten minutes for its key."
        )
        if run.state == "admitted":
            notes.append("Its job is submitted only once your broker has been seen.")
    if unheard := _unheard(run):
        cure = "If that lasts, tell the operator." if home.joined else ""
        notes.append(f"{unheard.capitalize()}. {cure}".strip())
    if not home.joined:
        notes.append(
            f"Keep {wait} or `heldout courier` running: nothing else carries this run's key, "
            "and a job waits ten minutes for it."
        )
    return notes


def until_queued(home: Home, number: int, report: Reporter) -> None:
    """In an embedded home, nobody else may be there to submit the job."""
    if home.joined:
        return
    courier = home.courier(number)
    while home.view.status(number).state == "admitted" and (doing := courier.step()):
        report(f"run {number}: {doing}", None)
        if AWAITS_APPROVAL in doing:
            return
        time.sleep(0.05)


def until_recorded(home: Home, number: int, report: Reporter) -> None:
    if not home.joined:
        dataset_checks.follow(home)
        home.view.status(number)
        home.courier(number).follow(lambda doing: report(f"run {number}: {doing}", None))
        return
    broker_loop, last, since = BrokerLoop(home, warn), "", time.monotonic()

    def poll() -> RunStatus:
        broker_loop.step()
        return status(home, number)

    while (run := patiently(poll, warn)).state != "recorded":
        if run.state != last:
            last, since = run.state, time.monotonic()
        news = _unheard(run) or (run.report and run.report.doing)
        report(printable(f"run {number}: {words(run)}; {news}"), None)
        time.sleep(min(_SLOWEST, _FASTEST + (time.monotonic() - since) / 20))


def until_all_recorded(home: Home, numbers: Sequence[int], report: Reporter) -> None:
    """All at once, since each job waits only ten minutes for its key."""
    if home.joined:
        for number in numbers:  # the broker's loop serves them all meanwhile
            until_recorded(home, number, report)
    elif numbers:
        dataset_checks.follow(home)
        home.courier(*numbers).follow(lambda doing: report(f"shards: {doing}", None))


def patiently(ask: Callable[[], T], say: Callable[[str], None]) -> T:
    """Ask until the control plane answers, less and less often."""
    pause, failed = _FASTEST, False
    while True:
        try:
            answer = ask()
        except OSError as error:
            if not failed:
                say(printable(f"still trying: {error}"))
            pause, failed = min(2 * _SLOWEST, 2 * pause), True
            time.sleep(pause)
        else:
            if failed:
                say("the control plane answers again")
            return answer


def keep_doing(
    step: Callable[[], object],
    say: Callable[[str], None],
    seconds: float,
    fatal: type[EvidenceError],
) -> NoReturn:
    """Any other reply that cannot be trusted is told once, and asked for again."""
    fault = ""
    while True:
        try:
            patiently(step, say)
            fault = ""
        except fatal:
            raise
        except EvidenceError as error:
            if fault != (fault := str(error)):
                say(printable(f"the control plane's reply cannot be trusted: {error}"))
        time.sleep(seconds)
