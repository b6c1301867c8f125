"""The built-in harness reads tables as people save them, and says what is wrong with the rest."""

import io

import pytest

from builtin_rig import FOLDERS, read, settings, streams
from checkout import CHECKOUT
from heldout import archive
from heldout_node.harness import check

SAMPLES = CHECKOUT / "tests" / "samples" / "tables"
CLEAN = [
    ("a warm, funny film", "good"),
    ('the "twist" is no twist', "bad"),
    ("café scenes; little else", "bad"),
    ("worth seeing twice", "good"),
    ("slow but it pays off", "good"),
]
HEADERLESS = {"columns": ["text", "label"]}


SAVED = {
    "as it is": lambda text: text,
    "mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "other case": lambda text: text.replace("text", "TEXT").replace("label", "Label "),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("name", ["reviews.csv", "reviews.tsv", "reviews.jsonl"])
@pytest.mark.parametrize("saved", SAVED)
def test_however_it_was_saved_the_items_are_the_same(name, saved):
    assert read({name: SAVED[saved]((SAMPLES / name).read_text("utf-8"))}) == CLEAN


@pytest.mark.parametrize(
    ("text", "keys", "first"),
    [
        ("text;label\na, b;1\nc;0\n", {}, "a, b"),
        ('sep=;\n"Films" of, note;\n;\ntext;label;\na;1;\n;;\nc;0;\n', {}, "a"),
        ('text, label\n"a, b", 1\nc, 0\n', {}, "a, b"),
        ('text,label\r\n"a\r\nb",1\r\nc,0\r\n', {}, "a\nb"),
        ("text,label\na,1\n\ufefftext,label\nc,0\n", {}, "a"),
        ("text,label\né,1\nc,0\n".encode("cp1252"), {"encoding": "cp1252"}, "é"),
        ("text,label\né,1\nc,0\n".encode("utf-8-sig"), {"encoding": "cp1252"}, "é"),
        ("一上,1\nc,0\n".encode("utf-16-le"), HEADERLESS, "一上"),
        ("“a”,1\r\nc,0\r\n".encode("utf-16-be"), HEADERLESS, "“a”"),
        ('"a, b\t1\nc\t0\n', HEADERLESS, '"a, b'),
        ('"a" b\t1\nc\t0\n', HEADERLESS, '"a" b'),
        ('"a"\t1\nc\t0\n', HEADERLESS | {"quotes": False}, '"a"'),
        ('"a"\t1\nc\t0\n', HEADERLESS | {"quotes": True}, "a"),
        ("Text,Label\na,1\nc,0\n", HEADERLESS, "a"),
        ("a,b;1\nc;0\n", HEADERLESS | {"delimiter": ";"}, "a,b"),
        ('{"text": "a\u2028b", "label": 1}\n{"label": 0, "text": "c"}', {}, "a\u2028b"),
    ],
)
def test_layouts(text, keys, first):
    assert read({"t.csv": text}, **keys) == [(first, "1"), ("c", "0")]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("", {}, "it is empty"),
        ("text,label", {}, "a header and no items"),
        (b"PK\x03\x04secret", {}, "cannot be read as a workbook"),
        ("text,label\nsecret\0,1\n", {}, "zero bytes"),
        ("text\tlabel\nsecrets\0\t1\n", {}, "zero bytes"),
        (b"text,label\nsecret \xe9,1\n", {}, "line 2 is not UTF-8"),
        (b"\xef\xbb\xbftext,label\n\xe9secret,1\n", {}, "line 2 is not UTF-8 text"),
        ("secret\t1\nb\t0\n", {}, "no header row.*columns = "),
        ("text;secret\nb;0\n", {}, "header on line 1 has no column 'label'"),
        ("text,label,Label\nsecret,1,0\n", {}, "'label' twice"),
        ("text,label\na,1\nsecret, b,0\n", {}, "line 3 has 3 cells"),
        ("text,label,\nsecret, b,0\n", {}, "line 2 has 3 cells"),
        ("text,label\nsecret\n", {}, "line 2 has 1 cell,"),
        ('text,label\n"secret,1\nb,0\n', {}, "line 2 has a quote"),
        ("secret,1\ntext,label\nb,1\n", {}, "line 1 is an item above the header"),
        ("text,label\nsecret,\n", {}, "line 2: 'label' holds no label"),
        ("text,label\nsecret,#N/A\n", {}, "line 2: 'label' holds no label"),
        ("text,label\na,1\nsecret,NaN\n", {}, "line 3 marks its label as missing"),
        ("text,label\n,secret\n", {}, "line 2: 'text' is empty"),
        ("text,label\na,secret\nb,SECRET\n", {}, "line 2 and line 3 differ only"),
        ("text,label\na,secret\nb,secret.\n", {"ignore_case": True}, "differ only"),
        ("text;label\nsecret;1,5\n", {}, "line 2 may have a decimal comma"),
        ("text;label\nsecret;1,5\n", {"metric": "mae"}, "line 2: 'label' is not a number"),
        ("text;label\nsecret;1.234\n", {"metric": "mae", "decimal": ","}, "not a number"),
        ("text,label\nsecret,9\n", {"metric": "mae", "range": [0, 5]}, "outside `range`"),
        ("text,label\nsecret,1\n", {"request": "{input:number}"}, "line 2: 'text' is not a num"),
        ("text,label\nsecret,1\n", {"answers": {"1": "yes"}}, "leads to none of its labels"),
        ('"secret\t1\nb"\t0\n', HEADERLESS, "line 1 has quotes that may wrap"),
        ('"secret"\t1\nb\t0\n', HEADERLESS, "line 1 has quotes that may wrap"),
        ("secret,b;1\n", HEADERLESS, "separated in two ways"),
        ("secret,a\t1\nb,c\n", HEADERLESS, "line 2 has 1 cell,"),
        ("secret\t1\t2\n", HEADERLESS, "line 1 has 3 cells, and `columns` names 2"),
        ("secret\tclass\na\t1\nb\t0\n", HEADERLESS, "line 1 looks like a header"),
        ('{"text": "secret", "label": NaN}', {}, "line 1 marks its label as missing"),
        ('{"text": "secret", "label": 1, "label": 0}', {}, "line 1 is not one JSON object"),
        ('{"text": "a", "label": 1}\n{"secret": 1, "text": 2}', {}, "line 2 has no 'label'"),
        ('{"text": "a", "label": ["secret"]}', {}, "a list or an object"),
    ],
)
def test_a_bad_table_is_explained_and_never_quoted(text, keys, message):
    with pytest.raises(ValueError, match=message) as caught:
        check(settings(**keys), streams({"t.csv": text}))
    assert "secret" not in str(caught.value).lower()


