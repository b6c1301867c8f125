"""A `Receiver` as routes: for the evaluator's blobs, and for the courier's results."""

import threading
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from heldout_control.interface import Held, Receiver
from heldout_control.plane import ControlPlane
from heldout_control.service import guard
from heldout_control.service.credentials import Credential
from heldout_control.service.guard import Caller, Plane

Offset = Annotated[int, Query(ge=0, lt=2**53)]
OCTETS = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


_LOCKS = [threading.Lock() for _ in range(256)]


def _turn(caller: Credential, digest: str) -> threading.Lock:
    """A piece written during a commit would put other bytes under a digest that all share."""
    return _LOCKS[hash((caller.name, digest)) % len(_LOCKS)]


async def _piece(request: Request) -> bytes:
    return await request.body()


def router(
    prefix: str, tag: str, receiver: Callable[[ControlPlane, Credential], Receiver]
) -> APIRouter:
    """Make the three routes of a resumable upload. `receiver` gives each caller's store."""
    routes = guard.router(prefix, tag)

    @routes.get("/{digest}")
    def held(digest: str, plane: Plane, caller: Caller) -> Held:
        """Say how much of the file has arrived."""
        return receiver(plane, caller).held(digest)

    @routes.put("/{digest}", status_code=204, openapi_extra={"requestBody": OCTETS})
    def append(
        digest: str,
        offset: Offset,
        piece: Annotated[bytes, Depends(_piece)],
        plane: Plane,
        caller: Caller,
    ) -> None:
        """Write one piece of the file, at this offset."""
        with _turn(caller, digest):
            receiver(plane, caller).append(digest, offset, piece)

    @routes.post("/{digest}/commit", status_code=204)
    def commit(digest: str, plane: Plane, caller: Caller) -> None:
        """Name the file if it has this SHA-256, and otherwise drop its pieces."""
        with _turn(caller, digest):
            receiver(plane, caller).commit(digest)

    return routes
