"""An audit's result as text. The JSON comes from the same object."""

from collections import Counter
from collections.abc import Iterable, Iterator

from heldout import scores
from heldout.audit import AuditedRun, DatasetHistory, History
from heldout.formats.base import printable
from heldout.verdict import cautions
from heldout_cli.output import text, verdict_text

_HEADS = ("#", "RUN", "NAME", "MODEL", "OUTCOME", "LEVEL", "SITE", "RELEASE", "RESULT")


def lines(found: History) -> Iterator[str]:
    yield headline(found)
    for place in found.bundles:
        dataset = next(d for d in found.datasets if d.terms == place.terms)
        whose = "of this model" if dataset.offer else "on this dataset"
        others = _outcomes(run for run in dataset.runs if run.run != place.run)
        yield (
            f"{printable(place.bundle)} is run {place.position} of {place.of} {whose} "
            f"(number {place.run} in the ledger). The others: {others}."
        )
        if dataset.namesakes:
            yield "  Another dataset has the same name, and its runs are not in that count."
    for dataset in found.datasets:
        yield from _dataset(dataset)
    yield from verdict_text.checks(found.checks)
    yield from verdict_text.section("Not established:", found.not_established)


def headline(found: History) -> str:
    failed = [check.id for check in found.checks if check.status == "failed"]
    if "no-fork" in failed:
        return "NOT VERIFIED: you hold proof of a fork. Do not rely on this ledger."
    if not found.datasets:
        return "NOT VERIFIED: do not rely on this history."
    if failed:
        return f"NOT VERIFIED: the runs below are true, but see {', '.join(failed)}."
    cosigned = f", cosigned by {', '.join(found.witnesses)}" if found.witnesses else ""
    noted = " Read the notes." if any(dataset.notes for dataset in found.datasets) else ""
    if any(run.cautions for dataset in found.datasets for run in dataset.runs):
        noted += " Read the cautions."
    return printable(f"VERIFIED: ledger {found.origin}, at {found.size} events{cosigned}.{noted}")


def _outcomes(runs: Iterable[AuditedRun]) -> str:
    counts = Counter(run.outcome or "open" for run in runs)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "none"


def _dataset(dataset: DatasetHistory) -> Iterator[str]:
    limit = f"of at most {dataset.max_runs}" if dataset.max_runs else "with no limit"
    kind = "Offer" if dataset.offer else "Dataset"
    yield f"\n{kind} {printable(dataset.name)} ({dataset.standing}): sha256 {dataset.ciphertext}"
    yield f"  runs: {_outcomes(dataset.runs)}"
    yield f"  key releases: {dataset.releases}, {limit}; key held by the {dataset.key_holder}"
    if dataset.runs:
        yield ""
        table = text.table_lines(_HEADS, lambda: map(_row, dataset.runs))
        yield next(table)
        for line, run in zip(table, dataset.runs, strict=True):
            yield f"{line}  [{cautions.labels(run.cautions)}]" if run.cautions else line
    sets = [each.in_words() for each in dataset.shard_sets]
    yield from verdict_text.section("Sharded evaluations, by the numbers under RUN:", sets)
    yield from verdict_text.section("Cautions, by the number under RUN:", dataset.cautions())
    yield from verdict_text.section("Notes:", dataset.notes)


def _row(run: AuditedRun) -> tuple[object, ...]:
    # A table cuts a long cell, which would show another number.
    result = run.reason or scores.one_line(run.metrics, 80)
    site = f"{run.site} ({run.site_kind})" if run.site else None
    model, outcome = run.model and run.model[:12], run.outcome or "open"
    return run.position, run.run, run.name, model, outcome, run.level, site, run.release, result
