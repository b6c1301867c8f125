"""A 120 s evaluation as two shards on the lab's two nodes, beside the same as one run.

    .venv/bin/python bench/shards.py [--rounds N]

It needs root. The model sleeps for half a second in each call. Each time is a whole `heldout run`.
"""

import argparse
import shutil
import sys

import beside
import in_lab
import measure

PLAN = """name = "bench"
dataset.sealed = "data.sealed"
model = { image = "model.sif", routes = ["POST /predict"] }
[harness.builtin]
file = "items"
input = "text"
label = "label"
request = { text = "{input}" }
answer = "text"
"""


def timed(*options: str) -> float:
    shutil.rmtree("set", ignore_errors=True)
    return measure.seconds([measure.HELDOUT, "run", "plan.toml", *options])


def compare(rounds: int) -> bool:
    items = "text,label\n" + "".join(f"item {n},{n % 2}\n" for n in range(240))
    in_lab.prepare(0.5, None, items, PLAN)
    samples = beside.in_turn(lambda: timed("--shards=2", "--bundle=set"), timed, rounds)
    return beside.report("A 120 s evaluation in two shards", "one run", samples, "s", 0.6)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    return in_lab.run(lambda: compare(options.rounds))


if __name__ == "__main__":
    sys.exit(main())
