"""What witnesses, and those who wait for them, ask of the ledger."""

from heldout_control.interface import Offer, SignedNote
from heldout_control.service import guard, uploads, wire
from heldout_control.service.guard import Plane

router = guard.router("/v1/ledger", "witness")


@router.get("/offer")
def offer(plane: Plane, since: uploads.Offset = 0) -> Offer:
    """Return the checkpoint to cosign next, for a witness whose last one had `since` events."""
    return plane.cosignatures.offer(since)


@router.get("/checkpoint")
def checkpoint(plane: Plane, size: uploads.Offset = 0) -> SignedNote:
    """Return the checkpoint of exactly this size, without cosignatures."""
    return SignedNote(checkpoint=plane.cosignatures.at(size))


@router.get("/cosigned")
def cosigned(plane: Plane, covering: uploads.Offset = 0) -> SignedNote:
    """Return the best-cosigned checkpoint of at least this size, or else the latest."""
    return SignedNote(checkpoint=plane.cosignatures.best(covering)[1])


@router.post("/cosignatures", status_code=204)
def cosign(body: wire.Cosignature, plane: Plane) -> None:
    """Store a trusted witness's cosignature of the checkpoint of this size."""
    plane.cosignatures.add(body.size, body.line.encode())