@pytest.mark.parametrize(
    ("rows", "keys", "line"),
    [
        ("a;1\nb;1.0\nc;TRUE\nd;true", {}, "4 items, 2 labels"),
        ("a;x\nb;X", {"ignore_case": True}, "2 items, 1 label"),
        (
            "a;x\nb;X",
            {"ignore_case": False},
            "2 items, 2 labels; 2 labels only once, on lines 2, 3",
        ),
        ("a;1,5\nb;1,50", {"decimal": ",", "metric": "mae"}, "2 items, 1 label"),
    ],
)
def test_which_labels_are_the_same(rows, keys, line):
    assert check(settings(**keys), streams({"t.csv": "text;label\n" + rows})).summary == line


LISTING = {"set/t.csv": "text,label,name\nx\\secret.png,1,secret.png", "set/x/secret.png": b"\xff"}


def test_files_with_labels():
    files = {"dog/1": "", "cat/2.csv": "", ".git/HEAD": "", "cat/.DS_Store": "", "README.md": ""}
    assert read(files, **FOLDERS) == [("cat/2.csv", "cat"), ("dog/1", "dog")]
    assert read(LISTING, files="raw") == [("set/x/secret.png", "1")]


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"a.csv": "", "b.csv": ""}, {}, "has 2 tables"),
        ({"a.txt": ""}, {}, "no .csv"),
        ({"a.csv": ""}, {"file": "b.csv"}, "no file 'b.csv'"),
        ({"a/1": "", "b/1": "", "secret": ""}, FOLDERS, "1 of 3 files are not directly"),
        ({"secret/1": ""}, FOLDERS, "fewer than two"),
        ({"secret/1": b"\xff", "b/1": ""}, FOLDERS, "1 of 2 files are not UTF-8"),
        ({"t.csv": "text,label\n/etc/secret,1"}, {"files": "raw"}, "line 2: 'text' names no file"),
        ({"t.csv": "text,label\nt.csv,1"}, {"files": "raw"}, "names no file"),
        (LISTING, {"files": "text"}, "line 2: its file is not UTF-8"),
        (
            LISTING,
            {"files": "base64", "input": ["text", "name"], "request": "{input}"},
            "repeats the file's name",
        ),
    ],
)
def test_a_bad_folder_is_explained_and_never_quoted(files, keys, message):
    with pytest.raises(ValueError, match=message) as caught:
        check(settings(**keys), streams(files))
    assert "secret" not in str(caught.value)


def test_a_packed_folder_is_checked_as_it_streams():
    packed = io.BytesIO()
    archive.pack(archive.scan(SAMPLES), packed.write)

    def checked(calls):
        members = archive.members(io.BytesIO(packed.getvalue()).read, archive.Limits(1 << 20, 9))
        return check(settings(file="./reviews.jsonl"), members, calls).summary

    assert checked(5) == "5 items, 2 labels"
    with pytest.raises(ValueError, match=r"5 items and limits\.calls is 4"):
        checked(4)


def table(rows):
    return {"t.csv": rows.replace(" / ", "\n")}


