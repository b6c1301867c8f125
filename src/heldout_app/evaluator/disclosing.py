"""Proves chosen items of a run to somebody else, and shows nothing of the others."""

import io
import json
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from heldout import files, item_tree
from heldout.config import config_files
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.formats.items import MOST_DISCLOSED, Disclosure, ItemRoot, ProvenItem, Sample
from heldout.formats.record import Member
from heldout.verdict import disclosure, result
from heldout_app import output_paths
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import sealed_files
from heldout_app.home.home import Home

_LINES = f"out/{item_tree.FILE}"
_START = b'{\n "format": "heldout-disclosure"'


def disclose(
    home: Home, bundle: Path, output: Path, items: Collection[int], sample: tuple[int, str] | None
) -> int:
    """Write a disclosure of these items, or of a sample of this size and seed. Returns how many."""
    home.require_evaluator("Only its evaluator can disclose a run's items.")
    output_paths.check_replaceable(output, _is_disclosure, "a disclosure", "-o")
    if bundle.is_dir():
        raise InputError(f"{bundle} is a folder. Name one shard's bundle in it.")
    verdict, checked = bundle_checks.verified(bundle, home.trust)
    _check_possible(verdict)
    sealed = _opened(home, bundle, checked.digests[Member.RESULTS])
    if not (root := result.item_root(checked)):
        why = sealed.get(item_tree.WHY_NOT, f"its harness wrote no /{_LINES}".encode()).decode()
        raise InputError(
            f"run {verdict.run} signed no root over its items: {printable(why)}. Have the harness "
            'write a line for each item, with input, label, answer and `"correct": true` or false.'
        )
    chosen = None
    if sample:
        fields = {"size": min(sample[0], root.count), "seed": sample[1]}
        chosen = config_files.validate(Sample, fields, "the sample")
    proven = _proven(root, verdict.metrics, sealed, items, chosen)
    made = Disclosure(format="heldout-disclosure", version=1, sample=chosen, items=proven)
    data = json.dumps(made.model_dump(), indent=1, ensure_ascii=False).encode() + b"\n"
    if len(data) > disclosure.MOST_BYTES:
        raise InputError("the disclosure would be over 64 MiB. Disclose fewer items at a time.")
    files.write(output, data, 0o600)
    return len(proven)


def _check_possible(verdict: result.Verdict) -> None:
    if verdict.outcome != "succeeded":
        raise InputError(f"run {verdict.run} has no score, so it has no items to disclose.")
    if verdict.offer and verdict.offer.results == "metrics":
        raise InputError(
            f"the offer of run {verdict.run} lets only metrics leave the node, so it allows no "
            'disclosure. Ask the provider for an offer with results = "items".'
        )
    if verdict.version == 1:
        raise InputError(
            f"run {verdict.run} is of version 1, which signs no items. Run the plan again at a "
            "site whose nodes read version 2."
        )


def _opened(home: Home, bundle: Path, digest: str) -> dict[str, bytes]:
    wanted = (_LINES, item_tree.SECRET, item_tree.WHY_NOT)
    try:
        each = sealed_files.each(home.results_identity, bundle, digest)
        return {name: body.read() for name, body in each if name in wanted}
    except EvidenceError as error:
        raise InputError(
            f"cannot open the results in {bundle}: {error}. Use the home that ran the plan."
        ) from None


def _proven(
    root: ItemRoot,
    declared: Collection[str],
    sealed: dict[str, bytes],
    items: Collection[int],
    sample: Sample | None,
) -> list[ProvenItem]:
    def read() -> Iterator[item_tree.Result]:
        file = io.BytesIO(sealed.get(_LINES, b""))
        lines = iter(partial(file.readline, item_tree.MOST_LINE_BYTES), b"")
        return item_tree.results(lines, declared, root.metrics)

    secret = sealed.get(item_tree.SECRET, b"")
    try:
        tree = item_tree.Tree(read(), secret, root.metrics)
    except (ValueError, EvidenceError):
        tree = None
    if tree is None or tree.signed != root:
        raise EvidenceError("the sealed items do not give the root that the node signed.")
    if len(items) > MOST_DISCLOSED:
        raise InputError(f"a disclosure holds {MOST_DISCLOSED:,} items at most. Make several.")
    picked = set(item_tree.sampled(root, sample.seed, sample.size) if sample else ())
    proven = [
        ProvenItem(**each, position=at, salt=item_tree.salt(secret, at).hex(), path=tree.path(at))
        for at, each in enumerate(read())
        if at in picked or each["item"] in items
    ]
    if absent := set(items) - {each.item for each in proven}:
        raise InputError(
            f"the run has no item {min(absent)} among its {root.count}. Items count from 1; "
            "`heldout open` writes them to out/items.jsonl."
        )
    return proven


def _is_disclosure(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START
