"""Proofs of single items."""

import json

import pytest
from scipy.stats import hypergeom

from forge import OTHER, Forged, changed, frozen_run
from heldout import archive, item_tree, statements
from heldout.crypto import merkle
from heldout.errors import EvidenceError
from heldout.formats.items import ItemRoot
from heldout.formats.plan import Offered, Plan
from heldout.verdict import disclosure
from heldout_node.runner import item_root
from rig import CLIENT, Desk, predicate

# Every tenth answer is wrong, and is marked as right.
CHEAT = (
    CLIENT
    + """
with open("/out/items.jsonl", "w") as lines:
    for n in range(1, 1001):
        said = {"input": f"<{n}>", "label": n % 2, "answer": (n + (n % 10 == 0)) % 2}
        said["input"] += "." * 100 * (n == 500)
        print(json.dumps(said | {"correct": True}), file=lines)
score(1)
"""
)


@pytest.fixture(scope="module")
def cheated(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("disclosure"))
    return desk, desk.run(desk.plan(harness_program=CHEAT)).bundle


def disclosed(cheated, *options):
    desk, bundle = cheated
    done = desk.heldout("disclose", bundle, *options, "-o", "shown.json")
    assert done.returncode == 0, done.stderr
    return json.loads((desk.folder / "shown.json").read_text())


def verify(cheated, *options):
    desk, bundle = cheated
    return desk.heldout(
        "verify", bundle, "--trust", desk.trust, "--disclosure", "shown.json", *options
    )


def signed_root(cheated):
    return ItemRoot.parse(predicate(cheated[1], "run.json")["items"])


def test_chosen_items_are_proved_and_no_others_are_shown(cheated):
    shown = disclosed(cheated, "--item", 1000, "--item", 3)
    assert [(i["item"], i["input"], i["label"]) for i in shown["items"]] == [
        (3, "<3>", "1"),
        (1000, "<1000>", "0"),
    ]
    assert json.dumps(shown).count("<") == 2
    done = verify(cheated)
    said = " ".join(done.stdout.split())
    assert done.returncode == 0 and "proves only what the harness recorded" in said
    assert "they say nothing of the others" in said and "plain comparison: 1000." in said
    path = cheated[0].folder / "shown.json"
    path.write_text(path.read_text().replace("<3>", "<4>"))
    assert verify(cheated).returncode == 4


def test_a_text_that_is_not_printed_whole_is_marked_as_cut(cheated):
    disclosed(cheated, "--item", 499, "--item", 500)
    assert verify(cheated).stdout.count("[cut; the file has all 105 characters]") == 1


def test_a_sample_of_50_catches_a_harness_that_marks_a_tenth_wrongly(cheated):
    shown = disclosed(cheated, "--sample", 50, "--seed", "the auditor's words")
    found = json.loads(verify(cheated, "--json").stdout)["disclosure"]
    wrong = [item["item"] for item in shown["items"] if item["item"] % 10 == 0]
    assert len(shown["items"]) == 50 and found["doubtful"] == wrong
    assert "If 57 or more of the 1000 items" in found["catches"] and "99.5%" in found["catches"]
    # The salts differ in each run, so one sample misses about once in 220 runs.
    root = ItemRoot(root=OTHER, count=1000, metrics=["accuracy"])
    samples = [item_tree.sampled(root, str(seed), 50) for seed in range(200)]
    assert sum(any(at % 10 == 9 for at in sample) for sample in samples) >= 197
    assert disclosure.chance_of_missing(57, 1000, 50) == pytest.approx(
        hypergeom.pmf(0, 1000, 57, 50)
    )


