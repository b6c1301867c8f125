"""The built-in harness reads Parquet, workbooks, JSON arrays, gzip, and many files as one set."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import pytest

from builtin_rig import parquet, read, settings, streams, workbook
from checkout import CHECKOUT
from heldout_node.harness import check, dataset, unpacking
from heldout_node.harness.settings import Settings

ROWS = [(f'é, "{at}"' + "\nmore" * (at % 700 == 0), at % 3) for at in range(1300)]
RECORDS = [{"text": text, "label": label, "note": float("nan")} for text, label in ROWS]


def as_csv(rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue().encode()


SAVED = {
    "t.csv.gz": lambda: gzip.compress(as_csv([("text", "label"), *ROWS])),
    "t.jsonl.gz": lambda: gzip.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "t.json": lambda: json.dumps(RECORDS, indent=1).encode("utf-16"),
    "t.json.gz": lambda: gzip.compress(json.dumps(RECORDS).encode()),
    "t.parquet": lambda: parquet({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "t.xlsx": lambda: workbook([["A title"], [], ["Text", "Label"], *ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_items(name):
    files = {name: SAVED[name](), "~$t.xlsx": "a lock file"}
    assert read(files) == [(text, str(label)) for text, label in ROWS]
    needed = [kind for kind in ("parquet", "xlsx") if name.endswith(kind)]
    assert check(settings(), streams(files)).libraries == needed


def test_lines_are_counted_across_blocks_and_batches():
    rows = [("é" * 99 + "\r\nb" * (at % 999 == 0), at % 2) for at in range(3000)]
    text = as_csv([("text", "label"), *rows])
    items = dataset.read(Settings(**settings()), streams({"t.csv": text}))
    assert [item.inputs[0] for item in items] == [cell.replace("\r", "") for cell, _ in rows]
    for end, said in [(b"a,", ": 'label' holds"), (b'"a,1', " has a quote"), (b"\xff", " is not")]:
        with pytest.raises(ValueError, match=f"line 3006{said}"):
            read({"t.csv": text + end})


def test_parquet_that_is_cut_short_gets_our_message_alone(capfd):
    with pytest.raises(ValueError, match="damaged or cut short"):
        read({"t.parquet": SAVED["t.parquet"]()[:-20]})
    assert capfd.readouterr().err == ""


def test_parquet_as_pyarrow_writes_it():
    files = {"quiz.parquet": (CHECKOUT / "tests/samples/quiz.parquet").read_bytes()}
    asked = {"input": "question", "label": "answer"}
    listed = read(files, choices="choices", choice_label="from-0", **asked)
    named = read(files, choices="options", **asked | {"label": "answerKey"})
    assert listed == named == [("Which is prime?", "B"), ("Which is even?", "A")]
    assert read(files, input="day", label="price") == [("2020-01-02", n) for n in ("1.50", "2.00")]
    assert read(files, input="subject", label="answer")[0] == ("math", "1")
    with pytest.raises(ValueError, match=r"row 1: 'image' holds .*bytes"):
        read(files, input="image", label="answer")


def test_a_workbook_gives_cells_as_they_show_from_the_chosen_sheet():
    cells = [["text", "label"], [datetime.datetime(2020, 1, 2), 0.1 + 0.2], ["b", True]]
    files = {"t.xlsx": workbook([["notes"]], cells)}
    assert read(files, sheet="Part 2") == [("2020-01-02", "0.3"), ("b", "TRUE")]
    with pytest.raises(ValueError, match=r"2 filled sheets.*'Part 2'"):
        read(files)


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


CSV = b"text,label\nsecret,1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.parquet", b"PAR1secretPAR1", "cannot be read as Parquet"),
        ("t.parquet", parquet({"text": ["secret"], "label": [1]})[:-9], "read as Parquet"),
        ("t.parquet", parquet({"text": ["secret"]}), "its schema has no 'label'"),
        ("t.parquet", parquet({"text": ["a", "b"], "label": [1, None]}), "row 2: 'label' holds no"),
        ("t.parquet", CSV, "not the Parquet file"),
        ("t.xlsx", zipped({"xl/workbook.xml": "secret"}), "cannot be read as a workbook"),
        ("t.xlsx", zipped({"t.csv": CSV}), "a zip archive"),
        ("t.xlsx", b"\xd0\xcf\x11\xe0secret", "one with a password"),
        ("t.xlsx", workbook([["text", "label"], ["secret", "=1+1"]]), "row 2: 'label' holds no"),
        ("t.csv.gz", gzip.compress(CSV)[:-5], "cannot be read as gzip"),
        ("t.csv.gz", gzip.compress(gzip.compress(CSV)), "compressed twice"),
        ("t.csv", bz2.compress(CSV), "bzip2"),
        ("t.csv", lzma.compress(CSV), "xz"),
        ("t.json", b'[{"text": "secret",\n"label": 1},]', "JSON array: line 2"),
        ("t.json", b'[["secret", 1]]', "row 1 of its JSON array"),
        ("t.jsonl", b'{"text": [NaN, "secret"], "label": 1}', "line 1: 'text' holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_its_format(name, content, message):
    with pytest.raises(ValueError, match=f"the table '{name}': .*{message}") as caught:
        read({name: content})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_compressed_file_past_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_BYTES", 5000)
    with pytest.raises(ValueError, match="unpacks to over"):
        read({name: SAVED[name]()})


MMLU = {
    "test/law.csv": "Is it so?,yes,no,A\nIs it not?,yes,no,B\n",
    "test/art.csv": "Who?,A,he,B\n",
    "test/._art.csv": b"\0",
    "test/old/art.csv": "Why?,a,b,A\n",
    "dev/art.csv": "When?,now,then,A\n",
}
COLUMNS = {"columns": ["text", "A", "B", "label"], "choices": ["A", "B"]}


def test_a_pattern_joins_files_in_the_order_of_their_names():
    found = read(MMLU, file="test/*.csv", **COLUMNS)
    assert found == [("Who?", "B"), ("Is it so?", "A"), ("Is it not?", "B")]
    assert len(read(MMLU, file="**/art.csv", **COLUMNS)) == 3
    keys = settings(file="test/*.csv", group="{file}", groups=["law"], **COLUMNS)
    assert check(keys, streams(MMLU)).summary == (
        "3 items, 2 labels, from 2 tables; 1 row in none of the groups; 1 label only once, first "
        "on line 1 of 'test/law.csv'"
    )
    with pytest.raises(ValueError, match=r"'test/art\.csv': line 1: 'label' does not name one"):
        read(MMLU | {"test/art.csv": "Who?,she,he,C"}, file="test/*.csv", **COLUMNS)


def test_a_plain_table_is_preferred_and_the_summary_says_so():
    files = {"info.json": "{}", "old.xlsx": "", "t[1].csv": CSV, "t1.json": "{}"}
    assert "from 't[1].csv'" in check(settings(), streams(files)).summary
    assert read(files, file="t[1].csv") == [("secret", "1")]


def test_the_budgets_count_items_and_their_results():
    files = {"t.csv": as_csv([("text", "label"), *ROWS])}
    assert check(settings(shots=5), streams(files), calls=1295).items == 1295
    with pytest.raises(ValueError, match=r"1295 items and limits\.calls is 1294"):
        check(settings(shots=5), streams(files), calls=1294)
    with pytest.raises(ValueError, match=r"limits\.out_bytes is 9000"):
        check(settings(), streams(files), out_bytes=9000)


def test_each_shard_needs_an_item_and_has_its_own_budget():
    files = {"t.csv": "text,label\na,1\nb,0\nc,1\n"}
    assert check(settings(), streams(files), calls=2, out_bytes=200, shards=2).items == 3
    with pytest.raises(ValueError, match=r"2 items in a shard and limits\.calls is 1"):
        check(settings(), streams(files), calls=1, shards=2)
    with pytest.raises(ValueError, match="3 items for 4 shards"):
        check(settings(), streams(files), shards=4)
