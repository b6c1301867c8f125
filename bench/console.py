"""Times the console's run list with 100 runs and with 100,000, through a real `heldout serve`.

    .venv/bin/python bench/console.py [--runs N] [--repeats N]

Four simulated runs are made for real: succeeded, failed, refused and open. Both ledgers are then
filled by SQL with copies of their events, renumbered, which share the signed documents. Each copy
adds a row to the table of documents as well. The Merkle tree is built over stand-in leaves. The
list reads neither signatures nor the tree; these ledgers would not pass an audit.

The large ledger has the small one's 30 oldest and 30 newest runs at its ends, and the other 40
spread between them. So each request shows as many rows from both, and a rare value is as rare as
it can be. A deep page is the oldest full one. The status is 1 if any median is over twice as long.
"""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from heldout.crypto import merkle
from heldout.crypto.keys import PrivateKey
from heldout_app.home.home import Home
from heldout_control.console.listing import PAGE

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from books import close, released
from office import Office
from rig import Desk
from service_rig import Served


class Kind(NamedTuple):
    dataset: str
    name: str
    outcome: str


COMMON, RARE = Kind("a", "nightly", "succeeded"), Kind("d", "once", "failed")
THEIRS = Kind("c", "theirs", "open")  # another evaluator's
FILLERS = [COMMON, Kind("a", "tuning", "refused"), Kind("b", "nightly", "refused"), THEIRS]
# Each of their values is common, and no run has them all: the worst case for a missing index.
NO_MATCH = [
    {"dataset": "b", "name": "tuning"},
    {"dataset": "b", "outcome": "succeeded"},
    {"name": "tuning", "outcome": "succeeded"},
    {"dataset": "a", "name": "nightly", "outcome": "refused"},
]
REAL = {"succeeded": 1, "failed": 2, "refused": 3, "open": 4}


def prepare(folder: Path) -> tuple[Office, dict[str, tuple[str, str]]]:
    """A home with the real runs, and each dataset's terms and ciphertext."""
    office = Office(Desk(folder))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    close(released(office, office.plan))
    office.admit(office.fresh(), PrivateKey.generate())
    office.admit(office.fresh())
    assert [office.home.view.status(n).outcome or "open" for n in REAL.values()] == list(REAL)
    plans = {name: office.dataset(name=name) for name in "abcd"}
    query = "UPDATE datasets SET owner = 'another' WHERE terms = ?"
    office.plane.ledger.db.rows(query, plans[THEIRS.dataset].terms)
    trust = office.desk.trust
    trust.write_text(trust.read_text().replace('name = "evaluator"', 'name = "alice"'))
    return office, {name: (plan.terms, plan.ciphertext) for name, plan in plans.items()}


