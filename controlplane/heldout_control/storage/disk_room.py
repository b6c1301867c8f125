"""Shares the control plane's disk between the ledger, the results of open runs, and uploads.

A run holds its reservation from its claim to its record. Reservations are worked out from the
ledger, so every process sees the same ones and a crash leaves none behind.
"""

import errno
import shutil
from pathlib import Path

from heldout import statements
from heldout.bundle import MAX_RESULTS_BYTES
from heldout.crypto import age
from heldout.encoding import size_in_words
from heldout.formats.plan import Limits, Plan
from heldout.formats.record import Member
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.runs import Runs

_LEDGER_BYTES = 32 << 20
_BYTES_PER_FILE = 10 << 10  # its headers and its line in the execution record, at the longest name
_BYTES_PER_CALL = 202  # its line in the relay's log
_OTHER_BYTES = 32 << 20  # three images' inventories, and the runner's own notes

# A run that was denied its key has only the logs of its start to bring back.
_PLANS_WITH_EVENT = """SELECT plan FROM runs INDEXED BY runs_by_outcome WHERE outcome IS NULL
    AND EXISTS (SELECT 1 FROM events WHERE events.run = runs.run AND kind IN (?, 'requested'))
    AND NOT EXISTS (SELECT 1 FROM events WHERE events.run = runs.run AND kind = 'denied')"""


def largest_results(limits: Limits) -> int:
    """Return the most bytes that a run's sealed results can take, padded to a power of two."""
    packed = limits.out_bytes + limits.out_files * _BYTES_PER_FILE + 2 * limits.log_bytes
    packed += limits.calls * _BYTES_PER_CALL + _OTHER_BYTES
    return min(age.encrypted_size(1 << (packed - 1).bit_length()), MAX_RESULTS_BYTES)


class Room:
    """Works out how much of the disk is reserved, and whether one more run fits."""

    def __init__(self, ledger: Ledger, results: Path) -> None:
        self._ledger, self._runs, self._results = ledger, Runs(ledger), results
        self._largest: dict[str, int] = {}  # by the plan's digest

    def reserve(self, number: int) -> None:
        """Raises OSError unless this run's results fit beside those of the runs ahead of it.

        Before the key, only runs that have asked for theirs are ahead. If another program has
        taken the room since the claims, some runs can then still go on.
        """
        run = self._runs.get(number)
        plan = run.documents[Member.PLAN]
        ahead = self._holders("requested" if "submitting" in run else "submitting") - {plan}
        kept = self.for_ledger() + sum(map(self._reservation, ahead))
        spare = max(0, shutil.disk_usage(self._results).free - kept)
        if spare < (needed := self._reservation(plan)):
            raise OSError(
                errno.ENOSPC,
                f"the disk is nearly full: run {number} needs {size_in_words(needed)} for its "
                f"results, and {size_in_words(spare)} is spare. Lower the plan's [limits], or "
                "have the operator run `heldout prune`",
            )

    def for_ledger(self) -> int:
        """The bytes that even results must leave free, so that a record can always be written."""
        return min(_LEDGER_BYTES, self._disk_size() // 16)

    def reserved(self, folder: Path) -> int:
        """The bytes that files put in this folder must leave free for the ledger and results.

        That is at least the room for one run with the default limits, so that uploads cannot
        keep every run from starting.
        """
        if folder.stat().st_dev != self._results.stat().st_dev:
            return 0
        held = sum(map(self._reservation, self._holders("submitting")))
        return self.for_ledger() + max(held, self._capped(largest_results(Limits())))

    def _holders(self, since: str) -> set[str]:
        """The plans of the open runs that have come as far as this event."""
        return {plan for (plan,) in self._ledger.db.rows(_PLANS_WITH_EVENT, since)}

    def _reservation(self, plan: str) -> int:
        if plan not in self._largest:
            limits = statements.unverified(Plan, self._ledger.document(plan)).limits
            self._largest[plan] = largest_results(limits)
        return self._capped(self._largest[plan])

    def _capped(self, size: int) -> int:
        """Most results are far below their limit, and a small disk must still serve those."""
        return min(size, self._disk_size() // 2)

    def _disk_size(self) -> int:
        return shutil.disk_usage(self._results).total
