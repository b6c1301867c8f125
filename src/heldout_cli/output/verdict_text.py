"""A verdict as text and as an exit status. The JSON comes from the same object."""

from collections.abc import Iterator, Sequence
from typing import Any

from heldout import scores
from heldout.formats.base import printable
from heldout.verdict import cautions
from heldout.verdict.disclosure import Disclosed
from heldout.verdict.result import Verdict
from heldout.verdict.verifier import Check, first_failed
from heldout_cli.output import text

_MARKS = {"passed": "ok  ", "failed": "FAIL", "not-checked": "-   "}
_SHOWN_OF_A_TEXT = 60  # characters


def status(verdict: Verdict) -> int:
    return 4 if not verdict.verified else 0 if verdict.outcome == "succeeded" else 3


def headline(found: Verdict) -> str:
    if not found.verified:
        return "NOT VERIFIED"
    if found.run is None:
        return f"VERIFIED: all {len(found.shards)} shards succeeded"
    ended = "was refused" if found.outcome == "refused" else found.outcome
    return f"VERIFIED: run {found.run} {ended}"


def brief(found: Verdict) -> str:
    if failed := first_failed(found.checks):
        return f"{headline(found)}: {failed.id}: {failed.detail}"
    where = f" at {found.site.name} (kind {found.site.kind})" if found.site else ""
    said = found.reason or scores.one_line(found.metrics)
    said += "".join(f"; claim {printable(c.name)} {c.status}" for c in found.claims)
    said += f"; CAUTION: {cautions.labels(found.cautions)}" if found.cautions else ""
    public = ", on public data" if found.public else ""
    return f"{headline(found)}, level {found.level or 'none'}{where}{public}: {said}"


def summary(found: Verdict, error_replies: dict[str, int] | None = None) -> str:
    """How the run ended, its score with any cautions, and its level. Or why it does not verify."""
    if not found.verified:
        return "\n".join([f"{headline(found)}: {_why_not(found)}.", *checks(found.checks)])
    lines = [headline(found), *text.metrics(found.metrics), *text.cautions(found.cautions)]
    lines += [*text.claims(found.claims), *text.calls(found.calls, error_replies)]
    for name, counts in found.service_calls.items():
        lines += [f"  {name} {line.strip()}" for line in text.calls(counts)]
    if found.reason:
        lines.append(f"  reason: {found.reason}: {found.message}")
    if offer := found.offer:
        count = f", release {offer.release} of {offer.max_runs or 'any number'}"
        model = f"{printable(offer.model)}, offered by {offer.provider}"
        lines.append(
            f"  {offer.container}: {model}{count if offer.release else ', key not released'}"
        )
    lines.append(f"  level: {found.level or 'none (no site evidence)'}")
    if found.properties:
        lines.append(f"  properties: {', '.join(found.properties)}")
    return "\n".join(lines)


