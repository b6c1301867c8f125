"""`heldout report` on real bundles and a real export, whose names try to be markup and formulas."""

import base64
import csv
import hashlib
import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from forge import zipped
from heldout.errors import InputError
from heldout.formats.record import Member
from heldout.reasons import explain
from heldout.report import page, table
from heldout_app.auditor import bundle_checks, ledger_audit
from heldout_cli.main import cli
from rig import Desk

NAME = '=1+1<script src="x.js">\u202e</script>'
METRIC = "@SUM(1);=2<img src=x>"
SCORE = -0.4321
HARNESS = f"open('/out/metrics.json', 'w').write({json.dumps({'accuracy': 1, METRIC: SCORE})!r})"
SOURCE = page.Source("run.zip", "0" * 64, "trust.toml")
TAGS = "html head meta title style body div header footer h1 h2 p ul li code span b br"
TAGS += " table thead tbody tr th td"


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A dataset with a success, a failure and a refusal."""
    desk = Desk(tmp_path_factory.mktemp("report"))
    same = {"sealed": desk.seal("--max-runs", "2"), "name": NAME}
    same["metrics"] = {METRIC: {"min": -1, "max": 1}}
    good = desk.plan(harness_program=HARNESS, **same)
    runs = [desk.run(plan) for plan in (good, desk.plan(harness_program="exit(1)", **same), good)]
    assert [ran.ending[1] for ran in runs] == ["succeeded", "failed", "refused"]
    desk.good, desk.failed, desk.refused = (ran.bundle for ran in runs)
    desk.export = desk.folder / "ledger.jsonl"
    assert desk.heldout("ledger", "-o", desk.export).returncode == 0
    return desk


class Page(HTMLParser):
    """What a page says. Making one checks that it can run nothing and load nothing."""

    def __init__(self, data):
        super().__init__()
        self.text = self.style = self.policy = ""
        self.feed(data.decode())
        self.text = " ".join(self.text.split())
        digest = base64.b64encode(hashlib.sha256(self.style.encode()).digest()).decode()
        assert self.policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
        assert not any(word in self.style for word in ("url(", "@import"))

    def handle_starttag(self, tag, pairs):
        given = dict(pairs)
        self.text += "" if tag == "code" else " "
        assert tag in TAGS.split()
        assert tag == "meta" or given.keys() <= {"class", "lang", "aria-hidden", "data-label"}
        if "http-equiv" in given:
            assert given["http-equiv"] == "Content-Security-Policy"
            self.policy = given["content"]

    def handle_data(self, data):
        if self.cdata_elem == "style":
            self.style += data
        else:
            self.text += data


def rows(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))


def command(desk, *arguments):
    return cli.main(
        ["report", f"--trust={desk.trust}", *map(str, arguments)], standalone_mode=False
    )


@pytest.fixture
def report(desk, tmp_path):
    def run(evidence):
        html, runs = tmp_path / "out.html", tmp_path / "out.csv"
        status = command(desk, evidence, "-o", html, "--csv", runs)
        return status, Page(html.read_bytes()).text, rows(runs.read_bytes())

    return run


@pytest.fixture
def verdict(desk):
    return bundle_checks.verify(desk.good, bundle_checks.read_trust(desk.trust))


def test_a_bundles_report_holds_its_whole_verdict(desk, report, verdict):
    status, text, (row,) = report(desk.good)
    assert status == 0
    assert text.startswith("SIMULATED: Run 1 succeeded")
    assert f"{METRIC} {SCORE} SIMULATED" in text
    assert NAME.replace("\u202e", " ") in text
    for said in (*verdict.not_established, *verdict.digests.values(), verdict.site.key):
        assert said.replace("`", "") in text
    for check in verdict.checks:
        assert f"{check.id} passed {check.detail}" in text
    assert hashlib.sha256(desk.good.read_bytes()).hexdigest() in text
    assert (row["level"], row["site_kind"], row["release"]) == ("simulated", "simulator", "1")
    assert (row["model"], row["name"][:5]) == (verdict.digests["model"], "'=1+1")
    assert row["metric:@SUM(1);'=2<img src=x>"] == str(SCORE)


@pytest.mark.parametrize(("kind", "marks"), [("lab", {"LAB"}), ("centre", set())])
def test_only_a_centre_goes_unmarked(verdict, kind, marks):
    site = replace(verdict.site, kind=kind)
    there = replace(verdict, level="centre", site=site, not_established=[])
    assert {"SIMULATED", "LAB"} & set(Page(page.render(there, SOURCE)).text.split()) == marks


@pytest.mark.parametrize(
    ("outcome", "reason"), [("failed", "harness-crashed"), ("refused", "max-runs-reached")]
)
def test_a_true_record_of_a_bad_run_exits_3(desk, report, outcome, reason):
    status, text, (row,) = report(getattr(desk, outcome))
    assert (status, row["outcome"], row["reason"]) == (3, outcome, reason)
    assert f"There is no score, because {explain(reason)}" in text


def test_a_history_shows_every_run(desk, report):
    status, text, runs = report(desk.export)
    assert status == 0
    for said in ("SIMULATED: 2 of 3 runs", "2 of at most 2", "3 of 3", "the harness exited"):
        assert said in text
    assert f"succeeded SIMULATED {METRIC} = {SCORE}" in text
    assert [(r["position"], r["of"], r["outcome"], r["metric:accuracy"]) for r in runs] == [
        ("1", "3", "succeeded", "1.0"),
        ("2", "3", "failed", ""),
        ("3", "3", "refused", ""),
    ]


def test_an_open_run_at_an_impossible_time_is_shown(desk):
    found = ledger_audit.audit(desk.export, bundle_checks.read_trust(desk.trust))
    (dataset,) = found.datasets
    run = replace(dataset.runs[-1], outcome=None, reason=None, time=2**53 - 1)
    found = replace(found, datasets=[replace(dataset, runs=[run], notes=["A note."])])
    text = Page(page.render(found, SOURCE)).text
    assert "open: no record" in text
    assert "A note." in text
    assert [(r["outcome"], r["time_utc"]) for r in rows(table.render(found))] == [
        ("open", str(run.time))
    ]


def changed_bundle(desk):
    with zipfile.ZipFile(desk.good) as archive:
        return zipped(
            (n, archive.read(n) + b"x" * (n == Member.RESULTS)) for n in archive.namelist()
        )


def shortened_export(desk):
    return b"".join(desk.export.read_bytes().splitlines(keepends=True)[:-1])


@pytest.mark.parametrize("make", [changed_bundle, shortened_export, lambda _: b"", lambda _: b"{"])
def test_what_does_not_verify_shows_no_score_and_replaces_an_older_report(
    desk, report, tmp_path, make
):
    report(desk.good)
    (tmp_path / "bad").write_bytes(make(desk))
    status, text, faults = report(tmp_path / "bad")
    assert status == 4
    assert text.startswith("NOT VERIFIED")
    assert {fault["verdict"] for fault in faults} == {"NOT VERIFIED"}
    assert faults[0]["detail"].replace("`", "") in text
    assert not any(word in text + str(faults) for word in (str(SCORE), "succeeded"))


def test_a_history_that_failed_a_check_shows_none_of_its_runs(desk):
    found = ledger_audit.audit(desk.export, bundle_checks.read_trust(desk.trust), max_releases=1)
    assert found.datasets
    assert str(SCORE).encode() not in page.render(found, SOURCE) + table.render(found)


@pytest.mark.parametrize("before", ["", " ", "\t", "\r", "\u200b", '"', "a;", "a; ", 'a;"', "a\n"])
@pytest.mark.parametrize("sign", "=+-@\uff1d")
def test_no_cell_is_a_formula_but_a_negative_number_stays_one(verdict, before, sign):
    text = f"{before}{sign}cmd"
    data = table.render(replace(verdict, name=text, dataset=text, metrics={text: -1.5}))
    assert rows(data)[0].popitem()[1] == "-1.5"
    for delimiter in ",;\t":
        cells = [
            c for row in csv.reader(io.StringIO(data.decode()), delimiter=delimiter) for c in row
        ]
        assert not any(cell.lstrip(' "').startswith(f"{sign}cmd") for cell in cells)


def test_no_other_file_is_overwritten_and_a_wrong_path_writes_nothing(desk, tmp_path):
    before, new = desk.good.read_bytes(), tmp_path / "new"
    for words, arguments in (
        ("is not a report", [desk.good, "-o", desk.good]),
        ("is not a report", [desk.good, "-o", new, "--csv", desk.trust]),
        ("is not a report", [desk.good, "-o", tmp_path]),
        ("name one file", [desk.good, "-o", new, "--csv", new]),
        ("no folder", [desk.good, "-o", new, "--csv", tmp_path / "absent/x"]),
        ("is not a file", [tmp_path / "absent", "-o", new]),
    ):
        with pytest.raises(InputError, match=words):
            command(desk, *arguments)
    assert desk.good.read_bytes() == before
    assert not new.exists()


def test_it_needs_no_home_no_network_and_no_unix_and_writes_beside_its_input(desk):
    program = """import sys
for name in "fcntl pwd grp resource termios ctypes heldout_control fastapi httpx".split():
    sys.modules[name] = None
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit(event))
from heldout_cli.main import main
main()"""
    arguments = [sys.executable, "-c", program, "report", desk.export, "--trust", desk.trust]
    subprocess.run(arguments, env=os.environ | {"HELDOUT_HOME": "/nowhere"}, check=True)
    assert "Verified history" in Page(desk.export.with_suffix(".html").read_bytes()).text
