"""Claims, relations between metrics, and the checks of output files."""

import json

import pytest
import tomli_w

from heldout import archive, relations, validation
from heldout.config import planfile
from heldout.errors import InputError
from heldout.formats.plan import Claim, Expected, Validation
from heldout.verdict import claims
from heldout_node.runner import expectations
from rig import CLIENT


@pytest.mark.parametrize(
    ("margin", "found", "status"),
    [
        ({"tolerance": 0.1}, 0.8, "within"),  # in floats, 0.8 - 0.7 is more than 0.1
        ({"tolerance": 0.1}, 0.8001, "outside"),
        ({"tolerance": 0.1}, 0.5999, "outside"),
        ({"relative": 0.1}, 0.63, "within"),
        ({"relative": 0.1}, 0.6299, "outside"),
        ({"tolerance": 0}, 0.7, "within"),
        ({"tolerance": 1}, 0, "within"),
        ({"tolerance": 1}, None, "missing"),
    ],
)
def test_a_claim_is_judged_as_it_was_written(margin, found, status):
    metrics = {} if found is None else {"m": found}
    [finding] = claims.judge({"c": Claim(metric="m", value=0.7, **margin)}, metrics)
    assert (finding.status, finding.found) == (status, found)


METRICS = {"a": 0.1, "b": 0.2, "top-5": 0.3, "zero": 0}


@pytest.mark.parametrize(
    ("relation", "holds"),
    [
        ("a + b == `top-5`", True),
        ("a <= b <= `top-5`", True),
        ("a <= `top-5` <= b", False),
        ("abs(a - b) > -a * 2", True),
        ("b / a != 2", False),
        ("a / zero != 1", False),
    ],
)
def test_a_relation_is_worked_out_exactly(relation, holds):
    assert relations.holds(relation, METRICS) is holds


@pytest.mark.parametrize(
    "relation",
    ["a", "a = b", "a in b", "c < 1", "a ** 9 < 1", "a.real < 1", "exit(1) < 1", "a < 1e999"],
)
def test_anything_more_is_no_relation(relation):
    with pytest.raises(ValueError, match=r"write it like|not a declared"):
        relations.holds(relation, METRICS)


def outcome(folder, content, **expected):
    if content is not None:
        (folder / "f").write_text(content)
    declared = Validation(files={"f": Expected.parse(expected)})
    return expectations.outcomes(declared, archive.scan(folder), {})["file f"]


LOSSES = {"ranges": {"/loss/*": {"min": 0, "max": 5}}}
OBJECT = {"json_schema": '{"required": ["loss"]}'}


@pytest.mark.parametrize(
    ("content", "expected", "fault"),
    [
        ("x", {}, None),
        (None, {}, "not in /out"),
        ("", {}, "empty"),
        (" \n", {}, "empty"),
        ('{"loss": [0, 5]}', LOSSES | OBJECT, None),
        ('{"loss": [0, 5.1]}', LOSSES, "is 5.1"),
        ('{"loss": [-1]}', LOSSES, "is -1"),
        *[(f'{{"loss": {v}}}', LOSSES, "no number") for v in ("[]", "1", "[true]", '["1"]')],
        ('{"loss": [NaN]}', LOSSES, "not valid JSON"),
        ("{}", OBJECT, "'loss' is a required property"),
        ("{}", {"json_schema": '{"$ref": "urn:elsewhere"}'}, "cannot be followed"),
        ('{"a": 1}', {"json_schema": '{"patternProperties": {"(": {}}}'}, "cannot be followed"),
        ("{}", {"json_schema": '{"$ref": "#"}'}, "cannot be followed"),
    ],
)
def test_a_file_is_held_to_what_the_plan_expects(tmp_path, content, expected, fault):
    found = outcome(tmp_path, content, **expected)
    assert fault in found if fault else found is None


def test_a_check_that_cannot_finish_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(expectations, "_SECONDS", 0.2)
    endless = {"json_schema": '{"pattern": "^(a+)+$"}'}
    assert outcome(tmp_path, json.dumps("a" * 60 + "b"), **endless) == "out of time"
    monkeypatch.setattr(validation, "MAX_JSON_BYTES", 3)
    assert "larger than" in outcome(tmp_path, "[1, 2]", **OBJECT)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"type": "numbr"}', "numbr"),
        ('{"$schema": 5}', "a string"),
        ('{"$ref": "#/$defs/nope"}', "leads nowhere"),
        ('{"items": [{"$ref": "other.json"}], "$schema": "%s"}', "cannot fetch"),
    ],
)
def test_a_bad_schema_is_refused_before_the_run(text, words):
    with pytest.raises(ValueError, match=words):
        validation.checked_schema(text.replace("%s", "http://json-schema.org/draft-07/schema#"))


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("declare [metrics.f1]", {"claims": {"f1": {"value": 0.5, "tolerance": 0.1}}}),
        ("either tolerance", {"claims": {"m": {"value": 0.5}}}),
        ("either tolerance", {"claims": {"m": {"value": 0.5, "tolerance": 0, "relative": 0}}}),
        ("less than 1", {"claims": {"m": {"value": 0.5, "relative": 2}}}),
        ("finer than", {"claims": {"m": {"value": 0.555, "tolerance": 0.1}}}),
        ("finer than", {"claims": {"m": {"value": 0.5, "tolerance": 0.001}}}),
        ("'f1' is not a declared", {"validation": {"relations": ["m < f1"]}}),
        ("within /out", {"validation": {"files": {"/out/a": {}}}}),
        ("JSON pointer", {"validation": {"files": {"a": {"ranges": {"x": {"min": 0, "max": 1}}}}}}),
        ("did you mean 'validation'", {"validate": {}}),
    ],
)
def test_a_mistake_is_named(tmp_path, words, change):
    metrics = {"m": {"min": 0, "max": 1, "decimals": 2}}
    plan = {"name": "x", "harness": {"image": "h"}, "metrics": metrics}
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan | change))
    with pytest.raises(InputError) as caught:
        planfile.read(tmp_path / "plan.toml")
    assert words in str(caught.value)


def test_a_harness_that_exits_0_with_bad_files_fails_and_its_claim_is_missing(anywhere):
    (anywhere.folder / "schema.json").write_text('{"items": {"type": "number"}}')
    program = CLIENT + "score(1)\nopen('/out/a.csv', 'w')\nopen('/out/b', 'w').write('[\"item\"]')"
    declared = {"files": {"a.csv": {}, "b": {"json_schema": "schema.json"}}}
    declared["relations"] = ["accuracy < 1", "accuracy > 0"]
    claim = {"accuracy": {"value": 1, "tolerance": 0}}
    ran = anywhere.run(anywhere.plan(harness_program=program, validation=declared, claims=claim))
    assert (ran.ending, ran.result["metrics"]) == ((3, "failed", "validation-failed"), {})
    assert [claim["status"] for claim in ran.result["claims"]] == ["missing"]
    assert ran.record["summary"]["detail"] == ""
    checks = json.loads((anywhere.open(ran.bundle) / "execution.json").read_text())["checks"]
    assert {c["check"]: c["detail"] for c in checks if c["status"] == "failed"} == {
        "file a.csv": "is empty",
        "file b": "$[0]: 'item' is not of type 'number'",
        "relation accuracy < 1": "is false",
    }
