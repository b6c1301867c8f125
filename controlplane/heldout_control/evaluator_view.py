"""The control plane as one evaluator or provider sees it. Somebody else's run does not exist."""

from collections.abc import Iterator
from pathlib import Path

from heldout import bundle, files, statements
from heldout.errors import InputError
from heldout.formats.exchange import DATA_KEY, MODEL_KEY
from heldout.formats.offer import PROVIDER
from heldout.formats.plan import Terms
from heldout.formats.record import Member, Stop
from heldout.formats.trust import Trust
from heldout_control.interface import DatasetView, NotFound, Receiver, RunStatus, SiteView
from heldout_control.keys.release_log import ReleaseLog
from heldout_control.ledger import export
from heldout_control.ledger.run_state import Run
from heldout_control.plane import ControlPlane


class EvaluatorView(ReleaseLog):
    """An `EvaluatorPlane`. `owner` is the party's key id, or None to see everything."""

    def __init__(
        self, plane: ControlPlane, owner: str | None, blobs: Receiver | None = None
    ) -> None:
        super().__init__(plane.ledger, plane.datasets, plane.trust, plane.status_cache, owner)
        self._plane = plane
        self.blobs = blobs or plane.blobs.for_sender(owner or "")

    def site_view(self, *, providers: bool = True) -> SiteView:
        plane, trust = self._plane, self._trust()
        ours = plane.broker.answers_for
        theirs = {k.public.id for k in trust.keys if k.role in ("evaluator", "broker", "provider")}
        needed = self._other_sides_keys(trust) if providers else set()
        hidden = {key for key in theirs - needed if not ours(key)}
        shown = {
            "keys": [k for k in trust.keys if k.public.id not in hidden],
            "revoked": [r for r in trust.revoked if r.key not in hidden],
        }
        return SiteView(
            site=plane.site.model_copy(update={"plan_versions": plane.site.nodes_read}),
            policy=plane.policy,
            trust=trust.model_copy(update=shown),
            broker=plane.broker.id,
            recipient=plane.broker.recipient,
        )

    def _other_sides_keys(self, trust: Trust) -> set[str]:
        """The keys without which this party could not verify a run of an offered model.

        A provider sees only the brokers of those who have run their offers. Everybody else sees the
        providers and their brokers. A party's two keys are listed under one name.
        """
        providers = [key for key in trust.keys if key.role == PROVIDER]
        if self._owner in [key.public.id for key in providers]:
            query = (
                "SELECT DISTINCT owner FROM runs JOIN offered_runs USING (run) WHERE provider = ?"
            )
            evaluators = {owner for (owner,) in self._db.rows(query, self._owner)}
            providers, names = [], {k.name for k in trust.keys if k.public.id in evaluators}
        else:
            names = {key.name for key in providers}
        brokers = [key for key in trust.keys if key.role == "broker" and key.name in names]
        return {key.public.id for key in providers + brokers}

    def register(self, envelope: bytes, data_key: bytes | None) -> DatasetView:
        return self._datasets.register(envelope, data_key, self._owner)

    def dataset(self, ciphertext: str) -> DatasetView:
        return self._datasets.by_ciphertext(ciphertext, self._owner)

    def datasets(self) -> list[DatasetView]:
        return self._datasets.all(self._owner)

    def offer_named(self, terms: str) -> DatasetView:
        return self._datasets.offer(terms)

    def plan(self, number: int) -> bytes:
        self._runs.get(number, self._owner)
        return self._plane.plan(number)

    def approve(self, number: int, approved: bool) -> RunStatus:
        """This only lets the job start. The provider's own broker decides about the key."""
        run = self._runs.get(number, self._owner)
        if not (run.offer and self._is_owner(run, MODEL_KEY)):
            raise InputError(f"run {number} is not of a model that you offer. See `heldout list`.")
        if approved:
            self._db.rows("UPDATE offered_runs SET approved = 1 WHERE run = ?", number)
        elif "model-released" in run:  # or a provider could end a run that is going badly
            raise InputError(f"run {number} has the model's key already, and cannot be declined.")
        else:
            self._runs.note(number, "stopping", stop=Stop(reason="offer-not-approved"))
        return self.status(number)

    def revoke(self, ciphertext: str) -> DatasetView:
        terms = self.dataset(ciphertext).terms
        # What the broker has signed is logged before the revocation, with no key left to pass on.
        self._plane.broker.destroy(terms)
        self._plane.broker.settle(self, terms)
        self._datasets.revoke(terms)
        return self.dataset(ciphertext)

    def resume(self, ciphertext: str, envelope: bytes) -> DatasetView:
        terms = self.dataset(ciphertext).terms
        self._plane.notice_rewind()
        self._datasets.resume(terms, envelope)
        return self.dataset(ciphertext)

    def admit(self, envelope: bytes) -> int:
        return self._plane.admit(envelope, self._owner)

    def status(self, number: int) -> RunStatus:
        return self._status(self._runs.get(number, self._owner))

    def runs(self, before: int | None = None, limit: int = 50) -> list[RunStatus]:
        return [self._status(run) for run in self._runs.newest(self._owner, before, limit)]

    def cancel(self, number: int) -> RunStatus:
        run = self._runs.get(number, self._owner)
        who = "evaluator" if self._is_owner(run, DATA_KEY) else "provider"
        stop = Stop(reason="cancelled", detail=f"by the {who if self._owner else 'operator'}")
        self._runs.note(number, "stopping", stop=stop)
        return self.status(number)

    def bundle(self, number: int) -> dict[str, bytes | Path]:
        """Raises Unknown if the results are gone. A client would wait for an OSError to pass."""
        self._runs.get(number, self._owner)
        self._plane.recorder.stamps.catch_up()
        members = self._plane.recorder.bundle(number)
        results = members.get(Member.RESULTS)
        if isinstance(results, Path) and not results.is_file():
            raise NotFound(
                f"the sealed results of run {number} are gone from the control plane, and its "
                "bundle does not verify without them. Use a bundle that was fetched earlier, or "
                f"ask the operator to put results/{results.name} back from a backup. "
                f"`heldout status {number}` still shows how the run ended."
            )
        return members

    def write_bundle(self, number: int, path: Path) -> None:
        bundle.write(path, self.bundle(number))

    def export(self, ciphertext: str | None, *, head: bool = False) -> Iterator[bytes]:
        shown = self.datasets() if ciphertext is None else [self.dataset(ciphertext)]
        return export.pieces(
            self._ledger, self._plane.cosignatures, [dataset.terms for dataset in shown], head=head
        )

    def write_ledger(self, ciphertext: str | None, path: Path, *, head: bool = False) -> None:
        with files.replacing(path) as file:
            file.writelines(self.export(ciphertext, head=head))

    def cosigned(self, covering: int) -> bytes:
        return self._plane.cosignatures.best(covering)[1]

    def _status(self, run: Run) -> RunStatus:
        ended = self._runs.record(run).summary if "recorded" in run else None
        report, age = (None, None) if ended else self._plane.status_cache.read(run.number)
        why = ended or run.stop
        return RunStatus(
            run=run.number,
            name=self._runs.name(run.number),
            dataset=statements.unverified(Terms, self._ledger.document(run.terms)).name,
            terms=run.terms,
            state=run.state,
            admitted_at=run.first.time,
            job=run.job,
            report=report,
            courier_silent_seconds=age,
            outcome=ended.outcome if ended else None,
            reason=why.reason if why else None,
            detail=why.detail if why else "",
            level=ended.level if ended else None,
            metrics=ended.metrics if ended else {},
        )
