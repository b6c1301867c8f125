"""Runs a joined home's own broker against its control plane, with outbound requests only."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from heldout import statements
from heldout.encoding import sha256
from heldout.errors import HeldoutError
from heldout.formats.base import printable
from heldout.formats.node import Release
from heldout.reasons import explain
from heldout_app.evaluator import dataset_checks
from heldout_app.home.home import Home
from heldout_control.keys.broker import LedgerRewound
from heldout_control.keys.release_log import read_answer

_FRESH_SECONDS = 10  # for which a list of cases is believed


class BrokerLoop:
    def __init__(self, home: Home, say: Callable[[str], None]) -> None:
        self._home, self._say = home, say
        self._told: set[bytes | str] = set()

    def step(self) -> None:
        """Answer what waits. Raises LedgerRewound, and OSError if the plane cannot be reached."""
        broker, plane = self._home.broker, self._home.view
        dataset_checks.follow(self._home)
        for statement in broker.undelivered():
            with self._surviving("an earlier answer"):
                self._tell("delivering an answer", statement)
                broker.deliver(plane, statement)
        cases, listed = plane.key_cases(), time.time()  # a monotonic clock would miss a sleep
        for case in cases:
            if time.time() > listed + _FRESH_SECONDS:
                break  # the job may have given up since, so the next step asks again
            if broker.answers_for(case.broker):
                with self._surviving(f"run {case.run}"):
                    statement = broker.decide(case)
                    self._tell(f"run {case.run}", statement)
                    broker.deliver(plane, statement)

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """One bad case must not keep the others from their keys."""
        try:
            yield
        except LedgerRewound as error:
            raise dataset_checks.rewound(
                self._home, str(error), self._home.broker.checkpoint()
            ) from None
        except (HeldoutError, OSError) as error:
            line = printable(f"{what}: no key was handed over: {error}")
            self._once(line, line)

    def _tell(self, run: str, statement: bytes) -> None:
        answer = read_answer(statement)
        if isinstance(answer, Release):
            envelope = next(e for e in self._home.broker.envelopes() if sha256(e) == answer.terms)
            terms = statements.terms_in(envelope)
            count = f"release {answer.number} of {terms.max_runs or 'any number'}"
            line = f"released the key of {terms.name} ({count})"
        else:
            line = f"denied the key ({answer.reason}): {explain(answer.reason, answer.detail)}"
        self._once(statement, printable(f"{run}: {line}"))

    def _once(self, what: bytes | str, line: str) -> None:
        if what not in self._told:
            self._told.add(what)
            self._say(line)
