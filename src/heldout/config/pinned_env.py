"""The variables that would otherwise make a result depend on the machine, or on the hour."""

import re
from collections.abc import Mapping

_THREADS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")


def pinned(seed: int, cpus: int | None, changes: Mapping[str, str | bool]) -> dict[str, str]:
    """What model and harness both get. The node's own cores are no default: they vary."""
    values: dict[str, str | bool] = {
        "TZ": "UTC",
        "LANG": "C.UTF-8",
        "LC_ALL": "C.UTF-8",
        "SOURCE_DATE_EPOCH": "315532800",  # 1980, the earliest time that a zip can hold
        "PYTHONHASHSEED": str(seed),
        "HELDOUT_SEED": str(seed),
        **{f"{library}_NUM_THREADS": str(cpus or 1) for library in _THREADS},
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        **changes,
    }
    return {name: value for name, value in values.items() if isinstance(value, str)}


NAMES = tuple(pinned(0, None, {}))


def changed(given: Mapping[str, str], cpus: int | None) -> dict[str, str]:
    """The variables of a signed plan that have other values than its seed and cores give."""
    seed = given.get("HELDOUT_SEED") or given.get("PYTHONHASHSEED") or ""
    usual = pinned(int(seed) if re.fullmatch("[0-9]{1,10}", seed) else 0, cpus, {})
    return {name: value for name, value in given.items() if usual.get(name) != value}
