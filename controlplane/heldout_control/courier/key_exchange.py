"""Carries a job's key request to the control plane, and the answer back."""

from collections.abc import Collection

from heldout import spool
from heldout.errors import ReasonError
from heldout.formats.record import Member
from heldout_control.courier.run_context import RunContext
from heldout_control.courier.run_folder import lacking_for_key
from heldout_control.interface import AWAITS_BROKER

# A job waits 600 s. A release that is signed in the last moments would reach it too late.
BROKER_SECONDS = 570


class KeyExchange:
    """Carries one run's key request and its answer."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._whole: dict[str, bytes] | None = None
        self._answered = False

    def step(self, present: Collection[str]) -> str | None:
        """Pass on the request or the answer, and return what it waits for, if anything.

        `present` names the messages that are in the run's folder.
        """
        context = self._context
        if Member.REQUEST not in present or (self._answered and spool.ANSWER in present):
            return None
        messages = self._whole or context.run_folder.read(Member.FOR_KEY)
        # A run asks once, so a request goes only when it is whole or will not become so.
        if not (lacking := lacking_for_key(messages)):
            self._whole = messages
        elif not context.waited("request", context.shared.site.receipt_seconds):
            return f"waiting for the whole of {lacking}"
        try:
            answer = context.shared.plane.request_key(context.run.number, messages)
        except ReasonError as error:
            context.stop(error.code, error.detail)
            return None
        if not answer:
            too_late = context.waited("broker", BROKER_SECONDS)
            return "the key broker did not answer in time" if too_late else AWAITS_BROKER
        context.run_folder.put(spool.ANSWER, answer.encode())
        self._answered = True
        return None
