"""Placeholders, numbers as people write them, and litter give the right score or a refusal."""

import json
from decimal import Decimal

import pytest

from builtin_rig import FOLDERS, read, settings, streams
from heldout_node.harness import check
from heldout_node.harness.values import number


def labelled(*labels):
    rows = (json.dumps({"text": f"item {at}", "label": label}) for at, label in enumerate(labels))
    return {"t.jsonl": "\n".join(rows)}


MARKS = ["-", "--", "\u2014", "?", "???", ".", "_", "\\N", "<NA>", "#NA", "n.a.", "N/A", "NULL"]
MARKS += ["(null)", "-nan", "1.#IND", "None", "hidden", "[REDACTED]", "unlabeled", "TBD", "[]", -1]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("classes", [("yes", "no"), (0, 1, 2)])
@pytest.mark.parametrize("metric", ["accuracy", "exact_match"])
def test_a_placeholder_is_refused_until_it_is_skipped_or_accepted(mark, classes, metric):
    files = labelled(*classes, mark)
    with pytest.raises(ValueError, match=f"line {len(classes) + 1} marks its label as missing"):
        read(files, metric=metric)
    assert len(read(files, metric=metric, accept=["missing"])) == len(classes) + 1
    if mark != "[]":
        assert len(read(files, metric=metric, skip_labels=[mark])) == len(classes)


@pytest.mark.parametrize(
    ("labels", "metric"),
    [
        ([-1, -1], "accuracy"),
        ([-1.0, -1.0], "mae"),
        ([2.5, 4.1, -999], "mae"),
        ([0, 1, -100], "accuracy"),
        ([1, 2, 3, 99], "accuracy"),
        (["A", "B", "unknown"], "accuracy"),
        (["?", "?"], "exact_match"),
        ([0, 1, float("nan")], "accuracy"),
        (["neutral"] * 20, "accuracy"),
    ],
)
def test_codes_and_sets_without_labels(labels, metric):
    with pytest.raises(ValueError, match=r'withheld.*accept = \["missing"\]'):
        read(labelled(*labels), metric=metric)


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1],
        [-2, -1, 0, 1],
        [-1, 18, 250],
        [12, 99, 100],
        ["+", "-"],
        ["none", "mild", "severe"],
        ["true", "false", "maybe", "unknown"],
        ["] )", "}"],
    ],
)
def test_real_labels_that_look_like_placeholders(labels):
    assert len(read(labelled(*labels))) == len(labels)


def test_skipped_rows_are_counted_and_may_not_be_all():
    keys = settings(skip_labels=["", -1])
    found = check(keys, streams(labelled(0, None, 0, -1.0)))
    assert (found.items, found.summary) == (2, "2 items, 1 label; 2 rows left out")
    with pytest.raises(ValueError, match="leaves no item"):
        check(keys, streams(labelled(-1)))


@pytest.mark.parametrize(
    ("text", "decimal", "meant"),
    [
        ("1,450,000", None, "1450000"),
        ("-2,125.50", None, "-2125.5"),
        ("12,34,567", None, "1234567"),
        ("1'000", None, "1000"),
        ("1\u202f234", None, "1234"),
        ("1 234,5", ",", "1234.5"),
        ("1.234,5 €", ",", "1234.5"),
        ("-$1,200", None, "-1200"),
        ("45 %", None, "45"),
        ("3/4", None, "0.75"),
        ("\uff11\uff12", None, "12"),
        ("\u22125", None, "-5"),
        *((text, None, None) for text in ("1,2", "0,125", "1,000 000", "1/0", "2²", "1½", "$")),
    ],
)
def test_numbers_as_people_write_them(text, decimal, meant):
    assert number(text, decimal) == (meant and Decimal(meant))


