"""A leaderboard: its ranking, its page in Chromium, and the command that checks it."""

import copy
import html
import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest

import contest
from browser import Tab, chromium
from heldout.report import ranking
from heldout.verdict.plan_rules import BUILTIN_SETTINGS
from heldout.verdict.programs import Program
from heldout_app.auditor import bundle_checks, leaderboard
from office import changed
from rig import ANY_HOST, Desk
from service_rig import Served


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("leaderboard"))
    bundles = [ran.bundle for ran in contest.hold(desk)]
    assert desk.heldout("ledger", "-o", "export").returncode == 0
    done = desk.heldout("leaderboard", "export", *bundles, "--trust", desk.trust, "-o", "site")
    assert done.returncode == 0, done.stderr
    return desk, bundles


def test_the_page_opens_with_the_winner_and_keeps_every_attempt_in_view(published):
    with chromium() as browser:
        for width in (1440, 390):
            with Tab(browser, (published[0].folder / "site/index.html").as_uri(), width) as tab:
                rows = tab.page.locator(".ranking li").all_inner_texts()
                said = " ".join(tab.page.locator("main").inner_text().split())
                assert not tab.scrolls_sideways()
                assert tab.complaints == tab.serious_findings() == []
    assert said.startswith("Leaderboard quiz: accuracy winner has the best score. Higher")
    assert [row.split()[:2] for row in rows] == [
        ["winner", "0.975"],
        ["middling", "0.6"],
        ["weak", "0.525"],
    ]
    assert ["tied with" in row for row in rows] == [False, True, True]
    assert all("SIMULATED" in row and "(95%: " in row for row in rows) and "run 3 of 5" in rows[0]
    assert f"with {contest.MARKUP}: failed, because the model exited" in said
    assert "refused, because the dataset has used all" in said
    assert "Caution" not in said and "relay" not in said


def test_the_datasets_page_and_the_reports_name_the_winner_too(published):
    desk, bundles = published
    claims = "[claims.accuracy]\nvalue = 0.9\ntolerance = 0.01\n[metrics.accuracy]\n"
    plan = (desk.folder / "contest.toml").read_text().replace('label = "label"', 'label = "Label"')
    desk.heldout("seal", "quiz.csv", "-o", "again.sealed", *ANY_HOST)
    (desk.folder / "claimed.toml").write_text(plan.replace("quiz.sealed", "again.sealed") + claims)
    evidence = {"run": bundles[1], "missed": desk.run("claimed.toml").bundle, "history": "export"}
    for name, path in evidence.items():
        desk.heldout("report", path, "--trust", desk.trust, "-o", f"{name}.html")
    dataset = desk.verify(bundles[0])[1]["digests"]["dataset"]
    expected = {
        f"/console/datasets/{dataset}": "The best of 3 models is winner, with accuracy 0.975 (95%",
        "/console/runs?model=winn": "contest winner quiz evaluator",
        "/console/datasets": "quiz evaluator",
        "/console/compare?run=2&run=3": "tested different models: middling and winner",
        "/console/compare?run=4&run=6": 'Harness setting label: "label" → "Label"',
        "/console/runs/1": "Read the model's start-up log",
        "run": "the model winner on the held-out dataset quiz. The result was accuracy = 0.975",
        "missed": "run 6 succeeded, but missed its claim accuracy",
        "history": "The evaluator evaluator owns this dataset",
    }
    with chromium() as browser, Served(desk.home) as served:
        for width in (1440, 390):
            with Tab(browser, served.console_link(), width) as tab:
                for page, words in expected.items():
                    tab.go(page if page[0] == "/" else (desk.folder / f"{page}.html").as_uri())
                    said = " ".join(tab.page.locator("body").inner_text().split())
                    assert words in said or (width == 390 and " evaluator" in words), said
                    assert ("Scored differently" in said) == page.endswith("run=6")
                    assert not tab.scrolls_sideways(), page
                    assert width == 1440 or tab.serious_findings() == []


def test_the_command_on_the_page_checks_it_and_finds_an_edit(published):
    desk, _ = published
    auditor = copy.copy(desk)
    auditor.folder = shutil.copytree(desk.folder / "site", desk.folder / "copy")
    page = (index := auditor.folder / "index.html").read_text()
    command = shlex.split(html.unescape(re.search(r"<code>heldout (leaderboard.*?)<", page)[1]))
    names = desk.folder / "other-names.toml"
    names.write_text(
        re.sub(r'(role = "evaluator"\nname = ").*', r'\1somebody"', desk.trust.read_text())
    )
    assert "somebody" in names.read_text()
    assert "VERIFIED" in auditor.heldout(*command[:-1], names).stdout
    index.write_text(page.replace("0.525", "0.625"))
    assert auditor.heldout(*command[:-1], names).returncode == 4


