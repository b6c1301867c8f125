"""Brings a plan's ciphertext, images and inputs from the control plane to the spool."""

from contextlib import suppress
from functools import partial

from heldout.errors import InputError
from heldout.formats.plan import Plan
from heldout_control.courier.retry import SiteUnavailable, at_site
from heldout_control.courier.transfers import Worker, copy
from heldout_control.interface import CourierPlane, NotFound
from heldout_control.transport.base import SpoolBlobs

_OFFERED = "the offered model"


class Missing(Exception):
    """A file is neither in the spool nor at the control plane. Its owner may yet send it."""


class Staging:
    def __init__(self, plane: CourierPlane, blobs: SpoolBlobs) -> None:
        self._plane, self._blobs, self._worker = plane, blobs, Worker()

    def under_way(self, plan: Plan) -> str | None:
        """What is still being copied. Runs that need the same file share one transfer."""
        for digest, (what, size) in _files(plan).items():
            if digest in self._worker or self._wanted(digest, size, what):
                if not (task := self._worker.poll(digest, partial(self._fetch, digest, size))):
                    return what
                task.result()
        return None

    def drop_changed(self, plan: Plan) -> None:
        """After the node found a file changed. Queued jobs may need the others."""

        def check() -> None:
            for digest in _files(plan):
                with suppress(OSError):
                    self._blobs.drop_if_changed(digest)

        self._worker.poll(plan.nonce, check)

    def await_drop(self, plan: Plan) -> None:
        self._worker.drain(plan.nonce)

    def _wanted(self, digest: str, size: int, what: str) -> bool:
        with at_site():
            held = self._blobs.held(digest)
        if held.whole and held.size == size:
            return False
        with suppress(NotFound):
            # Only the control plane's copy shows that the spool's size is wrong, not the plan's.
            if len(self._plane.read_blob(digest, size - 1, 2)) == 1:
                return True
        if held.whole:
            return False  # the node will refuse it
        raise Missing(
            f"waiting for {what} ({digest}), which is neither in the spool nor at the "
            f"control plane: the {'provider' if what == _OFFERED else 'evaluator'} must send it"
        )

    def _fetch(self, digest: str, size: int) -> None:
        try:
            with at_site():
                if (held := self._blobs.held(digest)).whole and held.size != size:
                    self._blobs.drop(digest)
                self._blobs.require_room(digest, size)
                copy(partial(self._plane.read_blob, digest), size, self._blobs, digest)
        except InputError as error:
            raise SiteUnavailable(str(error)) from None


def _files(plan: Plan) -> dict[str, tuple[str, int]]:
    files = {plan.ciphertext: ("the sealed data", plan.data.size)}
    for role, part in plan.parts().items():
        what = _OFFERED if part.sealed else f"the {role}'s image"
        files[part.image.digest] = (what, part.image.size)
        files |= {b.digest: (f"the {role}'s input {n}", b.size) for n, b in part.inputs.items()}
    return files
