"""What the harness is told, and what is counted, when a call does not go through."""

import json
from http import HTTPStatus

from .framing import Reply, write_reply
from .peer import Cause, Fault, Side
from .tally import Refusal

# A harness that simply went away has no row: there is nobody to tell.
_ANSWERS: dict[tuple[Side, Cause], tuple[int, Refusal | None, str]] = {
    ("harness", "malformed"): (400, "refused", "the request is malformed"),
    ("harness", "route"): (404, "refused", "the plan does not admit this method and path"),
    ("harness", "timeout"): (408, "refused", "the request took longer than the plan allows"),
    ("harness", "too_large"): (413, "too_large", "the request is over the plan's body limit"),
    ("harness", "budget"): (429, "over_budget", "the plan's call budget is spent"),
    ("model", "closed"): (502, None, "the model closed the connection or is not listening"),
    ("model", "malformed"): (502, None, "the model's reply is not acceptable"),
    ("model", "too_large"): (502, "too_large", "the model's reply is over the plan's body limit"),
    ("model", "budget"): (502, "over_budget", "the plan's limit on reply bytes is spent"),
    ("model", "timeout"): (504, None, "the model took longer than the plan allows"),
}
_NEXT_STEPS: dict[Cause, str] = {
    "route": "Check model.routes or model.protocol",
    "timeout": "Raise limits.call_seconds",
    "too_large": "Raise limits.body_bytes",
    "budget": "Raise limits.calls",
}


def counted_as(fault: Fault, forwarded: bool) -> Refusal | None:
    """The count that this fault adds to, besides `failed` for a call that was forwarded."""
    _, refusal, _ = _ANSWERS.get((fault.side, fault.cause), (0, None, ""))
    return None if forwarded and refusal == "refused" else refusal


def explain(fault: Fault) -> tuple[int, str] | None:
    """The status, and the cause with the plan key that would mend it; None if nobody is told."""
    if (fault.side, fault.cause) not in _ANSWERS:
        return None
    status, _, message = _ANSWERS[fault.side, fault.cause]
    if fault.detail:
        message += f": {fault.detail}"
    if (fault.side, fault.cause) == ("model", "budget"):
        message += ". Raise limits.reply_bytes."
    elif step := _NEXT_STEPS.get(fault.cause):
        message += f". {step}."
    return status, message


def write_refusal(fault: Fault, with_body: bool, keep_alive: bool) -> bytes:
    """A whole reply with a JSON error; empty if the harness is gone."""
    if (answer := explain(fault)) is None:
        return b""
    status, message = answer
    error = {"type": "heldout_relay", "code": f"{fault.side}_{fault.cause}", "message": message}
    body = json.dumps({"error": error}).encode()
    reply = Reply(
        status=status,
        reason=HTTPStatus(status).phrase.encode(),
        fields=b"Content-Type: application/json\r\n",
        length=len(body),
        chunked=False,
        has_body=with_body,
        keep_alive=keep_alive,
    )
    return write_reply(reply, False, keep_alive) + (body if with_body else b"")
