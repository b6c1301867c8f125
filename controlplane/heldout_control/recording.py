"""Ends a run in a signed record, and gathers its bundle."""

from collections.abc import Mapping
from pathlib import Path

from heldout import statements
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.record import Job, Member, Record, Stop, Summary
from heldout.keys import PrivateKey
from heldout.verdict import chain
from heldout.verdict.summary import summarise
from heldout_control.filestore import FileStore
from heldout_control.ledger import Ledger
from heldout_control.runs import Runs
from heldout_control.site import CurrentTrust


class Recorder:
    def __init__(
        self, ledger: Ledger, operator: PrivateKey, trust: CurrentTrust, results: FileStore
    ) -> None:
        self._ledger, self._runs = ledger, Runs(ledger)
        self._operator, self._trust, self._results = operator, trust, results

    def close(
        self,
        number: int,
        from_node: Mapping[str, bytes],
        job: Job | None,
        stop: Stop | None = None,
        results: str | None = None,
    ) -> Summary:
        """What came through the spool goes in only if it verifies."""
        if results and not self._results.held(results).whole:
            raise InputError("the sealed results have not arrived. Send them first.")
        small = set(Member.FROM_NODE) - {Member.RESULTS}
        with self._ledger.db.transaction():
            run = self._runs.get(number)
            if "recorded" in run:
                return self._runs.record(run).summary
            content = {name: data for name, data in from_node.items() if name in small and data}
            content |= self._runs.documents(run)
            digests = {name: sha256(data) for name, data in content.items()}
            digests |= {Member.RESULTS: results} if results else {}
            e = chain.Evidence(self._trust(), content, digests)
            faults = chain.follow_all(e)
            if "admitted" in run and (damaged := [n for n in faults if n in Member.FROM_NODE]):
                stop = stop or Stop(reason="evidence-damaged", detail=printable(faults[damaged[0]]))
                digests = {name: d for name, d in digests.items() if name not in damaged}
            stop = run.stop or stop
            record = Record(
                run=number,
                admitted="admitted" in run,
                stop=stop,
                job=job,
                summary=summarise(e, job, stop),
                members=digests,
            )
            kept = {name: data for name, data in content.items() if name in digests}
            kept[Member.RECORD] = statements.sign(self._operator, record)
            # The bundle shows both times, and the model decides how long it takes.
            released = run.events["released"].time if "released" in run else None
            self._ledger.append(
                "recorded", run.terms, number, kept, job=job, minutes_after=released
            )
            query = "UPDATE runs SET outcome = ?, wrapped_key = NULL WHERE run = ?"
            self._ledger.db.rows(query, record.summary.outcome, number)
        return record.summary

    def bundle(self, number: int) -> dict[str, bytes | Path]:
        run, ledger = self._runs.get(number), self._ledger
        if "recorded" not in run:
            raise InputError(f"run {number} has no record yet. Try `heldout wait {number}`.")
        named = run.events["recorded"].documents
        members: dict[str, bytes | Path] = {n: ledger.document(d) for n, d in named.items()}
        if results := self._runs.record(run).members.get(Member.RESULTS):
            members[Member.RESULTS] = self._results.path(results)
        proven = ledger.prove(number, ("admitted", "refused", "released", "recorded"))
        members[Member.CHECKPOINT], members[Member.PROOF] = proven
        return members