def layout(size: int) -> list[Kind]:
    small = [COMMON] * 38 + [RARE] * 42 + FILLERS * 5
    random.Random(1).shuffle(small)
    kinds = list(itertools.islice(itertools.cycle(FILLERS), size))
    kinds[:30], kinds[-30:] = small[:30], small[-30:]
    for n, kind in enumerate(small[30:-30]):
        kinds[30 + n * (size - 60) // 40] = kind
    return kinds


def fill(home: Home, kinds: list[Kind], datasets: dict[str, tuple[str, str]]) -> None:
    db = home.plane.ledger.db
    query = "SELECT salt, event, kind FROM events WHERE run = ? ORDER BY position"
    real = {outcome: db.rows(query, number) for outcome, number in REAL.items()}
    original = db.rows("SELECT terms, ciphertext FROM datasets ORDER BY rowid")[0]
    owners = dict(db.rows("SELECT terms, owner FROM datasets"))
    insert = """INSERT INTO runs (run, plan, name, terms, owner, site, site_kind, outcome)
        VALUES (?, hex(randomblob(32)), ?, ?, ?, 'simulator', 'simulator', nullif(?, 'open'))"""
    db.rows("PRAGMA cache_size = -300000")  # of this connection alone, not the service's
    with db.transaction():
        db.rows("DELETE FROM runs")
        db.rows("DELETE FROM events WHERE run NOT NULL")
        db.rows("DELETE FROM tree")
        for run, (dataset, name, outcome) in enumerate(kinds, 1):
            terms = datasets[dataset][0]
            db.rows(insert, run, name, terms, owners[terms], outcome)
            for salt, event, kind in real[outcome]:
                text = event.decode().replace(f'"run":{REAL[outcome]},', f'"run":{run},')
                for old, new in zip(original, datasets[dataset], strict=True):
                    text = text.replace(old, new)
                row = (salt, text.encode(), kind, terms, run)
                db.rows("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", *row)
                db.rows("INSERT INTO documents VALUES (lower(hex(randomblob(32))), '')")
        tree: dict[tuple[int, int], bytes] = {}
        for index in range(home.plane.ledger.size()):
            for level, at, digest in merkle.appended(index, os.urandom(32), lambda *n: tree[n]):
                tree[level, at] = digest
                db.rows("INSERT INTO tree VALUES (?, ?, ?)", level, at, digest)
    home.broker.forget_checkpoint()  # or the service would take this for a restored ledger


def filters() -> Iterator[tuple[str, dict[str, str]]]:
    yield "none", {}
    for label, kind in (("common", COMMON), ("rare", RARE)):
        for count in (1, 2, 3):
            for pairs in itertools.combinations(kind._asdict().items(), count):
                yield f"{label} {'+'.join(dict(pairs))}", dict(pairs)
    for query in NO_MATCH:
        yield f"no match {'+'.join(query)}", query


def deep(kinds: list[Kind], query: dict[str, str], who: str) -> int:
    """The `before` of the oldest full page, or the middle if nothing matches."""
    found = (
        run
        for run, kind in enumerate(kinds, 1)
        if query.items() <= kind._asdict().items() and (who == "operator" or kind != THEIRS)
    )
    return next(itertools.islice(found, PAGE - 1, None), len(kinds) // 2) + 1


def timed(asks: list[tuple[httpx.Client, dict[str, str]]], rows: int, repeats: int) -> list[float]:
    """Median milliseconds. The ledgers take turns, so that other load falls on both."""
    times: list[list[float]] = [[] for _ in asks]
    for _ in range(repeats):
        for (client, query), taken in zip(asks, times, strict=True):
            started = time.perf_counter()
            reply = client.get("/console/runs", params=query)
            taken.append((time.perf_counter() - started) * 1000)
            assert (reply.status_code, reply.text.count('type="checkbox"')) == (200, rows), query
    return [median(taken) for taken in times]


def main(folder: Path, stack: ExitStack) -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000, metavar="N")
    parser.add_argument("--repeats", type=int, default=11, metavar="N")
    options = parser.parse_args()
    if options.runs <= 100 or options.repeats < 1:
        parser.error("give more than 100 runs, and one repeat or more")
    office, datasets = prepare(folder)
    ledgers = []
    for size in (100, options.runs):
        home = Home(shutil.copytree(office.home.path, folder / f"home-{size}", symlinks=True))
        fill(home, kinds := layout(size), datasets)
        print(f"{size} runs: {home.plane.ledger.size()} events", flush=True)
        served = stack.enter_context(Served(home.path))
        parties = {"operator": None}
        parties["evaluator"] = served.party("alice", "evaluator", home.key("evaluator"))
        clients = {who: stack.enter_context(served.console(p)) for who, p in parties.items()}
        ledgers.append((kinds, clients))
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; medians of {options.repeats}")
    print(f"{'':44}{'first page, ms':>24}{'deep page, ms':>24}")
    cases = [(who, *case) for who in ("operator", "evaluator") for case in filters()]
    cases += [("evaluator", "no match name", {"name": THEIRS.name})]
    cases += [("evaluator", "no match outcome", {"outcome": THEIRS.outcome})]
    cases += [("evaluator", "no match name+outcome", {"name": "theirs", "outcome": "open"})]
    ratios = []
    for who, label, query in cases:
        sent = query | ({"dataset": datasets[query["dataset"]][1]} if "dataset" in query else {})
        line, rows = f"{who:<11}{label:<33}", 0 if label.startswith("no match") else PAGE
        for is_deep in (False, True):
            asks = [
                (clients[who], sent | ({"before": str(deep(kinds, query, who))} if is_deep else {}))
                for kinds, clients in ledgers
            ]
            small, large = timed(asks, rows, options.repeats)
            ratios.append(large / small)
            line += f"{small:10.1f}{large:7.1f}  x{ratios[-1]:.2f}"
        print(line, flush=True)
    met = max(ratios) <= 2
    print(
        f"{len(ratios)} ratios: median {median(ratios):.2f}, worst {max(ratios):.2f}; "
        f"target 2: {'met' if met else 'MISSED'}"
    )
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as closing:
        sys.exit(0 if main(Path(temporary), closing) else 1)
