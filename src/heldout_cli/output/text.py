"""Results as text. The JSON comes from the same objects."""

import json
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import click

from heldout import scores
from heldout.formats.base import printable
from heldout.verdict.cautions import Caution
from heldout.verdict.claims import Finding

PUBLIC = "data: public, not held out"


def print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value))


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(table_lines(heads, lambda: rows))


def table_lines(
    heads: Sequence[str], rows: Callable[[], Iterable[Sequence[object]]]
) -> Iterator[str]:
    """The rows are gone through twice, so that a long table is never held."""

    def cells() -> Iterator[list[str]]:
        for row in chain([heads], rows()):
            yield ["-" if c is None else printable(str(c), 80) for c in row]

    widths = [0] * len(heads)
    for row in cells():
        widths = [max(width, len(cell)) for width, cell in zip(widths, row, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells())


def metrics(values: dict[str, float]) -> list[str]:
    return [
        f"  {printable(name, 200)} = {words}" for name, words in scores.in_words(values).items()
    ]


def run_scores(headline: str, values: dict[str, float]) -> list[str]:
    """A run's first line with its intervals, then the bare `NAME = VALUE` that scripts parse."""
    shown = scores.in_words(values)
    bare: dict[str, float] = {}
    for name in (overall := scores.overall(values)):
        bare |= {n: values[n] for n in (name, f"{name}_low", f"{name}_high") if n in values}
    said = [f"{printable(n, 200)} {shown[n]}" for n in overall if scores.interval(values, n)]
    return [
        headline + (f", with {', '.join(said)}" if said else ""),
        *(f"  {printable(name, 200)} = {value:.15g}" for name, value in bare.items()),
        *metrics({name: value for name, value in values.items() if name not in bare}),
    ]


def cautions(found: Sequence[Caution]) -> list[str]:
    return [wrapped(f"CAUTION: {caution.detail}", "  ") for caution in found]


def warnings(said: Sequence[str]) -> list[str]:
    return [wrapped(f"WARNING from the harness: {sentence}", "  ") for sentence in said]


def wrapped(sentence: str, start: str) -> str:
    """Lines that fit a terminal, the later ones indented."""
    return textwrap.fill(sentence, 96, initial_indent=start, subsequent_indent="    ")


def claims(findings: Sequence[Finding]) -> list[str]:
    return [
        f"  claim {printable(f.name, 200)}: {f.status}: {printable(f.metric)} "
        + ("has no value" if f.found is None else f"is {f.found:.15g}")
        + f", claimed {f.claimed:.15g} +/- {f.tolerance:.15g}"
        for f in findings
    ]


def calls(counts: dict[str, int] | None, errors: dict[str, int] | None = None) -> list[str]:
    """The signed counts take any status for an answer. `errors` are from the sealed call log."""
    if counts is None:
        return []
    trouble = [
        f", {counts[name]} {name.replace('_', ' ')}"
        for name in ("failed", "refused", "too_large", "over_budget")
        if counts[name]
    ]
    if errors:
        replies = f"{counts['answered'] - sum(errors.values())} answered, {error_replies(errors)}"
    elif errors is None and counts["answered"]:
        replies = f"{counts['answered']} got a reply (of any status)"
    else:
        replies = f"{counts['answered']} answered"
    return [f"  calls: {counts['sent']} sent, {replies}{''.join(trouble)}"]


def error_replies(errors: dict[str, int]) -> str:
    return f"{sum(errors.values())} got an error status ({printable(', '.join(errors), 60)})"


def logs(by_container: Mapping[str, str]) -> Iterator[str]:
    """Each log that is not empty. The model words these, so no escape reaches the terminal."""
    for name, log in by_container.items():
        if log.strip():
            yield f"--- {name}.log ---"
            for line in log.splitlines():
                yield line if line.isprintable() else printable(line, len(line))


def say_with_time(line: str) -> None:
    click.echo(f"{time.strftime('%F %T')} {line}")
