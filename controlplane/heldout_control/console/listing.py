"""What the list pages show to one caller. These are the operator's records, unverified.

A page starts at a key and reads along an index, so its cost does not grow with the ledger.
An evaluator's ledger page alone sorts their own events first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from heldout import statements
from heldout.formats.base import Outcome, SiteKind
from heldout.formats.ledger import Entry, Event
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Terms
from heldout.verdict import cautions
from heldout_control.console import shard_sets
from heldout_control.console.shard_sets import ShardSet
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import DatasetView, RunStatus
from heldout_control.plane import ControlPlane

PAGE = 20
_LATER_SHARD = "(SELECT 1 FROM shards WHERE shards.run = runs.run AND first != shards.run)"
OutcomeFilter = Outcome | Literal["open"]
T = TypeVar("T")


@dataclass(frozen=True)
class Cursor:
    """Where a page starts: just below `before`, just above `after`, or else at the newest key."""

    before: int | None = None
    after: int | None = None


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list, with the cursors of its neighbours."""

    rows: list[T]  # newest first
    newer: int | None  # the `after` of the page before this one, if there is one
    older: int | None  # the `before` of the next


@dataclass(frozen=True)
class Listed:
    """One run, as a row of a list."""

    status: RunStatus
    ciphertext: str
    site: str  # the one that this control plane served when it numbered the run
    site_kind: SiteKind
    cautions: Sequence[str] = ()  # the labels of those that its plan gives, if it has a score
    shards: ShardSet | None = None  # if the row stands for a whole set

    @property
    def simulated(self) -> bool:
        """Whether the site's kind, the scheduler or the level says that the run is simulated."""
        scheduler = self.status.job and self.status.job.scheduler
        return "simulator" in (self.site_kind, scheduler) or self.status.level == "simulated"


@dataclass(frozen=True)
class Leaf:
    """One ledger event, as a row of a list."""

    index: int
    leaf: str
    event: Event
    dataset: str
    run: Listed | None


@dataclass(frozen=True)
class NodeWipe:
    """How one run's wipe of a node went."""

    wipe: Literal["clean", "failed", "missing"]
    run: Listed
    time: int


@dataclass(frozen=True)
class Node:
    """A compute node, with its latest wipe."""

    name: str
    last: NodeWipe
    earlier: list[NodeWipe]  # the last of each bad kind, which a clean wipe must not hide


