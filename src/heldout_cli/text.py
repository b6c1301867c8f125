"""Results as text and as exit statuses. The JSON comes from the same objects."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import click

from heldout.formats.base import printable
from heldout.verdict.verifier import Verdict

_MARKS = {"passed": "ok  ", "failed": "FAIL", "not-checked": "-   "}


def print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value))


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if c is None else printable(str(c), 80) for c in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def metrics(values: dict[str, float]) -> list[str]:
    return [f"  {printable(name, 200)} = {value:.15g}" for name, value in values.items()]


def calls(counts: dict[str, int] | None) -> list[str]:
    if counts is None:
        return []
    trouble = [
        f", {counts[name]} {name.replace('_', ' ')}"
        for name in ("failed", "refused", "too_large", "over_budget")
        if counts[name]
    ]
    return [f"  calls: {counts['sent']} sent, {counts['answered']} answered{''.join(trouble)}"]


def verdict_status(verdict: Verdict) -> int:
    return 4 if not verdict.verified else 0 if verdict.outcome == "succeeded" else 3


def verdict(found: Verdict, *, checks: bool = True) -> str:
    if not found.verified:
        lines = ["NOT VERIFIED: do not rely on anything in this bundle."]
    else:
        ended = "was refused" if found.outcome == "refused" else found.outcome
        lines = [f"VERIFIED: run {found.run} {ended}", *metrics(found.metrics)]
        lines += calls(found.calls)
        if found.reason:
            lines.append(f"  reason: {found.reason}: {found.message}")
        lines.append(f"  level: {found.level or 'none (no site evidence)'}")
        if found.site:
            lines.append(
                f"  site: {found.site.name} (kind {found.site.kind}, key {found.site.key})"
            )
        lines.append(f"  data key held by: the {found.key_holder}")
    if checks or not found.verified:
        lines += ["", "Checks:"]
        lines += [f"  {_MARKS[c.status]} {c.id:<17} {c.detail}" for c in found.checks]
    else:
        lines.append(f"  checks passed: {sum(c.status == 'passed' for c in found.checks)}")
    if found.not_established:
        lines += ["", "Not established:"]
        for gap in found.not_established:
            lines += textwrap.wrap(gap, 96, initial_indent="  - ", subsequent_indent="    ")
    return "\n".join(lines)
