"""The trust file for a page. A broken one is the service's fault, and the operator's business."""

from typing import Annotated

from fastapi import Depends

from heldout.errors import InputError
from heldout.formats.trust import Trust
from heldout_control import logs
from heldout_control.service.guard import Caller, Plane
from heldout_control.service.problems import Refusal
from heldout_control.service.wire import Problem


def read(plane: Plane, caller: Caller) -> Trust:
    """Return the trust file. If it is broken, answer 503, and tell only the operator why."""
    try:
        return plane.trust()
    except InputError as error:
        logs.event("trust-file-unusable", cause=str(error).partition("\n")[0])
        if caller.role == "operator":
            message = f"the trust file needs correcting: {error}"
            raise Refusal(503, Problem(error="unavailable", message=message)) from None
        raise OSError("its trust file needs correcting") from None


Trusted = Annotated[Trust, Depends(read)]
