"""Runs as the ledger holds them: finding one, and adding to one that has not ended."""

from collections.abc import Mapping

from heldout import shards, statements
from heldout.errors import ReasonError
from heldout.formats.base import printable
from heldout.formats.exchange import DATA_KEY, MODEL_KEY
from heldout.formats.ledger import OF_OFFER, EventKind
from heldout.formats.plan import DATA, MODEL, Plan
from heldout.formats.record import Job, Member, Record, Stop
from heldout.statements import Signed
from heldout_control.interface import NotFound
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.run_state import Run

KEY_TABLES = {DATA: "runs", MODEL: "offered_runs"}  # where each wrapped key waits for its job
_OF_OWNER = """coalesce(?, owner) IN
    (owner, (SELECT provider FROM offered_runs WHERE offered_runs.run = runs.run))"""


def stop_for(error: ReasonError) -> Stop:
    return Stop(reason=error.code, detail=printable(error.detail))


class Runs:
    """An `owner` is the key id of a run's evaluator or provider. None may see them all."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._db = ledger, ledger.db

    def get(self, number: int, owner: str | None = None) -> Run:
        query = f"SELECT 1 FROM runs WHERE run = ? AND {_OF_OWNER}"
        if not (0 < number < 2**53 and self._db.one(query, number, owner)):
            raise NotFound(f"there is no run {number}. See `heldout list`.")
        events = {entry.event.kind: entry.event for entry in self._ledger.entries(number)}
        return Run(number=number, events=events)

    def of_plan(self, digest: str, owner: str | None = None) -> Run:
        return self.get(self._db.one("SELECT run FROM runs WHERE plan = ?", digest) or 0, owner)

    def open(self, owner: str | None = None) -> list[Run]:
        query = f"""SELECT run FROM runs INDEXED BY runs_by_outcome
            WHERE outcome IS NULL AND {_OF_OWNER} ORDER BY run"""
        return [self.get(number) for (number,) in self._db.rows(query, owner)]

    def claimed(self) -> list[int]:
        """The numbers of the open runs that may have a job."""
        query = """SELECT run FROM runs INDEXED BY runs_by_outcome
            WHERE outcome IS NULL AND claim IS NOT NULL ORDER BY run"""
        return [number for (number,) in self._db.rows(query)]

    def has_provider(self, owner: str | None) -> bool:
        """Whether this key is the provider of any run."""
        return bool(self._db.one("SELECT 1 FROM offered_runs WHERE provider = ? LIMIT 1", owner))

    def newest(self, owner: str | None, before: int | None, limit: int) -> list[Run]:
        whose = "runs WHERE owner = ?" if owner else "runs WHERE ? IS NULL"
        if self.has_provider(owner):
            whose = "offered_runs WHERE provider = ?"
        query = f"SELECT run FROM {whose} AND run < ? ORDER BY run DESC LIMIT ?"
        return [self.get(n) for (n,) in self._db.rows(query, owner, before or 2**53, limit)]

    def name(self, number: int) -> str:
        """The plan's name and, for a shard, which one it is."""
        query = "SELECT name, number, total FROM runs LEFT JOIN shards USING (run) WHERE run = ?"
        [(name, shard, total)] = self._db.rows(query, number)
        return f"{name[:170]} (shard {shard} of {total})" if shard else str(name)

    def note_shard(self, number: int, plan: Signed[Plan]) -> None:
        """File a run with the others of its set, if it is a shard."""
        if shard := plan.body.shard:
            whole = f"{plan.signer.id} {shards.set_digest(plan.body)}"
            first = self._db.one("SELECT min(run) FROM shards WHERE whole = ?", whole) or number
            row = (number, whole, first, shard.number, shard.total)
            self._db.rows("INSERT INTO shards VALUES (?, ?, ?, ?, ?)", *row)

    def same_set(self, number: int) -> dict[int, int]:
        """By run, the shard's number of each attempt in this run's set. Empty if it is no shard."""
        query = """SELECT run, number FROM shards
            WHERE whole = (SELECT whole FROM shards WHERE run = ?) ORDER BY number, run"""
        return dict(self._db.rows(query, number))

    def documents(self, run: Run) -> dict[str, bytes]:
        return {name: self._ledger.document(digest) for name, digest in run.documents.items()}

    def record(self, run: Run) -> Record:
        return statements.unverified(Record, self._ledger.document(run.documents[Member.RECORD]))

    def drop_keys(self, number: int) -> None:
        """Forget the wrapped keys that a run's job has not collected."""
        for table in KEY_TABLES.values():
            self._db.rows(f"UPDATE {table} SET wrapped_key = NULL WHERE run = ?", number)

    def note(
        self,
        number: int,
        kind: EventKind,
        documents: Mapping[str, bytes] = {},
        *,
        job: Job | None = None,
        stop: Stop | None = None,
    ) -> bool:
        """False if the run has this event already, or has ended."""
        with self._db.transaction():
            run = self.get(number)
            if "recorded" in run:
                return False
            terms = run.filed_under(MODEL_KEY if kind.startswith(OF_OFFER) else DATA_KEY)
            return self._ledger.append(kind, terms, number, documents, job=job, stop=stop)
