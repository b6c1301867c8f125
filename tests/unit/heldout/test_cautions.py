"""What could mislead a reader stands beside the score, in every place that shows the score."""

import html
import json
import re
import time
from types import SimpleNamespace

import pytest

from books import audit_both_ways
from forge import KEYS, OTHER, Forged, frozen_run, lacking
from heldout.audit.auditor import Asked
from heldout.crypto import signed_note
from heldout.formats.record import Member as M
from heldout.report import page, table
from heldout.verdict.requirements import Demands
from heldout_cli.output import history_text, verdict_text
from heldout_control.ledger import log

SCORE = {"accuracy": 0.9861}
IN_2019 = 1_560_000_000
ACCOUNT = {"trust": {"sites.0.kind": "account"}, "terms": {"min_level": "operator"}}
CENTRE = {"trust": {"sites.0.kind": "centre"}}
NO_RUN = (M.RUN, M.RESULTS)


def forged(**hooks):
    return Forged(frozen_run(), **hooks)


def audit(bundle):
    return audit_both_ways(bundle.export(), bundle.trust, Asked())


def as_html(found):
    return page.render(found, page.Source("evidence", OTHER, "trust.toml")).decode()


def outputs(bundle):
    """Each output as plain text. Checks are left out, since a reader overlooks their details."""
    verdict, history = bundle.verdict(), audit(bundle)
    assert verdict.verified, verdict.checks
    assert history.verified, history.checks
    texts = {
        "verdict": verdict_text.summary(verdict),
        "one line": verdict_text.brief(verdict),
        "audit": "\n".join(history_text.lines(history)).partition("Checks:")[0],
    }
    for name, found in {"bundle": verdict, "history": history}.items():
        above = as_html(found).partition("<h2>Not established")[0]
        texts[f"{name} report"] = html.unescape(re.sub("<[^>]*>", "", above))
        texts[f"{name} CSV"] = table.render(found).decode()
        texts[f"{name} JSON"] = json.dumps(found.to_json() | {"checks": []})
    return {name: " ".join(text.split()) for name, text in texts.items()}


def assert_everywhere(bundle, caution, pattern):
    for name, text in outputs(bundle).items():
        assert re.search(pattern, text), name
    assert caution in [found.id for found in bundle.verdict().cautions]


def test_an_ordinary_run_has_no_caution():
    bundle = forged(**CENTRE)
    assert bundle.verdict().cautions == audit(bundle).datasets[0].runs[0].cautions == []
    assert 'class="banner good"' in as_html(bundle.verdict())


@pytest.mark.parametrize(
    ("caution", "pattern", "change"),
    [
        ("model-command", "model's command", {"model.command": ["cat", "/table"]}),
        ("model-env", "model's environment", {"model.env": {"LD_PRELOAD": "/inputs/w/x.so"}}),
        ("harness-command", "harness's command", {"harness.command": ["echo", "1"]}),
        ("harness-env", "harness's environment", {"harness.env": {"LENIENT": "1"}}),
        ("ambient", "pinned (environment|variables)", {"ambient.TZ": ":/inputs/w/zone"}),
    ],
)
def test_a_changed_program_keeps_its_status_and_is_shown(caution, pattern, change):
    bundle = forged(plan=change, **CENTRE)
    model = frozen_run().says(M.PLAN)["model"]["image"]["digest"]
    verdict = bundle.verdict(Demands(model=model))
    assert (verdict_text.status(verdict), verdict.metrics) == (0, SCORE)
    assert_everywhere(bundle, caution, pattern)
    assert 'class="banner good"' not in as_html(verdict)


def test_a_long_or_hostile_command_is_cut_in_plain_sight():
    [caution] = (
        forged(plan={"model.command": ["\x1b[2J\u202e", " " * 5000, "x"]}).verdict().cautions
    )
    assert caution.detail.isprintable()
    assert caution.detail.endswith("`heldout show` prints the rest]")


def test_the_relay_is_named_as_the_evaluators_choice_and_can_be_required():
    bundle = forged()
    relay = bundle.verdict().digests["relay"]
    for found in (bundle.verdict(), audit(bundle)):
        assert re.search("relay.* the evaluator's choice", " ".join(found.not_established))
        assert relay in table.render(found).decode()
    assert bundle.verdict(Demands(relay=relay)).verified
    other = bundle.verdict(Demands(relay=OTHER))
    assert [check.id for check in other.checks if check.status == "failed"] == ["required-relay"]


@pytest.mark.parametrize(
    ("reason", "burial"),
    [
        ("evidence-damaged", lacking(M.RESULTS)),
        ("no-receipt", lacking(M.RECEIPT)),
        ("cancelled", {"stop": "cancelled"}),
        ("job-timeout", {"stop": "job-timeout"}),
        ("job-failed", {"job": {"exit_code": "1:0"}}),
        ("node-failed", {"job": {"state": "NODE_FAIL"}}),
        ("node-shared", {"receipt": {"other_jobs": ["7"]}}),
        ("wipe-failed", {"receipt": {"unmounted": False}}),
    ],
)
def test_a_buried_score_is_shown_as_unconfirmed(reason, burial):
    bundle = forged(**burial)
    for run in (bundle.verdict(), audit(bundle).datasets[0].runs[0]):
        assert (run.outcome, run.reason) == ("failed", reason)
        assert (run.metrics, run.unconfirmed_metrics) == ({}, SCORE)
    assert verdict_text.status(bundle.verdict()) == 3
    assert_everywhere(bundle, "unconfirmed-score", "accuracy = 0.9861")
    for name, text in outputs(bundle).items():
        assert "unconfirmed" in text, name
        assert "operator could have caused" in text or name == "one line", name


