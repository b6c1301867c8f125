"""Compares the times that different parties signed for one run."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import combinations

from heldout.verdict.chain import Evidence
from heldout.verdict.ledger_proof import Log

SKEW_SECONDS = 600  # by which honest clocks may differ
_AFTER_THE_RELEASE = ("released", "recorded", "model-recorded")
_LONG_WAIT_SECONDS = 86400  # from admission to start; a busy queue can take longer


def utc(seconds: int) -> str:
    """A Unix time as a date and a time of day in UTC."""
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, OSError, ValueError):  # a party can sign any time
        return str(seconds)


def disagreement(e: Evidence, log: Log, stamped: int | None = None) -> str | None:
    """The first two times that are out of order by more than clocks differ, in words."""
    times = list(_in_order(e, log))
    pairs = list(combinations(times, 2))
    if stamped is not None:  # a witness may cosign before or after it
        before = times[:-1] if log.cosigned_at is not None else times
        pairs += [(each, ("an authority dates its time stamp", stamped)) for each in before]
    for (first, earlier), (second, later) in pairs:
        if earlier > later + SKEW_SECONDS:
            return (
                f"{first} {utc(earlier)} UTC, but afterwards {second} {utc(later)} UTC. A clock "
                "was wrong or a time is false, so do not rely on when this run took place."
            )
    return None


def long_wait(e: Evidence, log: Log) -> str | None:
    """In words, if the ledger's date for the run is much earlier than the node's."""
    admitted = log.entries[0].event.time
    if e.prolog is None or e.prolog.body.time <= admitted + _LONG_WAIT_SECONDS:
        return None
    return (
        f"the ledger dates the admission {utc(admitted)} UTC, and the node dates the job's start "
        f"{utc(e.prolog.body.time)} UTC. The run waited that long, or its admission was backdated."
    )


def _in_order(e: Evidence, log: Log) -> Iterator[tuple[str, int]]:
    """Each signed time, in the order in which the steps must have happened."""
    first, *later = (entry.event for entry in log.entries)
    yield "the ledger dates the gate's decision", first.time
    if e.prolog:
        yield "the node dates the job's start", e.prolog.body.time
    if e.release:
        yield "the broker dates the key's release", e.release.body.time
    for event in (event for event in later if event.kind in _AFTER_THE_RELEASE):
        yield f"the ledger dates its `{event.kind}` event", event.time
    if log.cosigned_at is not None:
        yield "a witness dates its cosignature", log.cosigned_at
