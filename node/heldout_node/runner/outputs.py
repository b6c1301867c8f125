"""Collects what the harness wrote, and reads its metrics."""

import math
from pathlib import Path

from heldout import archive, shards
from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.plan import Limits, Metric, Plan
from heldout.formats.shard import Share
from heldout_node.runner import printed_metric

_METRICS_BYTES = 1 << 18


def collect(out: Path, limits: Limits) -> list[archive.Entry]:
    """List what the harness left in /out. Raises `ReasonError` if it is too large or irregular."""
    try:
        return archive.scan(out, limits=archive.Limits(limits.out_bytes, limits.out_files))
    except archive.TooLarge as error:
        raise ReasonError("output-too-large", str(error)) from None
    except InputError as error:
        raise ReasonError("output-invalid", str(error)) from None


def read_metrics(
    out: list[archive.Entry], declared: dict[str, Metric], printed: bytes = b""
) -> dict[str, float]:
    """Return the rounded metrics: those with a pattern from `printed`, the rest from the file."""
    filed = {name for name, metric in declared.items() if not metric.pattern}
    found = _from_file(out, "metrics.json", filed) if filed else {}
    found |= {
        n: printed_metric.read(n, m.pattern, printed) for n, m in declared.items() if m.pattern
    }
    return {name: _rounded(name, found[name], metric) for name, metric in declared.items()}


def read_shares(out: list[archive.Entry], plan: Plan) -> dict[str, Share]:
    """Return a shard's counts of items. Raises `ReasonError`."""
    found, shares = _from_file(out, "counts.json", set(shards.counted(plan.metrics))), {}
    for name, value in found.items():
        try:
            shares[name] = Share.parse(value)
        except EvidenceError as error:
            raise ReasonError("metrics-invalid", f"{name} in counts.json: {error}") from None
        if shares[name].of > plan.limits.calls:  # which bounds what the counts can carry
            raise ReasonError("metrics-out-of-range", f"{name} has more items than limits.calls")
    return shares


def _from_file(out: list[archive.Entry], name: str, declared: set[str]) -> dict[str, object]:
    """The values of a JSON file, which must hold exactly these metrics."""
    file = next((e.path for e in out if e.name == name and not e.is_dir), None)
    if file is None:
        raise ReasonError("metrics-missing", f"there is no /out/{name}")
    if file.stat().st_size > _METRICS_BYTES:
        raise ReasonError("metrics-invalid", f"larger than {_METRICS_BYTES} bytes")
    try:
        found = read_json(file.read_bytes())
    except EvidenceError as error:
        raise ReasonError("metrics-invalid", str(error)) from None
    if not isinstance(found, dict):
        raise ReasonError("metrics-invalid", "not a JSON object")
    if undeclared := found.keys() - declared:
        raise ReasonError("metrics-undeclared", ", ".join(sorted(undeclared)))
    if missing := declared - found.keys():
        raise ReasonError("metrics-missing", ", ".join(sorted(missing)))
    return found


def _rounded(name: str, value: object, metric: Metric) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) == math.inf:
        raise ReasonError("metrics-invalid", f"{name} is {value!r}")
    if not metric.min <= value <= metric.max:
        raise ReasonError("metrics-out-of-range", f"{name} is {value}")
    return round(float(value), metric.decimals) + 0.0  # which drops the sign of a zero
