"""Carries a job's key request to the control plane, and the answer back."""

from collections.abc import Collection

from heldout.errors import ReasonError
from heldout.formats.exchange import Exchange
from heldout_control.courier.run_context import RunContext
from heldout_control.courier.run_folder import lacking_for_key
from heldout_control.interface import AWAITS

# A job waits 600 s. A release that is signed in the last moments would reach it too late.
BROKER_SECONDS = 570


class KeyExchange:
    """Carries a run's request for one key, and its answer."""

    def __init__(self, context: RunContext, exchange: Exchange) -> None:
        self._context, self._exchange = context, exchange
        self._whole: dict[str, bytes] | None = None
        self._answered = False

    def step(self, present: Collection[str]) -> str | None:
        """Pass on the request or the answer, and return what it waits for, if anything.

        `present` names the messages that are in the run's folder.
        """
        context, exchange = self._context, self._exchange
        if exchange.request not in present or (self._answered and exchange.answer in present):
            return None
        messages = self._whole or context.run_folder.read(exchange.for_key)
        # A run asks once, so a request goes only when it is whole or will not become so.
        if not (lacking := lacking_for_key(messages, exchange.request)):
            self._whole = messages
        elif not context.waited(exchange.request, context.shared.site.receipt_seconds):
            return f"waiting for the whole of {lacking}"
        try:
            answer = context.shared.plane.request_key(context.run.number, messages)
        except ReasonError as error:
            context.stop(error.code, error.detail)
            return None
        if not answer:
            too_late = context.waited(exchange.answer, BROKER_SECONDS)
            return "the key broker did not answer in time" if too_late else AWAITS[exchange.input]
        context.run_folder.put(exchange.answer, answer.encode())
        self._answered = True
        return None
