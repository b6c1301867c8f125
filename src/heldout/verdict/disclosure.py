"""Checks a disclosure against the root that a verified run signed, and says what it shows."""

from dataclasses import dataclass

from heldout import item_tree
from heldout.crypto import merkle
from heldout.encoding import read_json
from heldout.errors import EvidenceError
from heldout.formats.items import Disclosure, ItemResult, ItemRoot, Sample
from heldout.verdict.chain import require

MOST_BYTES = 64 << 20
_DOUBT = 0.05  # the chance of a miss at which a sample is said to catch something
NOT_ESTABLISHED = (
    "That the model gave a disclosed answer: a disclosure proves only what the harness recorded."
)


@dataclass(frozen=True)
class Disclosed:
    items: list[item_tree.Result]
    of: int
    seed: str | None  # if they are a sample
    catches: str  # how much wrong marking it would have caught, in words
    doubtful: list[int]  # the items whose mark disagrees with a plain comparison of the two texts


def check(data: bytes, root: ItemRoot | None) -> Disclosed:
    """Raises EvidenceError unless the run's root proves every item, and any sample is whole."""
    if root is None:
        raise EvidenceError("this run has no score with a root over its items")
    require(len(data) <= MOST_BYTES, f"it is larger than {MOST_BYTES} bytes")
    said = Disclosure.parse(read_json(data))
    found = [item.model_dump(include=set(ItemResult.model_fields)) for item in said.items]
    for item, result in zip(said.items, found, strict=True):
        leaf = item_tree.leaf(bytes.fromhex(item.salt), result)
        path, top = list(map(bytes.fromhex, item.path)), bytes.fromhex(root.root)
        proven = merkle.verify_inclusion(leaf, item.position, root.count, path, top)
        require(proven, f"item {item.item} is not what the run signed: changed, or another run's")
    positions = [item.position for item in said.items]
    require(len(set(positions)) == len(positions), "an item is repeated")
    if sample := said.sample:
        whole = sample.size == len(positions)
        picked = whole and positions == item_tree.sampled(root, sample.seed, sample.size)
        require(picked, "its items are not those that its seed picks")
    doubtful = [item.item for item in said.items if _is_doubtful(item)]
    seed = sample.seed if sample else None
    return Disclosed(found, root.count, seed, _catches(sample, root), doubtful)


def _is_doubtful(item: ItemResult) -> bool:
    """Only a hint: a harness may rightly accept another wording, or ask a judge."""
    if item.label is None or not set(item.marks.values()) <= {0, 1} or "mae" in item.marks:
        return False
    same = (item.answer or "").strip().casefold() == item.label.strip().casefold()
    return bool(item.marks) and same != any(item.marks.values())


def chance_of_missing(wrong: int, count: int, size: int) -> float:
    """That a sample of `size` among `count` items holds none of the `wrong` ones."""
    chance = 1.0
    for drawn in range(size):
        chance *= max(0, count - wrong - drawn) / (count - drawn)
    return chance


def _catches(sample: Sample | None, root: ItemRoot) -> str:
    if sample is None:
        return "The evaluator chose these items, so they say nothing of the others."
    low, high = 1, root.count
    while low < high:
        middle = (low + high) // 2
        if chance_of_missing(middle, root.count, sample.size) <= _DOUBT:
            high = middle
        else:
            low = middle + 1
    tenth = 1 - chance_of_missing(max(1, root.count // 10), root.count, sample.size)
    return (
        f"If {low} or more of the {root.count} items ({low / root.count:.1%}) were marked wrongly, "
        f"such a sample would hold one with a chance of at least 95%. For a tenth, the chance is "
        f"{int(tenth * 1000) / 10}%. This holds only if you chose the seed after you had the "
        "bundle, and you check each mark yourself."
    )
