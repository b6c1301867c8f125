"""A run's page, the fragment that keeps it live, its evidence, its bundle and its cancelling."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse

from heldout import scores
from heldout.encoding import sha256
from heldout.formats.trust import Trust
from heldout_control.console import rendering, shard_sets, trusted
from heldout_control.console.diagram import exhibits, facts, known, picture, reading
from heldout_control.interface import Report
from heldout_control.ledger.run_state import Run
from heldout_control.service import evaluator_routes, guard
from heldout_control.service.access import ACCESS
from heldout_control.service.guard import Caller, CallersView, Plane

router = guard.router("/console/runs/{number}", "console")


@dataclass(frozen=True)
class _Glance:
    """All that can change a page that keeps asking. Taking it checks no signature."""

    run: Run
    name: str
    report: Report | None
    age: int | None  # of that report
    silent: bool
    trust: Trust
    cosignatures: int
    shards: shard_sets.ShardSet | None

    @property
    def tag(self) -> str:
        said = f"{list(self.run.events)} {self.report!r} {self.silent} {self.cosignatures}"
        said += str([run.state for _, run in self.shards.attempts]) if self.shards else ""
        return sha256((said + repr(self.trust)).encode())

    def examine(self, held: known.Held) -> known.Known:
        return known.examine(self.run, held, self.trust, self.report, self.silent)


def _glance(
    number: int, plane: Plane, caller: Caller, view: CallersView, trust: trusted.Trusted
) -> _Glance:
    run = plane.runs.get(number, caller.owner)  # refuses somebody else's
    name = plane.runs.name(number)
    report, age = (None, None) if "recorded" in run else plane.status_cache.read(number)
    matter = trust.witnesses and "recorded" in run
    cosignatures = plane.ledger.db.one("SELECT count(*) FROM cosignatures") if matter else 0
    silent = known.is_silent(run, age, int(time.time()))
    return _Glance(
        run, name, report, age, silent, trust, cosignatures, shard_sets.of_run(plane, view, number)
    )


Glance = Annotated[_Glance, Depends(_glance)]


def _page(request: Request, template: str, at: _Glance, **context: Any) -> Response:
    about = {"number": at.run.number, "name": at.name, "base": f"/console/runs/{at.run.number}"}
    return _aged(rendering.page(request, template, legend=facts, **about, **context), at)


def _aged(response: Response, at: _Glance) -> Response:
    """The page's script shows the report's age, which changes when nothing else does."""
    response.headers["Courier-Age"] = "" if at.age is None else str(at.age)
    return response


def _drawn(request: Request, template: str, at: _Glance, plane: Plane, caller: Caller) -> Response:
    held = reading.held(plane, at.run)
    return _page(
        request,
        template,
        at,
        p=picture.draw(at.examine(held), request.url.hostname or "this host"),
        members=sorted(held.digests),
        shards=at.shards,
        age=at.age,
        dataset=plane.datasets.by_terms(at.run.terms),
        # A provider may see the run, but not its dataset's page.
        own_dataset=caller.owner in (None, plane.datasets.owner(at.run.terms)),
        in_words=scores.in_words,
        tag=at.tag,
        drawn=time.time(),
        may_cancel=caller.role in (ACCESS["POST /console/runs/{number}/cancel"] or ()),
    )


@router.get("")
def run_page(request: Request, at: Glance, plane: Plane, caller: Caller) -> Response:
    return _drawn(request, "run.html", at, plane, caller)


@router.get("/live")
def live(request: Request, at: Glance, plane: Plane, caller: Caller, seen: str = "") -> Response:
    """Draw the diagram again, or answer 204 if nothing has changed since the tag `seen`."""
    if seen == at.tag:
        return _aged(Response(status_code=204), at)
    return _drawn(request, "run_live.html", at, plane, caller)


@router.get("/members/{name}")
def member(request: Request, name: str, at: Glance, plane: Plane) -> Response:
    """Show one member of the run, decoded."""
    held = reading.held(plane, at.run)
    exhibit = exhibits.of_member(at.examine(held), held, name)
    return _page(request, "run_evidence.html", at, exhibit=exhibit)


@router.get("/events/{kind}")
def event(request: Request, kind: str, at: Glance, plane: Plane) -> Response:
    """Show one of the run's ledger events."""
    exhibit = exhibits.of_event(plane.ledger.entries(at.run.number), kind)
    return _page(request, "run_evidence.html", at, exhibit=exhibit)


@router.get("/report")
def report(request: Request, at: Glance) -> Response:
    """Show the courier's latest report of the run."""
    return _page(request, "run_evidence.html", at, exhibit=exhibits.of_report(at.report))


@router.get("/bundle", dependencies=[Depends(trusted.read)])
def bundle(number: int, view: CallersView) -> Response:
    """Download the run's bundle."""
    return evaluator_routes.bundle(number, view)


@router.post("/cancel")
def cancel(number: int, view: CallersView) -> Response:
    """Cancel the run, and go back to its page."""
    view.cancel(number)
    return RedirectResponse(f"/console/runs/{number}", 303)
