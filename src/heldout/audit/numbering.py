"""A dataset's two counts: the broker's of releases, and each evaluator's of plans.

The operator signs neither, so a run that was kept out of the ledger leaves a gap in them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from heldout.audit.checks import Tally


def _gaps(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each stretch that is missing, counting from 1."""
    previous = 0
    for number in sorted(numbers):
        if number > previous + 1:
            yield previous + 1, number - 1
        previous = number


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


@dataclass
class Releases:
    name: str
    tally: Tally
    runs: dict[int, int] = field(default_factory=dict)  # by the release's number
    resumed: int = 0  # the highest count that a `resumed` event gave

    @property
    def count(self) -> int:
        return max([self.resumed, *self.runs])

    def add(self, number: int, run: int, spent: int) -> None:
        """`spent` is what `resumed` was when the run asked."""
        fresh = self.runs.setdefault(number, run) == run and number > spent
        self.tally.require("release-numbers", fresh, f"run {run} got release {number} again")

    def close(self) -> Iterator[str]:
        """Yields notes."""
        for first, last in _gaps([*self.runs, self.count + 1]):
            if self.tally.require(
                "release-numbers",
                last <= self.resumed,
                f"{self.name}: release {_span(max(first, self.resumed + 1), last)} is not in the "
                "ledger: a run may be hidden",
            ):
                yield (
                    f"Release {_span(first, last)} is not in the ledger. The dataset's owner has "
                    "declared it spent. What it scored is unknown."
                )


@dataclass
class Sequences:
    name: str
    tally: Tally
    _seen: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # by signer
    _admitted: set[tuple[str, int]] = field(default_factory=set)
    _notes: list[str] = field(default_factory=list)
    declared: dict[str, int] = field(default_factory=dict)  # by signer, in a resumption

    def add(self, signer: str, number: int, run: int, *, admitted: bool) -> None:
        if admitted:
            fault = f"run {run} was admitted with sequence number {number}, as another run was"
            self.tally.require("sequence-numbers", (signer, number) not in self._admitted, fault)
            self._admitted.add((signer, number))
        if number in self._seen[signer]:
            self._notes.append(
                f"Run {run} repeats sequence number {number}, admitted once at most."
            )
        self._seen[signer].add(number)

    def close(self) -> Iterator[str]:
        """Yields notes."""
        yield from self._notes
        for signer, seen in self._seen.items():
            for first, last in _gaps(seen):
                missing = f"sequence number {_span(first, last)} of {signer} is not in the ledger"
                if self.tally.require(
                    "sequence-numbers",
                    last <= self.declared.get(signer, 0),
                    f"{self.name}: {missing}: a run may be hidden, or a signed plan was given up. "
                    "Ask the evaluator",
                ):
                    yield (
                        f"The plan with {missing}. The owner resumed the dataset after signing it. "
                        "Ask them what became of it."
                    )
