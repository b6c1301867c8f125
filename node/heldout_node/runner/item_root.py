"""Builds the root over the harness's per-item results, with salts that no container has seen."""

import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from heldout import archive, item_tree
from heldout.formats.items import ItemRoot
from heldout.formats.plan import Plan
from heldout_node.runner.results import Notes


@dataclass(frozen=True)
class Rooted:
    root: ItemRoot | None
    notes: Notes  # for the sealed results: the salts' secret, or why there is no root


def build(plan: Plan, out: list[archive.Entry], metrics: dict[str, float]) -> Rooted:
    """A file that gives no tree fails no run: a harness may mean something else by that name."""
    path = next((e.path for e in out if e.name == item_tree.FILE and not e.is_dir), None)
    withheld = plan.offered and plan.offered.results == "metrics"
    if plan.version == 1 or withheld or not (path and metrics):
        return Rooted(None, {})

    def read(names: Collection[str]) -> Iterator[item_tree.Result]:
        with path.open("rb") as file:
            lines = iter(partial(file.readline, item_tree.MOST_LINE_BYTES), b"")
            yield from item_tree.results(lines, plan.metrics, names)

    try:
        if not (given := item_tree.given_by(read(plan.metrics), metrics, plan.metrics)):
            raise item_tree.NoTree("no declared metric is the mean of the items' marks")
        secret = secrets.token_bytes(item_tree.SECRET_BYTES)
        tree = item_tree.Tree(read(given), secret, given)
    except item_tree.NoTree as error:
        return Rooted(None, {item_tree.WHY_NOT: (str(error).encode(), 200)})
    return Rooted(tree.signed, {item_tree.SECRET: (secret, 200)})
