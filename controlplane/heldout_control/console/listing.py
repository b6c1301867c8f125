"""What the list pages show to one caller. These are the operator's records, unverified.

A page starts at a key and reads along an index, so its cost does not grow with the ledger.
An evaluator's ledger page sorts their own events first, and a search for part of a name reads
every name.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, Literal, TypeVar

from heldout import statements
from heldout.formats.base import Outcome, SiteKind
from heldout.formats.ledger import Entry, Event
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Terms
from heldout.formats.trust import Trust
from heldout.verdict import cautions, ledger_proof
from heldout_control.console import shard_sets
from heldout_control.console.shard_sets import ShardSet
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import DatasetView, RunStatus
from heldout_control.plane import ControlPlane

PAGE = 20
_MODEL = "(SELECT label FROM models WHERE models.run = runs.run)"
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
    plan: Plan | None = None
    evaluator: str | None = None  # the dataset's owner, by the trust file's name
    unwitnessed: bool = False  # it has a score, which is left out until witnesses have cosigned

    @property
    def model(self) -> str:
        return model_name(self.plan) if self.plan else ""

    @property
    def simulated(self) -> bool:
        """Whether the site's kind, the scheduler or the level says that the run is simulated."""
        scheduler = self.status.job and self.status.job.scheduler
        return "simulator" in (self.site_kind, scheduler) or self.status.level == "simulated"


@dataclass(frozen=True)
class Filters:
    """All but `outcome` match part of a name, in any case. `dataset` may also be a digest."""

    outcome: OutcomeFilter | None = None
    dataset: str = ""
    name: str = ""
    evaluator: str = ""
    model: str = ""


_ALL = Filters()


