"""Hands an audit's costly steps to workers, and uses their results in the ledger's order.

The audit reads on while they work. What it finds does not depend on how far ahead it has read, so
it is the same with any number of workers.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from heldout.audit.examiner import Examiner
from heldout.errors import EvidenceError

T = TypeVar("T")
_Step = Callable[[Examiner], T]
_Use = Callable[[Callable[[], T]], None]  # its argument returns the result, or raises the fault

# A batch is about a tenth of a second's work.
BATCH_STEPS = 96
BATCH_BYTES = 1 << 20


class Workers(Protocol):
    """Whatever does the jobs. It may pickle a job and its result."""

    count: int  # of the jobs that it can hold at once

    def send(self, job: Callable[[], Any]) -> None: ...

    def receive(self) -> Any:
        """Wait for the result of the oldest job that it holds."""


class Alone:
    """The audit as its own one worker."""

    count = 1

    def send(self, job: Callable[[], Any]) -> None:
        self._job = job

    def receive(self) -> Any:
        return self._job()


class Backlog:
    def __init__(self, examiner: Examiner, workers: Workers) -> None:
        self.examiner, self._workers = examiner, workers
        self._steps: list[_Step[Any]] = []  # this and the next two are of the unsent batch
        self._uses: list[_Use[Any]] = []
        self._bytes = 0
        self._sent: deque[list[_Use[Any]]] = deque()

    def add(self, step: _Step[T], size: int, use: _Use[T]) -> None:
        """Have a step taken on `size` bytes of documents, and call `use` in its turn."""
        self._steps.append(step)
        self._uses.append(use)
        self._bytes += size
        if len(self._steps) >= BATCH_STEPS or self._bytes >= BATCH_BYTES:
            self._send()

    def in_turn(self, action: Callable[[], object]) -> None:
        """Call `action` once the result of each earlier step has been used."""

        def use(_: Callable[[], None]) -> None:
            action()

        self.add(_no_step, 0, use)

    def finish(self) -> None:
        """Use the result of every step."""
        if self._steps:
            self._send()
        while self._sent:
            _use_all(self._sent.popleft(), self._workers.receive())

    def _send(self) -> None:
        uses, results = [], []
        if len(self._sent) == self._workers.count:
            uses, results = self._sent.popleft(), self._workers.receive()
        self._workers.send(partial(_results, self.examiner, self._steps))
        self._sent.append(self._uses)
        self._steps, self._uses, self._bytes = [], [], 0
        _use_all(uses, results)  # only now, so that the worker does not wait for this


def _no_step(_: Examiner) -> None:
    return None


def _results(examiner: Examiner, steps: list[_Step[T]]) -> list[T | EvidenceError]:
    results: list[T | EvidenceError] = []
    for step in steps:
        try:
            results.append(step(examiner))
        except EvidenceError as error:
            results.append(EvidenceError(str(error)))  # not every subclass can be unpickled
    return results


def _use_all(uses: list[_Use[T]], results: list[T | EvidenceError]) -> None:
    for use, result in zip(uses, results, strict=True):
        use(partial(_unless_fault, result))


def _unless_fault(result: T | EvidenceError) -> T:
    if isinstance(result, EvidenceError):
        raise result
    return result
