"""What an audit finds. Text, JSON and exit status all come from a `History`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from heldout import scores
from heldout.formats.base import Level, Outcome, SiteKind, printable
from heldout.formats.plan import KeyHolder
from heldout.verdict.cautions import Caution
from heldout.verdict.verifier import Check

Standing = Literal["open", "frozen", "revoked"]


@dataclass(frozen=True, kw_only=True, slots=True)
class AuditedRun:
    run: int  # the ledger's number, which counts every dataset's runs
    position: int  # among this dataset's runs, from 1
    time: int  # of the admission or refusal, by the operator's clock
    name: str | None = None  # the plan's; this and its digests need a signature that verifies
    sequence: int | None = None
    outcome: Outcome | None = None  # None while the run is open
    reason: str | None = None
    level: Level | None = None
    site: str | None = None
    site_kind: SiteKind | None = None
    release: int | None = None
    model: str | None = None
    harness: str | None = None
    relay: str | None = None
    label: str | None = None  # of what was tested, by the plan's word
    builtin_relay: bool = False  # heldout's own, and not one of the evaluator's choice
    metrics: dict[str, float] = field(default_factory=dict)
    unconfirmed_metrics: dict[str, float] = field(default_factory=dict)  # of a run that failed
    cautions: list[Caution] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ShardSet:
    """One evaluation that was split into shards. It has a score once every shard has one."""

    set: str
    name: str
    total: int
    runs: list[int]  # every attempt that has a record
    counted: list[int]  # the run that first scored each shard, in the shards' order
    metrics: dict[str, float]
    unconfirmed_metrics: dict[str, float]  # in their place, if a counted run failed afterwards

    def in_words(self) -> str:
        """One sentence with its score, and the runs that gave it."""
        result = scores.one_line(self.metrics)
        if self.unconfirmed_metrics:
            result = f"UNCONFIRMED {scores.one_line(self.unconfirmed_metrics)}"
        result = result or f"no score, with {len(self.counted)} shards scored"
        others = [run for run in self.runs if run not in self.counted]
        listed = {"Counted runs": self.counted, "Other attempts": others}
        return f"{printable(self.name)}, in {self.total} shards: {result}." + "".join(
            f" {title}: {', '.join(map(str, runs))}." for title, runs in listed.items() if runs
        )


@dataclass(frozen=True, kw_only=True)
class DatasetHistory:
    name: str
    terms: str
    ciphertext: str
    public: bool  # it is empty, and stands for runs that held nothing out
    key_holder: KeyHolder
    max_runs: int | None
    releases: int  # with those that a restored ledger lost
    standing: Standing
    notes: list[str]
    runs: list[AuditedRun]
    owner: str = ""  # who signed its terms, by the trust file's name for their key
    offer: bool = False  # it is a provider's model, and no dataset
    namesakes: int = 0  # the export's other datasets of this name
    shard_sets: list[ShardSet] = field(default_factory=list)

    def cautions(self) -> list[str]:
        """Each caution in full, once for all the runs that share it."""
        runs: dict[str, list[str]] = {}
        for run in self.runs:
            for caution in run.cautions:
                runs.setdefault(caution.detail, []).append(str(run.run))
        return [
            f"{'Runs' if numbers[1:] else 'Run'} {', '.join(numbers)}: {detail}"
            for detail, numbers in runs.items()
        ]


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a bundle that the auditor holds lies: run `position` of `of` on its dataset."""

    bundle: str
    terms: str
    run: int
    position: int
    of: int


@dataclass(frozen=True, kw_only=True)
class History:
    """Unless `verified` is true, only `checks` says anything, with one exception.

    If the only faults are a release with no record or a limit of the auditor's, the rest is true.
    """

    verified: bool
    checks: list[Check]
    origin: str | None = None
    size: int | None = None
    witnesses: list[str] = field(default_factory=list)
    datasets: list[DatasetHistory] = field(default_factory=list)
    bundles: list[Place] = field(default_factory=list)
    not_established: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def json_pieces(self) -> Iterator[str]:
        """The text of `to_json`, without its copy of every run."""
        return json.JSONEncoder(default=_shallow).iterencode(self)


def _shallow(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value)}