PETS = {"cat/1": "", "cat/2": "", "dog/1": ""}
NESTED = '{"text": {"a": [{"Label": "secret"}]}, "label": "secret"}'
HALF = {"answers": {"LABEL_0": "negative", "LABEL_1": "pos"}}
COPIED = {"input": ["text", "gold"], "request": "{input}"}


@pytest.mark.parametrize(
    ("kind", "files", "keys"),
    [
        ("first-row", table("label,text / pos,secret / neg,b"), HEADERLESS),
        ("first-row", table("text,secret / a,pos"), HEADERLESS | {"metric": "exact_match"}),
        ("first-row", table("sentiment,review / pos,secret / neg,b"), HEADERLESS),
        ("first-row", table("review,sentiment / secret,pos / b,neg"), HEADERLESS),
        ("first-row", table("Satz,Urteil" + " / secret,pos / b,neg" * 4), HEADERLESS),
        ("last-row", table("text,label / secret,1 / b,1 / Total,2"), {}),
        ("last-row", table("text,label / secret,1 / b,2 / Total:,3"), {"metric": "mae"}),
        ("swapped", table("pos,secret / neg,b / pos,c / neg,d"), HEADERLESS),
        ("label-in-input", table("text,gold,label / a,Secret,secret / b,1.0,1"), COPIED),
        ("label-in-input", {"t.jsonl": NESTED}, {}),
        ("missing", table("text,label / a,secret / b,NA"), {}),
        ("missing", table("text,label / a,secret / b,NaN"), {}),
        ("missing", table("text,label / #NAME?,secret"), {}),
        ("equal-numbers", table("text,label / secret,1.1 / b,1.10"), {}),
        ("equal-numbers", {"007/secret": "", "7/b": "", "8/c": ""}, FOLDERS),
        ("answers", table("text,label / a,pos / b,secret"), HALF),
        ("notes", PETS | {"cat/README.md": ""}, FOLDERS),
        ("notes", PETS | {"cat/secret.csv": ""}, FOLDERS),
        ("dot-folders", PETS | {".secret/1": ""}, FOLDERS),
    ],
)
def test_a_doubt_is_refused_until_it_is_accepted(kind, files, keys):
    with pytest.raises(ValueError, match=rf'accept = \["{kind}"\]') as caught:
        read(files, **keys)
    assert "secret" not in str(caught.value).lower()
    assert len(read(files, accept=[kind], **keys)) >= len(files)


@pytest.mark.parametrize(
    "rows",
    [
        'text,label / "Best film,pos / dull,neg / screen is 12",pos',
        'label,text / pos,"Best film / pos,screen is 12"',
        'text,note,label / a,"b,pos / c,12",pos',
        'text\tlabel / "a\tpos / b / c"\tpos',
    ],
)
def test_a_stray_quote_swallows_no_rows(rows):
    with pytest.raises(ValueError, match=r"line 2 opens a quoted cell.*quotes = true"):
        read(table(rows))
    assert len(read(table(rows), quotes=True)) == 1


@pytest.mark.parametrize("label", ["pos", "1"])
def test_an_invisible_character_makes_no_new_label(label):
    with pytest.raises(ValueError, match="an invisible character"):
        read(table(f"text,label / a,{label} / b,{label}\u200b"))


@pytest.mark.parametrize(
    ("rows", "keys", "count"),
    [
        ("great,pos / dull,neg", HEADERLESS, 2),
        ("fine,none / a,pos / b,pos / c,neg / d,neg", HEADERLESS, 5),
        ("a,Paris / b,NA / c,007 / d,7", HEADERLESS | {"metric": "exact_match"}, 4),
        ('text,label / "Well, yes / and, no",pos / b,neg', {}, 2),
        ('label,text / pos,"Well / and, no" / neg,b', {}, 2),
        ("text,label / 1,1.1 / 1,1.2 / 2,2.1 / 2,2.2", {"metric": "mae"}, 4),
        ("text,label / a,pos / b,neg / total,neg", {}, 3),
        ("text,label / a,pos / b,pos", HALF, 2),
    ],
)
def test_clean_tables_raise_no_doubt(rows, keys, count):
    assert len(read(table(rows), **keys)) == count


def test_the_advice_on_columns_is_for_tables_with_no_header():
    with pytest.raises(ValueError, match=r"has a header, use its names.*Only if its first row"):
        read(table("sentiment,review / pos,a"))


def test_the_summary_points_at_labels_that_occur_once():
    files = table("text,label / a,pos / b,pso / c,pos / d,other")
    assert (
        check(settings(), streams(files)).summary
        == "4 items, 3 labels; 2 labels only once, on lines 3, 5"
    )
    assert check(settings("exact_match"), streams(files)).summary == "4 items, 3 labels"
    many = table("text,label" + "".join(f" / a{at},{at}" for at in range(12)))
    assert check(settings(), streams(many)).summary.endswith("10, 11 and 2 more")
