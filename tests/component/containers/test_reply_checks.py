"""lm-eval must not be handed log-probabilities that are too few, or too good."""

import io
import json

import pytest

import scripted_llm
import stock_tools

checks = stock_tools.modules("lm-eval", "reply_checks").reply_checks


def logprobs(*values):
    return {"token_logprobs": list(values), "top_logprobs": [{"x": -0.5} for _ in values]}


@pytest.mark.parametrize(
    ("given", "usage"),
    [
        (logprobs(None, -1, -2, -9), {}),
        (logprobs(None, -1, -2), {"prompt_tokens": 4, "completion_tokens": 0}),
        (logprobs(None, -1, -2, -8, -9), {"prompt_tokens": 4, "completion_tokens": 2}),
    ],
)
def test_only_the_prompts_tokens_count(given, usage):
    assert checks.aligned(given, 3, usage)["token_logprobs"] == [None, -1, -2, None]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "no log-probabilities for the prompt"),
        (logprobs(-1), "no log-probabilities for the prompt"),
        (logprobs(None, -1, -2), "3 tokens got 3 log-probabilities"),
        (logprobs(None, -1, 5, -9), "no finite log-probability"),
        (logprobs(None, float("nan"), -1, -9), "no finite log-probability"),
    ],
)
def test_an_unsound_list_is_refused(given, cause):
    with pytest.raises(checks.Failed, match=cause):
        checks.aligned(given, 3, {})


def test_answers_are_kept_and_no_call_follows_a_fault():
    answers = io.StringIO()
    good = json.dumps({"model": "m", "prompt": [[1, 2, 3]], "echo": True}).encode()
    with scripted_llm.serving() as url:
        checker = checks.Checker(url, answers, None)
        assert checker.call("POST", "/v1/completions", good, {})[0] == 200
        assert checker.call("POST", "/elsewhere/completions", good, {})[0] == 502
        assert checker.call("POST", "/v1/completions", good, {})[0] == 502
    assert "/elsewhere/completions got no usable reply" in checker.fault
    assert json.loads(answers.getvalue())["prompt"] == [1, 2, 3]
