"""The desk that hands out bundles, and says so when one has lost its sealed results."""

from pathlib import Path

from heldout.formats.record import Member
from heldout_control.desk import Desk
from heldout_control.interface import Unknown


class BundleDesk(Desk):
    def bundle(self, number: int) -> dict[str, bytes | Path]:
        """Raises Unknown if the results are gone. A client would wait for an OSError to pass."""
        members = super().bundle(number)
        results = members.get(Member.RESULTS)
        if isinstance(results, Path) and not results.is_file():
            raise Unknown(
                f"the sealed results of run {number} are gone from the control plane, and its "
                "bundle does not verify without them. Use a bundle that was fetched earlier, or "
                f"ask the operator to put results/{results.name} back from a backup. "
                f"`heldout status {number}` still shows how the run ended."
            )
        return members