class Listing:
    """Reads the lists for one caller. `owner` is a party's key id, or None to see all."""

    def __init__(self, plane: ControlPlane, owner: str | None) -> None:
        self.view, self.owner = EvaluatorView(plane, owner), owner
        self._plane, self._db = plane, plane.ledger.db
        self._own = {"owner": owner} if owner else {}

    def run(self, number: int, *, whole: bool = False) -> Listed:
        """One run or, with `whole`, the set of shards that it belongs to."""
        status = self.view.status(number)  # refuses somebody else's
        of_set = shard_sets.of_run(self._plane, self.view, number) if whole else None
        status = of_set.status if of_set else status
        query = """SELECT ciphertext, site, site_kind
            FROM runs JOIN datasets USING (terms) WHERE run = ?"""
        ciphertext, site, kind = self._db.rows(query, number)[0]
        found = []
        if status.metrics:
            found = cautions.of_plan(statements.unverified(Plan, self._plane.plan(number)))
        labels = [c.label for c in found if not (of_set and c.id == cautions.ONE_SHARD)]
        return Listed(status, ciphertext, site, kind, labels, of_set)

    def runs(
        self,
        at: Cursor,
        outcome: OutcomeFilter | None = None,
        dataset: str | None = None,
        name: str | None = None,
    ) -> Page[Listed]:
        """Return one page of runs. `dataset` is a ciphertext's digest; `name` is matched whole."""
        equal: dict[str, str | None] = {}
        terms = self._terms_of(dataset) if dataset else None
        offer = terms and isinstance(self._terms(terms), Offer)
        provider = self._plane.runs.has_provider(self.owner)
        if terms:
            equal["offer" if offer else "terms"] = terms
        elif self.owner:
            equal["provider" if provider else "owner"] = self.owner
        table = "offered_runs JOIN runs USING (run)" if offer or provider else "runs"
        if outcome:
            equal["outcome"] = None if outcome == "open" else outcome
        if name:
            equal["name"] = name
        if outcome:  # which the shards of one set need not share
            return self._page(table, "run", equal, at, self.run)
        equal[_LATER_SHARD] = None
        return self._page(table, "run", equal, at, partial(self.run, whole=True))

    def datasets(self, at: Cursor) -> Page[DatasetView]:
        def view(key: int) -> DatasetView:
            query = "SELECT ciphertext FROM datasets WHERE rowid = ?"
            return self.view.dataset(self._db.one(query, key))

        return self._page("datasets", "rowid", self._own, at, view)

    def choices(self, also: str | None) -> dict[str, str]:
        """Name the newest datasets, and the dataset `also`, by ciphertext, for a filter's menu."""

        def terms(key: int) -> str:
            return str(self._db.one("SELECT terms FROM datasets WHERE rowid = ?", key))

        digests = self._page("datasets", "rowid", self._own, Cursor(), terms).rows
        digests += [self._terms_of(also)] if also else []
        return {said.ciphertext: said.name for said in map(self._terms, digests)}

    def ledger(self, at: Cursor) -> Page[Leaf]:
        table = "events JOIN datasets USING (terms)" if self.owner else "events"
        return self._page(table, "position", self._own, at, self._leaf)

    def owner_of(self, dataset: DatasetView) -> str:
        """Return the key id of the dataset's evaluator."""
        return str(self._db.one("SELECT owner FROM datasets WHERE terms = ?", dataset.terms))

    def nodes(self) -> dict[str, list[Node]]:
        """List the nodes by site. An evaluator sees only those of their own runs."""
        whose = "owner = ?" if self.owner else "? IS NULL"
        query = f"""SELECT site, node, wipe, run, max(position) AS last FROM wipes
            WHERE {whose} GROUP BY site, node, wipe ORDER BY site, node, last DESC"""
        wipes: dict[tuple[str, str], list[NodeWipe]] = {}
        for site, node, wipe, run, position in self._db.rows(query, self.owner):
            time = self._entry(position).event.time
            wipes.setdefault((site, node), []).append(NodeWipe(wipe, self.run(run), time))
        nodes: dict[str, list[Node]] = {}
        for (site, node), (last, *earlier) in wipes.items():
            bad = [wipe for wipe in earlier if wipe.wipe != "clean"]
            nodes.setdefault(site, []).append(Node(node, last, bad))
        return nodes

    def _terms_of(self, ciphertext: str) -> str:
        query = "SELECT terms FROM datasets WHERE ciphertext = ? AND owner = coalesce(?, owner)"
        # The view words the refusal; reading a dataset searches the runs, so it comes second.
        return self._db.one(query, ciphertext, self.owner) or self.view.dataset(ciphertext).terms

    def _terms(self, digest: str) -> Terms:
        return statements.terms_in(self._plane.ledger.document(digest))

    def _entry(self, index: int) -> Entry:
        [(salt, event)] = self._db.rows("SELECT salt, event FROM events WHERE position = ?", index)
        return Entry.load(index, salt, event)

    def _leaf(self, index: int) -> Leaf:
        entry = self._entry(index)
        event, leaf = entry.event, entry.leaf().hex()
        run = self.run(event.run) if event.run else None
        return Leaf(index, leaf, event, self._terms(event.terms).name, run)

    def _page(
        self, table: str, key: str, equal: dict[str, Any], at: Cursor, row: Callable[[int], T]
    ) -> Page[T]:
        """Table and column names are this file's own. Only values come from a request."""
        where = "".join(f"{column} IS ? AND " for column in equal)

        def keys(side: Literal["<", ">"], start: int, limit: int) -> list[int]:
            query = f"""SELECT {key} FROM {table} WHERE {where}{key} {side} ?
                ORDER BY {key} {"DESC" if side == "<" else "ASC"} LIMIT ?"""
            return [found for (found,) in self._db.rows(query, *equal.values(), start, limit)]

        if at.after is not None:
            found = keys(">", at.after, PAGE)[::-1]
        else:
            found = keys("<", 2**53 if at.before is None else at.before, PAGE)
        return Page(
            rows=[row(each) for each in found],
            newer=found[0] if found and keys(">", found[0], 1) else None,
            older=found[-1] if found and keys("<", found[-1], 1) else None,
        )