@pytest.mark.parametrize("metric", ["accuracy", "mae"])
def test_a_comma_with_two_readings_needs_proof_or_a_setting(metric):
    with pytest.raises(ValueError, match=r"line 2 may have a decimal comma.*thousands"):
        read(labelled("18", "2,125"), metric=metric)
    for keys in ({"decimal": "."}, {"decimal": ","}):
        assert read(labelled("18", "2,125"), metric=metric, **keys)
    for proof in ("1,450,000", "0.5"):
        assert read(labelled(proof, "2,125", "2125"), metric=metric)


PETS = {f"{kind}/{at}.png": "x" for kind in ("cat", "dog") for at in range(3)}
LITTER = [
    *("cat/thumbs.db", "cat/ehthumbs.db", "dog/Desktop.ini", "cat/Icon\r", "cat/._0.png"),
    *("cat/0.png:Zone.Identifier", "dog/9.png.crdownload", "cat/0.png~", "cat/~$notes.docx"),
    *("cat/@eaDir/0.png/small.jpg", "$RECYCLE.BIN/1", "cat/CVS/Entries", "cat/0.png.dvc"),
    *("__pycache__/a.pyc", "SHA256SUMS", "cat/#0.png#", "System Volume Information/x"),
]


def test_litter_is_left_out_and_counted():
    found = check(settings(**FOLDERS), streams(PETS | dict.fromkeys(LITTER, "x")))
    assert found.summary == f"6 items, 2 labels; {len(LITTER)} files left out"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((n, "x") for n in ("0.png.bak", "MD5SUMS", "index.html", "all.zip", "0.xml", "a.part")),
        *((n, "x") for n in ("0 (1).png", "0 - Copy.png", "0 copy 2.png", "0.png.1")),
        ("7.png", ""),
    ],
)
def test_a_file_that_may_be_litter_is_refused(name, content):
    files = PETS | {f"cat/{name}": content}
    with pytest.raises(ValueError, match=r'1 of 7 files.*accept = \["notes"\]'):
        read(files, **FOLDERS)
    assert len(read(files, accept=["notes"], **FOLDERS)) == 7


@pytest.mark.parametrize("name", ["a (1).csv", "a - Copy.csv", "a.csv.bak", "a.csv.1"])
def test_a_copy_among_many_tables_is_refused(name):
    table = "text,label\nx,0\ny,1\n"
    with pytest.raises(ValueError, match=r'may count twice.*accept = \["notes"\]'):
        read({"a.csv": table, name: table}, file="*")
    assert len(read({"a.csv": table, name: table}, file="*", accept=["notes"])) == 4
    assert len(read({name: table}, file="*")) == 2


@pytest.mark.parametrize(
    ("name", "other"), [("law", "Law."), ("a", "\uff41"), ("us_law", "US law"), ("1", "1.0")]
)
def test_a_group_that_is_spelled_in_two_ways_is_refused(name, other):
    files = {"t.csv": f"text,kind,label\na,{name},0\nb,{other},1\nc,-1,1\n"}
    with pytest.raises(ValueError, match=f"spell the group '{name}' another way"):
        read(files, group="kind", groups=[name])
    assert len(read(files, group="kind", groups=[name, other])) == 3


@pytest.mark.parametrize("rule", [None, "contains", {"regex": "#### (.+)"}])
def test_worked_solutions_are_no_labels_unless_their_numbers_are_taken(rule):
    files = labelled("2 x 9\n#### 18", "1 - 4\n#### -3")
    with pytest.raises(ValueError, match='Set extract = "number"'):
        read(files, extract=rule)
    assert [label for _, label in read(files, extract="number")] == ["18", "-3"]


def test_a_git_lfs_pointer_is_neither_an_item_nor_a_table():
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    for files, keys in [
        (PETS | {"cat/0.png": pointer}, FOLDERS),
        ({"t.parquet": pointer}, {}),
        ({"t.csv": "text,label\na.png,1", "a.png": pointer}, {"files": "raw"}),
    ]:
        with pytest.raises(ValueError, match="git lfs pull"):
            read(files, **keys)
