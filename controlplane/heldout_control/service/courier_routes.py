"""`CourierPlane` as routes."""

from typing import Annotated

from fastapi import Query, Response

from heldout.formats.record import Summary
from heldout_control.interface import Work
from heldout_control.service import guard, uploads, wire
from heldout_control.service.guard import Plane
from heldout_control.storage.file_store import PIECE

router = guard.router("/v1/courier", "courier")
results = uploads.router(
    "/v1/courier/results", "results", lambda plane, caller: plane.results.for_sender(caller.name)
)


@router.get("/work")
def work(plane: Plane, only: int = 0) -> Work:
    """List the runs that have no record yet, oldest first."""
    return plane.work(only or None)


@router.post("/reports", status_code=204)
def report(body: wire.Reports, plane: Plane) -> None:
    """Store the courier's latest report of each run."""
    plane.report({row.run: row.report for row in body.reports})


@router.get("/blobs/{digest}", response_class=Response, responses={200: uploads.OCTETS})
def read_blob(
    digest: str, offset: uploads.Offset, size: Annotated[int, Query(ge=0, le=PIECE)], plane: Plane
) -> Response:
    """Read one piece of an uploaded file."""
    return Response(plane.read_blob(digest, offset, size), media_type="application/octet-stream")


@router.get("/runs/{number}/plan")
def plan(number: int, plane: Plane) -> wire.Envelope:
    """Return the run's signed plan."""
    return wire.Envelope(envelope=plane.plan(number))


@router.post("/runs/{number}/claim")
def claim(number: int, body: wire.Claim, plane: Plane) -> wire.Taken:
    """Claim the run for submission. Only the first token takes it, and its holder submits once."""
    return wire.Taken(taken=plane.claim(number, body.token))


@router.post("/runs/{number}/events")
def note(number: int, body: wire.Note, plane: Plane) -> wire.Taken:
    """Log an event of the run. It is not taken if the run has this event already, or has ended."""
    taken = plane.note(number, body.kind, body.documents, job=body.job, stop=body.stop)
    return wire.Taken(taken=taken)


@router.post("/runs/{number}/key")
def request_key(number: int, body: wire.KeyAsk, plane: Plane) -> wire.KeyReply:
    """Pass on a job's key request. `answer` is null until the evaluator's broker has answered."""
    return wire.KeyReply(answer=plane.request_key(number, body.members))


@router.post("/runs/{number}/close")
def close(number: int, body: wire.Closing, plane: Plane) -> Summary:
    """End the run in a signed record, with the evidence that its job left."""
    return plane.close(number, body.from_node, body.job, body.stop, body.results)
