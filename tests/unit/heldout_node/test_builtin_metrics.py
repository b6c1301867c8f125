"""The built-in metrics agree with scikit-learn's, and silence never pays."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from heldout_node.harness import metrics
from heldout_node.harness.values import value

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
labels = st.sampled_from("abcd")
numbers = st.floats(-1e6, 1e6)


def score(name, truths, answers, span=None):
    answers = [None if answer is None else value(str(answer)) for answer in answers]
    pairs = list(zip((value(str(truth)) for truth in truths), answers, strict=True))
    scores = metrics.score([name], pairs, span)
    assert scores[f"{name}_low"] <= scores[name] <= scores[f"{name}_high"]
    return scores[name], scores[f"{name}_low"], scores[f"{name}_high"]


@seeded
@given(st.lists(labels, min_size=1, max_size=30), st.data())
def test_classification_agrees_with_scikit_learn(truths, data):
    answers = [data.draw(st.sampled_from(truths)) for _ in truths]
    accuracy = sklearn.accuracy_score(truths, answers)
    wilson = stats.binomtest(round(accuracy * len(truths)), len(truths)).proportion_ci(
        method="wilson"
    )
    for name in ("accuracy", "exact_match"):
        assert score(name, truths, answers) == pytest.approx((accuracy, *wilson))
    f1 = sklearn.f1_score(truths, answers, average="macro")
    assert score("macro_f1", truths, answers)[0] == pytest.approx(f1)


@seeded
@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=30))
def test_mae_agrees_with_scikit_learn(pairs):
    truths, answers = zip(*pairs, strict=True)
    expected = sklearn.mean_absolute_error(truths, answers)
    assert score("mae", truths, answers)[0] == pytest.approx(expected)


@seeded
@given(
    st.lists(st.tuples(labels, labels), min_size=2, max_size=10),
    st.lists(st.tuples(labels, st.sampled_from([None, "invented"])), min_size=1, max_size=2),
)
def test_silence_and_invention_score_the_worst_f1_that_labels_could(answered, blank):
    truths, answers = zip(*answered, *blank, strict=True)
    known = sorted(set(truths))
    choices = [[answer] if answer in known else [*known, "other"] for answer in answers]
    worst = min(macro_f1(truths, guesses) for guesses in itertools.product(*choices))
    assert score("macro_f1", truths, answers)[0] == pytest.approx(worst)


def macro_f1(truths, guesses):
    hits = [truth for truth, guess in zip(truths, guesses, strict=True) if truth == guess]
    each = [2 * hits.count(c) / (truths.count(c) + guesses.count(c)) for c in set(truths)]
    return sum(each) / len(each)


def test_silence_does_not_raise_either_end_of_the_interval():
    truths, answers = "aaabbbccc" * 3, list("aabbbcccc" * 3)
    silent = score("macro_f1", truths, [None, *answers[1:]])
    for guess in "abc":
        spoken = score("macro_f1", truths, [guess, *answers[1:]])
        assert all(a <= b + 1e-12 for a, b in zip(silent, spoken, strict=True))


def test_an_unanswered_number_is_the_far_end_of_the_range():
    assert score("mae", [1, 4], [None, None], [0, 5])[0] == 4
    assert score("mae", [1], [1e9], [0, 5])[0] == 4
    with pytest.raises(ValueError, match="no worst answer"):
        score("mae", [1], [None])


def test_the_bootstrap_is_repeatable_and_near_the_t_interval():
    errors = [at * 37 % 101 for at in range(300)]
    first = score("mae", [0] * 300, errors)
    assert first == score("mae", [0] * 300, errors)
    expected = stats.ttest_1samp(errors, 0).confidence_interval()
    assert first[1:] == pytest.approx(tuple(expected), abs=0.4)


def test_only_exact_match_minds_how_a_number_is_written():
    assert score("accuracy", ["7"], [" 07.0"])[0] == 1
    assert score("exact_match", ["7", "7"], ["07.0", " 7\n"])[0] == 0.5