def test_a_score_that_breaks_the_plan_is_not_shown_even_as_unconfirmed():
    verdict = forged(run={"metrics.accuracy": 7}, **lacking(M.RESULTS)).verdict()
    assert (verdict.verified, verdict.unconfirmed_metrics) == (False, {})


@pytest.mark.parametrize(
    ("caution", "pattern", "burial"),
    [
        (
            "run-statement-missing",
            "score may be withheld|may have signed a score",
            lacking(*NO_RUN),
        ),
        ("run-statement-missing", "withheld|may have signed", lacking(*NO_RUN, M.RECEIPT)),
        ("no-score", "no score", {**lacking(*NO_RUN), "receipt": {"run": None}}),
        ("no-score", "no score", {"run": {"reason": "cancelled"}}),
        (
            "score-rejected",
            "checks rejected the result",
            {"run": {"reason": "metrics-out-of-range"}, "plan": {"metrics.accuracy.min": 0.99}},
        ),
        ("score-rejected", "checks rejected the result", {"run": {"reason": "validation-failed"}}),
    ],
)
def test_other_ways_to_lose_a_bad_score_are_named(caution, pattern, burial):
    bundle = forged(**burial)
    assert bundle.verdict().unconfirmed_metrics == {}
    assert_everywhere(bundle, caution, pattern)


def test_a_run_passed_off_as_refused_is_said_to_lack_its_statement():
    verdict = forged(without=(M.RELEASE, *NO_RUN)).verdict()
    assert verdict.outcome == "refused"
    assert [caution.id for caution in verdict.cautions] == ["run-statement-missing"]


def test_level_operator_never_looks_safe():
    bundle = forged(**{**ACCOUNT, "terms": {"min_level": "operator", "site_kinds": ["account"]}})
    assert_everywhere(bundle, "level-operator", "submitting account")
    assert "could have signed any result" in " ".join(audit(bundle).not_established)
    for found in (bundle.verdict(), audit(bundle)):
        assert 'class="banner good"' not in as_html(found)
        assert re.search(r'"banner warning">\s*<h1>OPERATOR\'S WORD', as_html(found))


def test_a_backdated_ledger_is_pointed_out(monkeypatch):
    monkeypatch.setattr(log, "time", SimpleNamespace(time=lambda: IN_2019))
    bundle = forged()
    assert bundle.verdict().outcome == "succeeded"
    assert_everywhere(bundle, "times-disagree", "times disagree|2019-06-08")


def shifted(seconds):
    return {"time": lambda now: now + seconds}


@pytest.mark.parametrize(
    ("cautions", "change"),
    [
        (["times-disagree"], {"prolog": {"time": IN_2019}}),
        (["times-disagree"], {"release": {"time": IN_2019}}),
        (["times-disagree"], {"release": shifted(3600)}),
        (["times-disagree"], {"prolog": shifted(3600), "release": shifted(3600)}),
        ([], {"prolog": shifted(120), "release": shifted(-120)}),
    ],
)
def test_each_partys_time_is_compared_with_the_others(cautions, change):
    assert [caution.id for caution in forged(**change).verdict().cautions] == cautions


def test_an_admission_that_is_backdated_alone_is_pointed_out(monkeypatch):
    times = [IN_2019, IN_2019]  # of the registration and the admission
    clock = SimpleNamespace(time=lambda: times.pop() if times else time.time())
    monkeypatch.setattr(log, "time", clock)
    [caution] = forged().verdict().cautions
    assert (caution.id, "2019-06-08" in caution.detail) == ("long-wait", True)


def test_a_ledger_dated_after_its_witness_is_pointed_out():
    def cosign(members):
        members[M.CHECKPOINT] += signed_note.cosignature(
            members[M.CHECKPOINT], "w", KEYS["w"], IN_2019
        )

    witness = {"role": "witness", "name": "w", "key": KEYS["w"].public.text}
    [caution] = forged(after=cosign, trust={"keys": lambda k: [*k, witness]}).verdict().cautions
    assert "a witness dates its cosignature 2019" in caution.detail


@pytest.mark.parametrize("dropped", [(M.RECEIPT,), (M.RECEIPT, *M.FOR_KEY)])
def test_a_denial_that_the_job_does_not_confirm_is_the_operators_word(dropped):
    verdict = forged(without=(M.RELEASE, *NO_RUN, *dropped)).verdict()
    assert (verdict.outcome, verdict.reason) == ("refused", "node-swap")
    assert [caution.id for caution in verdict.cautions] == ["run-statement-missing"]
    assert "That the key was refused" in " ".join(verdict.operators_word)


def test_a_denial_that_the_job_confirms_has_no_caution():
    unrun = {"release": None, "reason": "key-refused", "metrics": {}}
    verdict = forged(without=(M.RELEASE,), run=unrun).verdict()
    assert (verdict.outcome, verdict.cautions) == ("refused", [])
    assert "That the key was refused" not in " ".join(verdict.not_established)


def test_the_builtin_harnesss_settings_do_not_make_an_image_the_builtin_harness():
    verdict = forged(plan={"harness.env": {"HELDOUT_BUILTIN": '{"label": "y"}'}}).verdict()
    assert verdict.settings["harness variable HELDOUT_BUILTIN"] == '{"label": "y"}'
    assert "That the harness is heldout's built-in one" in " ".join(verdict.not_established)