def test_every_change_to_a_disclosure_is_found(cheated):
    shown, root = disclosed(cheated, "--sample", 5, "--seed", "x"), signed_root(cheated)
    disclosure.check(json.dumps(shown).encode(), root)
    fields = {"item": 1001, "input": "", "label": None, "answer": "2", "marks.accuracy": 0}
    fields |= {"position": lambda at: at ^ 1, "salt": OTHER, "path.0": OTHER, "note": "more"}
    changes = [{f"items.0.{name}": value} for name, value in fields.items()]
    changes += [{"sample.seed": "y"}, {"sample.size": 4}, {"items": lambda items: items[1:]}]
    changes += [{"sample": None, "items": lambda items: items * 2}, {"version": 2}]
    for change in changes:
        with pytest.raises(EvidenceError):
            disclosure.check(json.dumps(changed(shown, change)).encode(), root)
    with pytest.raises(EvidenceError, match="no score with a root"):
        disclosure.check(json.dumps(shown).encode(), None)


def test_a_neighbour_with_two_possible_values_cannot_be_guessed(cheated):
    [first] = disclosed(cheated, "--item", 1)["items"]
    [second] = disclosed(cheated, "--item", 2)["items"]
    guesses = [
        {"item": 2, "input": "<2>", "label": value, "answer": value, "marks": {"accuracy": 1.0}}
        for value in "01"
    ]

    def hits(salt):
        return [item_tree.leaf(salt, guess).hex() == first["path"][0] for guess in guesses]

    assert hits(bytes.fromhex(second["salt"])) == [True, False]
    public = [b"", bytes(32), *map(bytes.fromhex, (first["salt"], signed_root(cheated).root))]
    for salt in (*public, *(item_tree.salt(known, 1) for known in public), merkle.EMPTY_ROOT):
        assert hits(salt) == [False, False]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--item", 1001], "no item 1001 among its 1000"),
        (["--sample", 5], "both --sample N and --seed"),
        (["--item", 1, "--sample", 5, "--seed", "x"], "either"),
        (["--item", 1, "-o", "home/trust.toml"], "is not a disclosure"),
    ],
)
def test_a_mistake_is_named(cheated, options, said):
    done = cheated[0].heldout("disclose", cheated[1], "-o", "unmade.json", *options)
    assert (done.returncode, said in " ".join(done.stderr.split())) == (2, True), done.stderr


def built(folder, lines, accuracy=0.5, **fields):
    (folder / "items.jsonl").write_text(lines)
    plan = statements.unverified(Plan, Forged(frozen_run(2)).members["plan.json"])
    plan = plan.model_copy(update=fields)
    return item_root.build(plan, archive.scan(folder), {"accuracy": accuracy}), plan


HALF = '{"correct": true, "input": ["\\ud800", 1e999]}\n\n{"metrics": {"accuracy": 0}}\n'


def test_the_runner_draws_new_salts_for_each_run(tmp_path):
    one, other = (built(tmp_path, HALF)[0].root for _ in range(2))
    assert (one.count, one.metrics) == (2, ["accuracy"]) and one.root != other.root


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ('{"correct": true}\n', "no declared metric is the mean"),
        ('{"correct": "yes"}\n{"score": NaN}\n', "no declared metric is the mean"),
        ('{"item": 2, "correct": true}\n{"item": 2, "correct": false}\n', "does not rise"),
        ("[" * 100_000, "not a JSON object"),
        ("[]\n", "not a JSON object"),
    ],
    ids=range(5),
)
def test_marks_that_do_not_give_the_metric_get_no_root(tmp_path, lines, why):
    rooted, _ = built(tmp_path, lines)
    assert rooted.root is None and why in rooted.notes[item_tree.WHY_NOT][0].decode()


def test_no_root_leaves_under_version_1_or_an_offer_of_only_metrics(tmp_path):
    rooted, plan = built(tmp_path, HALF, version=1)
    assert rooted == item_root.Rooted(None, {})
    offered = Offered(recipient=plan.recipient, results="metrics", log=False)
    parts = [plan.model.model_copy(update={"offered": offered}), *plan.containers[1:]]
    assert built(tmp_path, HALF, containers=parts)[0] == item_root.Rooted(None, {})


def test_a_root_over_an_undeclared_metric_does_not_verify():
    def verifies(metric):
        root = {"root": OTHER, "count": 1, "metrics": [metric]}
        return Forged(frozen_run(2), run={"items": root}).verdict().verified

    assert (verifies("accuracy"), verifies("other")) == (True, False)
