"""A CSV of runs, in which no text can become a spreadsheet's formula."""

import csv
import io
import re
from typing import Any

from heldout.audit import History
from heldout.formats.base import printable
from heldout.verdict.clocks import utc
from heldout.verdict.result import Verdict

_FIRST = (
    *("dataset", "run", "position", "of", "time_utc", "name", "sequence", "outcome", "reason"),
    *("level", "site", "site_kind", "key_holder", "release", "terms", "model", "harness"),
)
COLUMNS = (*_FIRST, "public", "releases", "notes", "relay", "cautions")
_FAULT_COLUMNS = ("verdict", "check", "detail")
_CELL = 32_000  # characters; Excel's cells hold few more
_ENCODING = "utf-8-sig"  # without the mark, Excel misreads UTF-8
STARTS = [",".join(heads).encode(_ENCODING) for heads in (_FIRST, _FAULT_COLUMNS)]
# Where a cell could begin: in many locales a spreadsheet splits at semicolons, whatever the quotes.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def render(found: Verdict | History) -> bytes:
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerows([_cell(value) for value in row] for row in _rows(found))
    return out.getvalue().encode(_ENCODING)


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", printable(value, _CELL)) if isinstance(value, str) else value


def _rows(found: Verdict | History) -> list[list[Any]]:
    if not found.verified:
        failed = [["NOT VERIFIED", c.id, c.detail] for c in found.checks if c.status == "failed"]
        return [[*_FAULT_COLUMNS], *failed]
    runs = [_bundled(found)] if isinstance(found, Verdict) else _audited(found)
    # The prefixes keep a metric named "level" from passing for that column.
    scores = [
        (field, name, f"{prefix}:{name}")
        for field, prefix in (("metrics", "metric"), ("unconfirmed_metrics", "unconfirmed"))
        for name in sorted({name for run in runs for name in run.get(field, ())})
    ]
    rows: list[list[Any]] = [[*COLUMNS, *(head for _, _, head in scores)]]
    for run in runs:
        cells = run | {"cautions": " | ".join(c["detail"] for c in run.get("cautions", ()))}
        values = [run.get(field, {}).get(name) for field, name, _ in scores]
        rows.append([*map(cells.get, COLUMNS), *values])
    return rows


def _bundled(found: Verdict) -> dict[str, Any]:
    site = {"site": found.site.name, "site_kind": found.site.kind} if found.site else {}
    return found.digests | found.to_json() | site


def _audited(found: History) -> list[dict[str, Any]]:
    rows = []
    for dataset in found.to_json()["datasets"]:
        shared = {name: dataset[name] for name in ("terms", "key_holder", "public", "releases")}
        shared |= {"dataset": dataset["name"], "of": len(dataset["runs"])}
        shared |= {"notes": " ".join(dataset["notes"])}
        rows += [
            run | shared | {"time_utc": utc(run["time"]), "outcome": run["outcome"] or "open"}
            for run in dataset["runs"]
        ]
        if dataset["notes"] and not dataset["runs"]:  # a restore may have lost every run
            rows.append(shared)
    return rows
