"""`EvaluatorPlane` as routes. Handlers block, so FastAPI runs them in threads."""

import io
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any, cast

from fastapi import Query
from fastapi.responses import JSONResponse, StreamingResponse

from heldout.bundle import zipping
from heldout.formats.base import printable
from heldout.formats.offer import PROVIDER
from heldout.formats.v1 import words
from heldout.reasons import REFUSALS, explain
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import Consistency, DatasetView, KeyCase, RunStatus, SiteView
from heldout_control.service import guard, uploads, wire
from heldout_control.service.guard import CallersView

router = guard.router("/v1", "evaluator")
blobs = uploads.router(
    "/v1/blobs", "blobs", lambda plane, caller: EvaluatorView(plane, caller.owner).blobs
)


@router.get("/site", response_model=SiteView)
def site_view(view: CallersView, versions: bool = False) -> JSONResponse:
    """Plan versions, network switches and providers need `versions`: first clients refuse them."""
    shown = view.site_view(providers=versions)
    fields = shown.model_dump(mode="json")
    return JSONResponse(fields if versions else fields | {"site": shown.site.for_first_release()})


@router.get("/datasets")
def datasets(view: CallersView, versions: bool = False) -> list[DatasetView]:
    """Offers are listed only with `versions`, since the first clients refuse them."""
    return [found for found in view.datasets() if versions or found.key_holder != PROVIDER]


@router.post("/datasets")
def register(body: wire.Registration, view: CallersView) -> DatasetView:
    """`data_key` is encrypted to the site's `recipient`, or null if the evaluator holds it."""
    return view.register(body.envelope, body.data_key)


@router.get("/datasets/{ciphertext}")
def dataset(ciphertext: str, view: CallersView) -> DatasetView:
    return view.dataset(ciphertext)


@router.post("/datasets/{ciphertext}/revoke")
def revoke(ciphertext: str, view: CallersView) -> DatasetView:
    return view.revoke(ciphertext)


@router.post("/datasets/{ciphertext}/resume")
def resume(ciphertext: str, body: wire.Envelope, view: CallersView) -> DatasetView:
    return view.resume(ciphertext, body.envelope)


@router.get("/offers/{terms}")
def offer(terms: str, view: CallersView) -> DatasetView:
    """Anybody's offer, for a caller who has its file. `terms` is that file's SHA-256."""
    return view.offer_named(terms)


@router.get("/runs")
def runs(
    view: CallersView,
    before: uploads.Offset = 0,
    limit: Annotated[int, Query(ge=1, le=wire.PAGE)] = 50,
    versions: bool = False,
) -> list[RunStatus]:
    """Newest first."""
    return [_in_known_words(run, versions) for run in view.runs(before or None, limit)]


def _in_known_words(run: RunStatus, versions: bool) -> RunStatus:
    """The first clients refuse a reason that they do not know, so they get it as a detail."""
    if versions or run.reason is None or run.reason in words.REASONS:
        return run
    stand_in = "key-refused" if run.reason in REFUSALS else "job-failed"
    detail = printable(explain(run.reason, run.detail))
    return run.model_copy(update={"reason": stand_in, "detail": detail})


@router.post("/runs")
def admit(body: wire.Envelope, view: CallersView) -> wire.Admitted:
    """A refused plan gets a number too. The run's status says why."""
    return wire.Admitted(run=view.admit(body.envelope))


@router.get("/runs/{number}")
def status(number: int, view: CallersView, versions: bool = False) -> RunStatus:
    return _in_known_words(view.status(number), versions)


@router.get("/runs/{number}/plan")
def plan(number: int, view: CallersView) -> wire.Envelope:
    return wire.Envelope(envelope=view.plan(number))


@router.post("/runs/{number}/approval")
def approve(number: int, body: wire.Approval, view: CallersView) -> RunStatus:
    """This lets the job start, or stops the run. The provider's broker decides about the key."""
    return view.approve(number, body.approved)


@router.post("/runs/{number}/cancel")
def cancel(number: int, view: CallersView) -> RunStatus:
    return view.cancel(number)


@router.get(
    "/runs/{number}/bundle",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": {}}}},
)
def bundle(number: int, view: CallersView) -> StreamingResponse:
    pieces = _zipped(view.bundle(number))
    first = next(pieces)  # opens the results while an error can still be the reply
    name = {"Content-Disposition": f'attachment; filename="run-{number}.zip"'}
    return StreamingResponse(chain([first], pieces), headers=name, media_type="application/zip")


class _Outbox(io.RawIOBase):
    """Cannot seek, so zipfile never goes back to what has been sent."""

    def __init__(self) -> None:
        self._waiting: list[bytes] = []

    def write(self, data: Any) -> int:
        self._waiting.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        taken, self._waiting = self._waiting, []
        return b"".join(taken)


def _zipped(members: Mapping[str, bytes | Path]) -> Iterator[bytes]:
    outbox = _Outbox()
    for _ in zipping(cast(IO[bytes], outbox), members):
        yield outbox.take()
    yield outbox.take()


@router.get("/ledger/consistency")
def consistency(view: CallersView, since: uploads.Offset = 0) -> Consistency:
    return view.consistency(since)


_JSON_LINES = "application/jsonl"
_EXPORT: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {_JSON_LINES: {}}}},
}


@router.get("/ledger/export", **_EXPORT)
def export(view: CallersView, head: bool = False) -> StreamingResponse:
    """Every dataset that the caller may see in full, and the others' leaves alone."""
    return StreamingResponse(view.export(None, head=head), media_type=_JSON_LINES)


@router.get("/ledger/export/{ciphertext}", **_EXPORT)
def export_dataset(ciphertext: str, view: CallersView, head: bool = False) -> StreamingResponse:
    return StreamingResponse(view.export(ciphertext, head=head), media_type=_JSON_LINES)


@router.get("/broker/cases")
def key_cases(view: CallersView) -> list[KeyCase]:
    return view.key_cases()


@router.post("/broker/answers")
def log_answer(body: wire.BrokerAnswer, view: CallersView) -> wire.Answered:
    """`logged` is null unless it is a release whose run can still take the key."""
    return wire.Answered(logged=view.log_answer(body.statement, body.since))


@router.post("/broker/keys", status_code=204)
def give_key(body: wire.KeyGift, view: CallersView) -> None:
    view.give_key(body.release, body.wrapped_key)
