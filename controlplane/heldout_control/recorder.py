"""Ends a run in a signed record, and gathers its bundle."""

from collections.abc import Mapping
from pathlib import Path

from heldout import statements
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.exchange import MODEL_KEY
from heldout.formats.ledger import EventKind
from heldout.formats.plan import Plan
from heldout.formats.record import Job, Member, Record, Stop, Summary
from heldout.verdict import chain
from heldout.verdict.summary import summarise
from heldout_control.ledger.cosignatures import Cosignatures
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.runs import Runs
from heldout_control.ledger.stamps import Stamps
from heldout_control.site import CurrentKey, CurrentTrust
from heldout_control.storage.disk_room import Room
from heldout_control.storage.file_store import FileStore

_PROVEN: tuple[EventKind, ...] = (
    *("admitted", "refused", "released", "recorded"),
    *("model-admitted", "model-released", "model-recorded"),
)


class Recorder:
    def __init__(
        self,
        ledger: Ledger,
        operator: CurrentKey,
        trust: CurrentTrust,
        results: FileStore,
        cosignatures: Cosignatures,
        policy: str,  # the digest of the gate's copy
    ) -> None:
        self._ledger, self._runs = ledger, Runs(ledger)
        self._operator, self._trust, self._results = operator, trust, results
        self._cosignatures, self._policy = cosignatures, policy
        self.stamps = Stamps(ledger, trust)
        self.room = Room(ledger, results.folder)

    def key(self) -> PrivateKey:
        """Asked for within the ledger's transaction, which a rotation holds too."""
        key = self._operator()
        if key.public not in self._trust().live().keys_of("operator"):
            raise InputError(
                "the operator's key is revoked or not listed in its own trust.toml, so no record "
                "would verify. The operator must run `heldout trust rotate operator`."
            )
        return key

    def reserve_room(self, number: int) -> None:
        """Raises OSError if the run's results could not be stored.

        The room is the run's from the event that the caller logs next, until its record.
        """
        self.room.reserve(number)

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
            if late := _revoked_by_now(e):
                # They would fail the whole record, so it is made without them.
                fault = f"{late[0]} is signed by a revoked key"
                stop = stop or Stop(reason="evidence-damaged", detail=fault)
                digests = {name: d for name, d in digests.items() if name not in late}
                e = chain.Evidence(e.trust, content, digests)
                faults = chain.follow_all(e)
            if "admitted" in run and (damaged := [n for n in faults if n in Member.FROM_NODE]):
                stop = stop or Stop(reason="evidence-damaged", detail=printable(faults[damaged[0]]))
                digests = {name: d for name, d in digests.items() if name not in damaged}
            stop = run.stop or stop
            record = Record(
                version=statements.unverified(Plan, content[Member.PLAN]).version,
                run=number,
                admitted="admitted" in run,
                policy=e.prolog.body.policy if e.prolog else self._policy,
                stop=stop,
                job=job,
                summary=summarise(e, job, stop),
                members=digests,
            )
            kept = {name: data for name, data in content.items() if name in digests}
            kept[Member.RECORD] = statements.sign(self.key(), record)
            # The bundle shows both times, and the model decides how long it takes.
            released = run.events["released"].time if "released" in run else None
            self._ledger.append(
                "recorded", run.terms, number, kept, job=job, minutes_after=released
            )
            if run.offer:
                self._ledger.append(
                    "model-recorded", run.offer, number, kept, job=job, minutes_after=released
                )
            self._runs.drop_keys(number)
            query = "UPDATE runs SET outcome = ? WHERE run = ?"
            self._ledger.db.rows(query, record.summary.outcome, number)
            self._note_wipe(number, e)
        return record.summary

    def _note_wipe(self, number: int, e: chain.Evidence) -> None:
        """A run counts for a node once that node has signed its start."""
        if e.certificate and e.prolog:
            wipe = ("clean" if e.receipt.body.clean else "failed") if e.receipt else "missing"
            query = "REPLACE INTO wipes SELECT owner, ?, ?, ?, run, ? FROM runs WHERE run = ?"
            where = e.certificate.body.site, e.certificate.body.node
            self._ledger.db.rows(query, *where, wipe, self._ledger.size() - 1, number)

    def bundle(self, number: int) -> dict[str, bytes | Path]:
        run, ledger = self._runs.get(number), self._ledger
        if "recorded" not in run:
            raise InputError(f"run {number} has no record yet. Try `heldout wait {number}`.")
        named = run.events["recorded"].documents
        members: dict[str, bytes | Path] = {n: ledger.document(d) for n, d in named.items()}
        record, covering = self._runs.record(run), ledger.entries(number)[-1].index + 1
        if results := record.members.get(Member.RESULTS):
            members[Member.RESULTS] = self._results.path(results)
        # The first release refuses a bundle with any other member.
        recorded = max(e.index for e in ledger.entries(number) if e.event.kind in _PROVEN) + 1
        if record.version > 1 and (stamped := self.stamps.members(recorded)):
            note, proof = ledger.prove(number, _PROVEN, stamped[0])
            members |= {Member.STAMPED_CHECKPOINT: note, Member.STAMPED_PROOF: proof, **stamped[1]}
        size, checkpoint = self._cosignatures.best(covering)
        _, proof = ledger.prove(number, _PROVEN, size)
        return members | {Member.CHECKPOINT: checkpoint, Member.PROOF: proof}


def _revoked_by_now(e: chain.Evidence) -> list[str]:
    """The node's statements that take their place from the record, and are too late there."""
    unplaced = set(Member.FROM_NODE) - set(Member.FOR_KEY if e.release else ())
    unplaced -= set(MODEL_KEY.for_key if e.model_release else ())
    return [name for name, key in e.signers.items() if name in unplaced and not e.trust.counts(key)]
