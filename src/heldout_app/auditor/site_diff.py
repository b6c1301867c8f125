"""What changed at a site between two runs, from the evidence in their verified bundles."""

from pathlib import Path

from heldout import comparison
from heldout.errors import InputError
from heldout.formats.trust import Trust
from heldout_app.auditor import bundle_checks


def differences(first: Path, second: Path, trust: Trust) -> dict[str, tuple[object, object]]:
    """Verify two bundles, and return both values of each site setting that differs.

    None stands for a setting that a run lacks. Raises InputError if a run reached no node.
    """
    before, after = _settings(first, trust), _settings(second, trust)
    names = comparison.differing([before], [after])
    return {name: (before.get(name), after.get(name)) for name in names}


def _settings(path: Path, trust: Trust) -> comparison.Facts:
    verdict, checked = bundle_checks.verified(path, trust)
    if checked.plan and (settings := comparison.flatten(checked.plan.body, checked).site):
        return settings
    raise InputError(f"run {verdict.run} in {path} reached no node. Choose a run that did.")
