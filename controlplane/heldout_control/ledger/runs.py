"""Runs as the ledger holds them: finding one, and adding to one that has not ended."""

from collections.abc import Mapping

from heldout import statements
from heldout.errors import ReasonError
from heldout.formats.base import printable
from heldout.formats.ledger import EventKind
from heldout.formats.record import Job, Member, Record, Stop
from heldout_control.interface import NotFound
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.run_state import Run


def stop_for(error: ReasonError) -> Stop:
    return Stop(reason=error.code, detail=printable(error.detail))


class Runs:
    """An `owner` is an evaluator's key id. None stands for somebody who may see them all."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._db = ledger, ledger.db

    def get(self, number: int, owner: str | None = None) -> Run:
        query = "SELECT 1 FROM runs WHERE run = ? AND owner = coalesce(?, owner)"
        if not (0 < number < 2**53 and self._db.one(query, number, owner)):
            raise NotFound(f"there is no run {number}. See `heldout list`.")
        events = {entry.event.kind: entry.event for entry in self._ledger.entries(number)}
        return Run(number=number, events=events)

    def of_plan(self, digest: str, owner: str | None = None) -> Run:
        return self.get(self._db.one("SELECT run FROM runs WHERE plan = ?", digest) or 0, owner)

    def open(self, owner: str | None = None) -> list[Run]:
        query = """SELECT run FROM runs INDEXED BY runs_by_outcome
            WHERE outcome IS NULL AND owner = coalesce(?, owner) ORDER BY run"""
        return [self.get(number) for (number,) in self._db.rows(query, owner)]

    def claimed(self) -> list[int]:
        """The numbers of the open runs that may have a job."""
        query = """SELECT run FROM runs INDEXED BY runs_by_outcome
            WHERE outcome IS NULL AND claim IS NOT NULL ORDER BY run"""
        return [number for (number,) in self._db.rows(query)]

    def newest(self, owner: str | None, before: int | None, limit: int) -> list[Run]:
        whose = "owner = ?" if owner else "? IS NULL"
        query = f"SELECT run FROM runs WHERE {whose} AND run < ? ORDER BY run DESC LIMIT ?"
        return [self.get(n) for (n,) in self._db.rows(query, owner, before or 2**53, limit)]

    def documents(self, run: Run) -> dict[str, bytes]:
        return {name: self._ledger.document(digest) for name, digest in run.documents.items()}

    def record(self, run: Run) -> Record:
        return statements.unverified(Record, self._ledger.document(run.documents[Member.RECORD]))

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
            return self._ledger.append(kind, run.terms, number, documents, job=job, stop=stop)