def whole(found: Verdict) -> str:
    """The summary, what the run pinned, each check, and all that is not established."""
    lines = [summary(found)]
    if not found.verified:
        return lines[0]
    lines += [f"  {stamp}" for stamp in found.stamps]
    lines += [f"  items that can be disclosed: {found.items}"] if found.items else []
    lines += _disclosed(found.disclosure) if found.disclosure else []
    for shard in found.shards:
        counts = [f"{printable(n)} {s['right']} of {s['of']}" for n, s in shard.shares.items()]
        said = ", ".join([f"run {shard.run}", f"attempt {shard.attempt}", *counts[:1]])
        lines.append(f"  shard {shard.number} of {shard.total}: {said}")
    if found.site:
        lines.append(f"  site: {found.site.name} (kind {found.site.kind}, key {found.site.key})")
    if found.endorsement_key:
        lines.append(f"  TPM's endorsement key: sha256 {found.endorsement_key}")
    held = f"data key held by: the {found.key_holder}"
    lines.append(f"  {text.PUBLIC if found.public else held}")
    if offer := found.offer:
        lines.append(f"  provider's key: {offer.key}; the evaluator gets: {offer.results}")
        if offer.could_read_weights:
            lines.append(f"  could have read the weights: {offer.could_read_weights}")
    if found.layers:
        controlled = ", ".join(layer.name for layer in found.layers if layer.controlled)
        lines.append(f"  layers controlled: {controlled or 'none'}")
    lines += [f"    not {x.name}: {x.detail}" for x in found.layers if not x.controlled]
    names = f"plan {found.name or 'not admitted'}, dataset {found.dataset}"
    lines.append(f"  names: {printable(names)}")
    lines.append(f"  format version: {found.version}")
    for name, program in found.programs.items():
        lines += [f"  {name} label: {program.label}"] if program.label else []
        ours = " (heldout's own)" if program.builtin else ""
        lines.append(f"  whole {name}{ours}: sha256 {program.digest}")
    lines += [text.wrapped(f"{name}: {value}", "  ") for name, value in found.settings.items()]
    lines += [f"  {name}: sha256 {digest}" for name, digest in found.digests.items()]
    lines += [f"  {name} manifest: sha256 {digest}" for name, digest in found.manifests.items()]
    lines += checks(found.checks)
    others = [gap for gap in found.not_established if gap not in found.operators_word]
    lines += section("Not established:", others)
    lines += section("On the operator's word alone:", found.operators_word)
    return "\n".join(lines)


def _start_of(said: str | None) -> str:
    """A cut is marked, since two texts that start alike must not seem to be equal."""
    if said is None or len(said) <= _SHOWN_OF_A_TEXT:
        return repr(said)
    return f"{said[:_SHOWN_OF_A_TEXT]!r} [cut; the file has all {len(said)} characters]"


def _disclosed(shown: Disclosed) -> list[str]:
    picked = f", picked by the seed {shown.seed!r}" if shown.seed else ""
    lines = [f"  disclosed: {len(shown.items)} of {shown.of} items{picked}"]
    for item in shown.items:
        texts = [f"{name} {_start_of(item[name])}" for name in ("input", "label", "answer")]
        marks = [f"{printable(name)} {mark:g}" for name, mark in item["marks"].items()]
        lines.append(f"    item {item['item']}: {', '.join(texts + marks)}")
    if shown.doubtful:
        listed = ", ".join(map(str, shown.doubtful))
        said = (
            f"CAUTION: check these items, whose marks disagree with a plain comparison: {listed}."
        )
        lines.append(text.wrapped(said, "  "))
    return [*lines, text.wrapped(shown.catches, "  ")]


def _why_not(found: Verdict) -> str:
    if [check.id for check in found.checks if check.status == "failed"] == ["disclosure"]:
        return "the disclosure is not of this run's items"
    if found.lacks_only_keys:
        return "the trust file lacks a key, so this bundle cannot be checked. See FAIL below"
    if all(c.id.startswith("required-") for c in found.checks if c.status == "failed"):
        return "it is not what you required"
    return "do not rely on anything in this bundle"


def checks(made: Sequence[Check]) -> list[str]:
    width = max(len(check.id) for check in made)
    return ["", "Checks:", *(f"  {_MARKS[c.status]} {c.id:<{width}}  {c.detail}" for c in made)]


def section(title: str, sentences: list[str]) -> list[str]:
    wrapped = (text.wrapped(sentence, "  - ") for sentence in sentences)
    return ["", title, *wrapped] if sentences else []


def outline(value: Any, indent: str = "") -> Iterator[str]:
    """Nested values from anybody, as lines that are safe to print."""
    pairs = value.items() if isinstance(value, dict) else (("-", item) for item in value)
    for key, item in pairs:
        label = indent + printable(key) + ("" if isinstance(value, list) else ":")
        if isinstance(item, str) and "\n" in item:
            yield label
            yield from (f"{indent}  | {printable(line)}" for line in item.splitlines())
        elif isinstance(item, dict | list) and item:
            yield label
            yield from outline(item, indent + "  ")
        else:
            yield f"{label} {printable(str(item))}"
