"""The pages that list runs, datasets, the ledger and sites, and the one that compares two runs."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, get_args

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from heldout import scores, statements
from heldout.errors import InputError
from heldout.formats.base import Outcome, SiteKind
from heldout_control.console import best_model, comparing, plot, rendering
from heldout_control.console.listing import Cursor, Filters, Listing, Node, OutcomeFilter
from heldout_control.console.trusted import Trusted
from heldout_control.service import guard
from heldout_control.service.guard import Caller, Plane

router = guard.router("/console", "console")
_MOST_PLOTTED = 2000  # each costs about a millisecond
_OUTCOMES: dict[str, OutcomeFilter] = {each: each for each in get_args(Literal["open", Outcome])}


def _listing(plane: Plane, caller: Caller, trust: Trusted) -> Listing:
    return Listing(plane, caller.owner, trust)


def _whole(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise InputError(f"{what} must be a whole number of up to 15 digits. Correct the address.")
    return int(text)


def _cursor(before: str = "", after: str = "") -> Cursor:
    if before and after:
        raise InputError("a page has 'before' or 'after', not both. Correct the address.")
    return Cursor(
        _whole(before, "'before'") if before else None, _whole(after, "'after'") if after else None
    )


Lists = Annotated[Listing, Depends(_listing)]
At = Annotated[Cursor, Depends(_cursor)]


def _page(request: Request, name: str, /, **context: Any) -> HTMLResponse:
    shared = {
        "number": scores.number,
        "in_words": scores.in_words,
        "utc": lambda time: datetime.fromtimestamp(time, UTC),
    }
    return rendering.page(request, f"lists/{name}.html", **shared, **context)


def _given(**values: object) -> dict[str, object]:
    """What links to other pages of a list carry along."""
    return {name: value for name, value in values.items() if value not in ("", None)}


@router.get("/runs")
def runs(
    request: Request,
    lists: Lists,
    at: At,
    outcome: str = "",
    dataset: str = "",
    name: str = "",
    evaluator: str = "",
    model: str = "",
) -> HTMLResponse:
    """Show one page of the runs that the caller may see, with any filters."""
    if outcome and outcome not in _OUTCOMES:
        raise InputError(f"'outcome' must be one of {', '.join(_OUTCOMES)}. Correct the address.")
    given = {"dataset": dataset, "name": name, "evaluator": evaluator, "model": model}
    texts = {key: text.replace("\0", "\ufffd").strip() for key, text in given.items()}
    return _page(
        request,
        "runs",
        page=lists.runs(at, Filters(_OUTCOMES.get(outcome), **texts)),
        paged=at != Cursor(),
        query=_given(outcome=outcome, **texts),
        outcomes=_OUTCOMES,
        choices=lists.choices(),
    )


@router.get("/datasets")
def datasets(request: Request, lists: Lists, at: At) -> HTMLResponse:
    """Show one page of the datasets that the caller may see."""
    page = lists.datasets(at)
    owners = {d.terms: lists.names.get(lists.owner_of(d)) for d in page.rows}
    return _page(request, "datasets", page=page, paged=at != Cursor(), owners=owners)


@router.get("/datasets/{ciphertext}")
def dataset(
    request: Request, lists: Lists, at: At, ciphertext: str, metric: str = ""
) -> HTMLResponse:
    """Show one dataset, with its best model, a plot of one metric, and a page of its runs."""
    view, its = lists.view.dataset(ciphertext), Filters(dataset=ciphertext)
    page, every = lists.runs(at, its), lists.runs(Cursor(), its, _MOST_PLOTTED)
    names = {name for run in every.rows for name in scores.in_words(run.status.metrics)}
    metrics = list(dict.fromkeys([*sorted(scores.overall(names)), *sorted(names)]))
    shown = metric if metric in metrics else "accuracy" if "accuracy" in metrics else None
    shown = shown or next(iter(metrics), None)
    return _page(
        request,
        "dataset",
        dataset=view,
        public=not statements.terms_in(view.envelope).data.files,
        page=page,
        paged=at != Cursor(),
        query=_given(metric=metric),
        here=_given(before=at.before, after=at.after),
        metrics=metrics,
        metric=shown,
        lacking=metric not in ("", shown),
        plot=plot.lay_out(every.rows[::-1], shown),
        cut=every.older is not None,
        best=best_model.among(every.rows[::-1], shown) if shown else None,
        evaluator=lists.names.get(lists.owner_of(view)),
        no_score_y=plot.NO_SCORE,
    )


@router.get("/compare")
def compare(request: Request, lists: Lists, plane: Plane, trust: Trusted) -> HTMLResponse:
    """Show two runs side by side, or a form for picking them."""
    asked = {_whole(text, "a run"): None for text in request.query_params.getlist("run") if text}
    if len(asked) > 2:
        raise InputError(f"{len(asked)} runs were picked. Go back, and tick two.")
    picked = [lists.run(number) for number in asked]
    compared = comparing.compare(plane, trust, *picked) if len(picked) == 2 else None
    return _page(request, "compare", runs=picked, compared=compared)


@dataclass(frozen=True)
class _Checkpoint:
    size: int
    note: str

    @property
    def witnesses(self) -> list[str]:
        """The first signature is the ledger's. The others were checked when they came."""
        signatures = self.note.partition("\n\n")[2].splitlines()
        return sorted({line.split(" ")[1] for line in signatures[1:]})


@router.get("/ledger")
def ledger(request: Request, lists: Lists, plane: Plane, at: At, trust: Trusted) -> HTMLResponse:
    """Show one page of events, the latest checkpoint, and the best-cosigned one."""
    covered, cosigned = plane.cosignatures.best(0)
    page, size = lists.ledger(at), plane.ledger.size()  # in this order, the head covers the rest
    return _page(
        request,
        "ledger",
        page=page,
        paged=at != Cursor(),
        head=_Checkpoint(size, plane.ledger.checkpoint(size).decode()),
        cosigned=_Checkpoint(covered, cosigned.decode()),
        required=trust.witnesses,
        scoped=bool(lists.owner),
    )


@dataclass(frozen=True)
class _Site:
    name: str
    kind: SiteKind
    current: bool
    warning: str | None
    nodes: list[Node]


@router.get("/sites")
def sites(request: Request, lists: Lists, plane: Plane, trust: Trusted) -> HTMLResponse:
    """Show each site, with the last wipes of its nodes."""
    nodes, shown = lists.nodes(), []
    kinds = {site: each[0].last.run.site_kind for site, each in nodes.items()}
    kinds |= {plane.site.name: plane.site.kind} | {site.name: site.kind for site in trust.sites}
    for name in sorted(kinds, key=lambda name: (name != plane.site.name, name)):
        live, warning = trust.live().site(name), None
        if not live:
            warning = "Its key is revoked" if trust.site(name) else "Not in the trust file"
        elif live.unconfirmed:
            warning = "Its key is unconfirmed"
        shown.append(
            _Site(name, kinds[name], name == plane.site.name, warning, nodes.get(name, []))
        )
    return _page(request, "sites", sites=shown, scoped=bool(lists.owner))