def model_name(plan: Plan) -> str:
    """The label of what a plan tests or, in version 1, the start of its image's digest."""
    return plan.tested.label or f"image {plan.tested.image.digest[:12]}"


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

    def __init__(self, plane: ControlPlane, owner: str | None, trust: Trust) -> None:
        self._trust = trust
        self.view, self.owner = EvaluatorView(plane, owner), owner
        self._plane, self._db = plane, plane.ledger.db
        self._own = {"owner IS ?": owner} if owner else {}

    def run(self, number: int, *, whole: bool = False) -> Listed:
        """One run or, with `whole`, the set of shards that it belongs to."""
        status = self.view.status(number)  # refuses somebody else's
        of_set = shard_sets.of_run(self._plane, self.view, number) if whole else None
        status = of_set.status if of_set else status
        query = """SELECT ciphertext, site, site_kind, runs.owner
            FROM runs JOIN datasets USING (terms) WHERE run = ?"""
        ciphertext, site, kind, owner = self._db.rows(query, number)[0]
        plan = statements.unverified(Plan, self._plane.plan(number))
        waits = bool(status.metrics) and self._awaits_witnesses(
            of_set.counted if of_set else [number]
        )
        status = status.model_copy(update={"metrics": {}}) if waits else status
        found = cautions.of_plan(plan) if status.metrics else []
        labels = [c.label for c in found if not (of_set and c.id == cautions.ONE_SHARD)]
        return Listed(
            status, ciphertext, site, kind, labels, of_set, plan, self.names.get(owner), waits
        )

    @cached_property
    def names(self) -> dict[str, str]:
        """The trust file's name for each key id."""
        return {key.public.id: key.name for key in self._trust.keys}

    def _awaits_witnesses(self, numbers: list[int]) -> bool:
        if not self._trust.witnesses:
            return False
        covering = max(self._plane.ledger.entries(number)[-1].index for number in numbers) + 1
        signed = self._plane.cosignatures.best(covering)[1]
        return len(ledger_proof.witnesses(signed, self._trust)) < self._trust.witnesses

    def runs(self, at: Cursor, wanted: Filters = _ALL, size: int | None = None) -> Page[Listed]:
        """Return one page of runs. Unless an outcome is asked for, a set of shards is one row."""
        where: dict[str, str | None] = {}
        exact = re.fullmatch("[0-9a-f]{64}", wanted.dataset)
        terms = self._terms_of(wanted.dataset) if exact else None
        offer = terms and isinstance(self._terms(terms), Offer)
        provider = self._plane.runs.has_provider(self.owner)
        if terms:
            where["offer IS ?" if offer else "terms IS ?"] = terms
        elif self.owner:
            where["provider IS ?" if provider else "owner IS ?"] = self.owner
        table = "offered_runs JOIN runs USING (run)" if offer or provider else "runs"
        if wanted.dataset and not exact:
            every = (digest for (digest,) in self._db.rows("SELECT terms FROM datasets"))
            names = {digest: _name_in(self._plane.ledger.document(digest)) for digest in every}
            where["terms IN (SELECT value FROM json_each(?))"] = _matching(names, wanted.dataset)
        if wanted.evaluator:
            where["owner IN (SELECT value FROM json_each(?))"] = _matching(
                self.names, wanted.evaluator
            )
        if wanted.name:
            where["instr(lower(name), lower(?))"] = wanted.name
        if wanted.model:
            self._note_models()
            where[f"instr(lower({_MODEL}), lower(?))"] = wanted.model
        if wanted.outcome:
            where["outcome IS ?"] = None if wanted.outcome == "open" else wanted.outcome
        else:
            where[f"{_LATER_SHARD} IS ?"] = None
        return self._page(
            table, "run", where, at, partial(self.run, whole=not wanted.outcome), size
        )

    def _note_models(self) -> None:
        lacking = "SELECT run FROM runs WHERE run > (SELECT coalesce(max(run), 0) FROM models)"
        numbers = [number for (number,) in self._db.rows(f"{lacking} ORDER BY run")]
        labels = [model_name(statements.unverified(Plan, self._plane.plan(n))) for n in numbers]
        with self._db.transaction():
            for row in zip(numbers, labels, strict=True):
                self._db.rows("INSERT OR IGNORE INTO models VALUES (?, ?)", *row)

    def datasets(self, at: Cursor) -> Page[DatasetView]:
        def view(key: int) -> DatasetView:
            query = "SELECT ciphertext FROM datasets WHERE rowid = ?"
            return self.view.dataset(self._db.one(query, key))

        return self._page("datasets", "rowid", self._own, at, view)

    def choices(self) -> list[str]:
        """Name the newest datasets, as suggestions for a filter."""

        def name(key: int) -> str:
            return self._terms(self._db.one("SELECT terms FROM datasets WHERE rowid = ?", key)).name

        return list(dict.fromkeys(self._page("datasets", "rowid", self._own, Cursor(), name).rows))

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
        self,
        table: str,
        key: str,
        tests: dict[str, Any],
        at: Cursor,
        row: Callable[[int], T],
        size: int | None = None,
    ) -> Page[T]:
        """Tables and tests are this file's own. Only values come from a request."""
        where = "".join(f"{test} AND " for test in tests)
        size = size or PAGE

        def keys(side: Literal["<", ">"], start: int, limit: int) -> list[int]:
            query = f"""SELECT {key} FROM {table} WHERE {where}{key} {side} ?
                ORDER BY {key} {"DESC" if side == "<" else "ASC"} LIMIT ?"""
            return [found for (found,) in self._db.rows(query, *tests.values(), start, limit)]

        if at.after is not None:
            found = keys(">", at.after, size)[::-1]
        else:
            found = keys("<", 2**53 if at.before is None else at.before, size)
        return Page(
            rows=[row(each) for each in found],
            newer=found[0] if found and keys(">", found[0], 1) else None,
            older=found[-1] if found and keys("<", found[-1], 1) else None,
        )


@lru_cache(maxsize=4096)
def _name_in(terms: bytes) -> str:
    return statements.terms_in(terms).name


def _matching(names: Mapping[str, str], part: str) -> str:
    """The keys whose name holds this part, as JSON."""
    return json.dumps([key for key, name in names.items() if part.casefold() in name.casefold()])
