"""What `heldout prune` must know: which files and run folders a control plane still needs."""

from contextlib import suppress

from heldout import statements
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_app.home.home import Home
from heldout_app.operator import uploads
from heldout_control.interface import CourierPlane, NotFound


def files_of(plan: Plan) -> set[str]:
    return {plan.ciphertext, *(blob.digest for blob in plan.blobs())}


class OpenRuns:
    """The runs that have no record. `refresh` asks the control plane again."""

    def __init__(self, plane: CourierPlane) -> None:
        self._plane = plane
        self._seen: set[int] = set()
        self.files: set[str] = set()
        self.nonces: set[str] = set()

    def refresh(self) -> None:
        """A run that has ended meanwhile stays in, until the next prune."""
        for run in self._plane.work().runs:
            if run.number not in self._seen:
                plan = statements.unverified(Plan, self._plane.plan(run.number))
                self._seen.add(run.number)
                self.files |= files_of(plan)
                self.nonces.add(plan.nonce)


class CouriersNeeds:
    """A courier is shown open runs and uploaded files, and nothing of the past."""

    def __init__(self, plane: CourierPlane) -> None:
        self._plane = plane

    def at_plane(self, digest: str, size: int) -> bool:
        """Whether a courier could copy this file to the spool again."""
        with suppress(NotFound):
            return size > 0 and len(self._plane.read_blob(digest, size - 1, 2)) == 1
        return False

    def recorded_members(self, nonce: str) -> set[str] | None:
        """The members that the control plane holds of a recorded run. None if none is known."""
        return None


class OperatorsNeeds(CouriersNeeds):
    """All that the ledger says. A run that is admitted later is found by `refresh`."""

    def __init__(self, home: Home) -> None:
        super().__init__(home.plane)
        self._home, self._last_run = home, 0
        self._own_key = home.key("evaluator").public.id
        self.kept: set[str] = set()  # a dataset that is not revoked, or a replay, needs these
        self.kept_in_spool: set[str] = set()  # this home's own replays look only there
        self.own: set[str] = set()  # this home's own plans have named these
        self.revoked: set[str] = set()
        self._live: set[str] = set()  # the terms that can still release a key
        self._known: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        plane = self._home.plane
        # The runs first, so that each one's dataset is in the list that is read next.
        query = """SELECT runs.run, plan, runs.terms, owner FROM runs
            JOIN events ON events.run = runs.run AND kind = 'admitted'
            WHERE runs.run > ? ORDER BY runs.run"""
        runs = plane.ledger.db.rows(query, self._last_run)
        for terms, owner in plane.ledger.db.rows("SELECT terms, owner FROM datasets"):
            if terms not in self._known:
                self._add_dataset(terms, owner)
        for number, plan, terms, owner in runs:
            pinned = statements.unverified(Plan, plane.ledger.document(plan))
            # An offer's ciphertext stays for as long as the offer is not revoked, and no longer.
            named = files_of(pinned) - ({pinned.offer.ciphertext} if pinned.offer else set())
            if owner == self._own_key:
                self.own |= named
            if terms in self._live:
                self._keep(named, owner)
            self._last_run = number

    def _add_dataset(self, terms: str, owner: str) -> None:
        dataset = self._home.plane.datasets.by_terms(terms)
        self._known.add(terms)
        if dataset.standing == "revoked":
            self.revoked.add(dataset.ciphertext)
            return
        self._keep({dataset.ciphertext}, owner)
        if dataset.max_runs is None or dataset.releases < dataset.max_runs:
            self._live.add(terms)

    def _keep(self, digests: set[str], owner: str) -> None:
        self.kept |= digests
        if owner == self._own_key:
            self.kept_in_spool |= digests

    def was_uploaded(self, digest: str) -> bool:
        """Whether its sender asks for it before each run, and so would send it again."""
        note = self._home.plane.blobs.folder / f"{digest}{uploads.WANTED}"
        return digest in self.own or note.exists()

    def recorded_members(self, nonce: str) -> set[str] | None:
        plane = self._home.plane
        query = "SELECT run FROM runs WHERE nonce = ? AND outcome IS NOT NULL"
        if not (number := plane.ledger.db.one(query, nonce)):
            return None
        members = plane.runs.record(plane.runs.get(number)).members
        results = members.get(Member.RESULTS)
        lost = results is not None and not plane.results.held(results).whole
        return set(members) - ({Member.RESULTS} if lost else set())
