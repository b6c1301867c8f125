"""The audit's checks by name, and the faults found under each."""

from collections import Counter, defaultdict

from heldout.formats.base import printable
from heldout.verdict.verifier import Check

# What each says when it passes, in the order of the output.
PASSED = {
    "export": "the export is whole and well formed",
    "checkpoint": "a trusted ledger signed the checkpoint",
    "witnesses": "the checkpoint has the witnesses that the trust file requires",
    "root": "the leaves give the checkpoint's root",
    "no-fork": "no checkpoint that you hold shows another history",
    "held-checkpoints": "the export covers each checkpoint that you hold",
    "complete": "no hidden leaf belongs to an exported dataset",
    "terms": "each dataset begins with terms that a trusted evaluator signed",
    "one-terms": "no ciphertext in the export has two sets of terms",
    "event-order": "each run's events are in order, with at most one of a kind",
    "run-numbers": "run numbers rise, and skip no more than other datasets can have taken",
    "plans": "an evaluator whom the terms name signed each admitted plan",
    "sequence-numbers": "no sequence number was admitted twice, or is missing without a note",
    "release-signatures": "the terms' broker signed each release, for its run's request",
    "release-numbers": "no release number is repeated, or is missing without a note",
    "release-limit": "the releases are within the terms' limit",
    "revoked-datasets": "nothing was admitted or resumed after a revocation, and no key went out",
    "restores": "nothing was admitted between a restore and its resumption",
    "records": "each record passes every check of `heldout verify`",
    "unrecorded-releases": "each run that got the key has a record",
    "bundles": "each bundle that you hold verifies, and is a run in this export",
    "counted-shards": "each shard that you hold is the first scored attempt at its shard",
    "required-dataset": "the export shows the dataset that you named",
    "required-max-releases": "the releases are within your limit",
}
_FAULTS_SHOWN = 5


class Tally:
    def __init__(self) -> None:
        self._shown: dict[str, list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def require(self, check: str, holds: object, fault: str) -> bool:
        if not holds:
            self.fail(check, fault)
        return bool(holds)

    def fail(self, check: str, fault: str) -> None:
        assert check in PASSED
        self._counts[check] += 1
        if self._counts[check] <= _FAULTS_SHOWN:
            self._shown[check].append(printable(fault))

    @property
    def failed(self) -> set[str]:
        return set(self._counts)

    def check(self, name: str) -> Check:
        if name not in self._counts:
            return Check(name, "passed", PASSED[name])
        more = self._counts[name] - _FAULTS_SHOWN
        faults = self._shown[name] + [f"and {more} more"] * (more > 0)
        return Check(name, "failed", "; ".join(faults))