def test_a_missing_bundle_or_a_failed_audit_is_refused(published):
    desk, bundles = published

    def refusal(export, *given, output="unmade"):
        done = desk.heldout("leaderboard", export, *given, "--trust", desk.trust, "-o", output)
        assert done.returncode and not (desk.folder / "unmade").exists()
        return " ".join(done.stderr.split())

    assert "the bundle of run 3 (contest, on quiz) is missing" in refusal(
        "export", bundles[0], bundles[2]
    )
    lines = (desk.folder / "export").read_text().splitlines(keepends=True)
    (desk.folder / "cut").write_text("".join(lines[:-1]))
    assert "fails its audit" in refusal("cut", *bundles)
    assert "no run has the metric" in refusal("export", *bundles, "--metric", "f1")
    assert "other files" in refusal("export", *bundles, output="home")
    assert "would lack" in refusal("export", *bundles[:3], output="site")


def test_unanswered_calls_and_a_foreign_relay_are_shown_beside_the_score(published, monkeypatch):
    desk, bundles = published
    checked_alone = bundle_checks.checked_alone

    def hindered(path, trust):
        found = checked_alone(path, trust)
        calls = (found.verdict.calls or {}) | {"failed": 2, "refused": 3, "too_large": 4}
        programs = found.verdict.programs | {"relay": Program(None, "0" * 64, builtin=False)}
        return replace(found, verdict=replace(found.verdict, calls=calls, programs=programs))

    monkeypatch.setattr(bundle_checks, "checked_alone", hindered)
    trust = bundle_checks.read_trust(desk.trust)
    page = leaderboard.build(desk.folder / "export", bundles, trust, None, None).index.decode()
    for words in ("2 of the harness's calls failed", "3 of the", "4 of the"):
        assert page.count(words) == 3
    assert "Scored by heldout's built-in harness, through a relay that" in html.unescape(page)


def naming(plan, model):
    settings = json.loads(plan.harness.env[BUILTIN_SETTINGS]) | {"request": {"model": model}}
    return changed(
        plan, harness=changed(plan.harness, env={BUILTIN_SETTINGS: json.dumps(settings)})
    )


def test_only_runs_that_were_scored_alike_are_ranked_together(published):
    desk, bundles = published
    trust = bundle_checks.read_trust(desk.trust)
    made = leaderboard.build(desk.folder / "export", bundles, trust, None, None)
    checked = {run: bundle_checks.checked_alone(path, trust) for run, path in made.bundles.items()}
    winner = checked[3]

    def boards(better=None, **fields):
        other = replace(winner, **fields)
        found = ranking.standings(made.standings[0].dataset, checked | {3: other}, None, better)
        return [[row.first.name for row in board.rows] for board in found.boards]

    assert boards("lower") == [["weak", "middling", "winner"]]
    plan = winner.plan
    settings = {
        name: text.replace('"label"', '"other"', 1) for name, text in plan.harness.env.items()
    }
    for differs in (
        {"harness": changed(plan.harness, env=settings)},
        {"ambient": plan.ambient | {"HELDOUT_SEED": "7"}},
        {"limits": changed(plan.limits, call_seconds=1)},
        {"ciphertext": "0" * 64},
    ):
        assert boards(plan=changed(plan, **differs)) == [["middling", "weak"], ["winner"]]
    # The server's name for its model may differ, unless it would bring in a column.
    assert ranking.conditions(naming(plan, "a")) == ranking.conditions(naming(plan, "b"))
    assert ranking.conditions(naming(plan, "a")) != ranking.conditions(naming(plan, "{hint}"))
    # Programs that score themselves share no harness.
    alone = [
        plan.model_copy(update={"containers": [plan.relay, changed(plan.harness, command=[name])]})
        for name in ("honest", "boastful")
    ]
    assert ranking.conditions(alone[0]) != ranking.conditions(alone[1])
    namesake = replace(winner.verdict.programs["model"], label="weak")
    weak = checked[4].verdict.programs["model"]
    assert boards(verdict=replace(winner.verdict, programs={"model": namesake})) == [
        [f"weak ({namesake.digest[:12]})", "middling", f"weak ({weak.digest[:12]})"]
    ]
    # The same model under a new name is ranked by its first score.
    again = replace(checked[2].verdict.programs["model"], label="renamed")
    assert boards(verdict=replace(winner.verdict, programs={"model": again})) == [
        ["middling", "weak"]
    ]
