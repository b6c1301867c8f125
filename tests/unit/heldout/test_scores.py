"""A score is shown with its interval, and the overall scores come first."""

import pytest

from heldout import scores


def metric(name, value, low, high):
    return {name: value, f"{name}_high": high, f"{name}_low": low}


@pytest.mark.parametrize(
    ("value", "ends", "words"),
    [
        (0.875, (0.5291, 0.9776), "0.875 (95%: 0.53 to 0.98)"),
        (0.906, (0.8848, 0.9236), "0.906 (95%: 0.885 to 0.924)"),
        (1.0, (0.5101, 1.0), "1 (95%: 0.51 to 1)"),
        (0.9812, (0.5, 0.9841), "0.9812 (95%: 0.5 to 0.984)"),
        (0.2, (0.0012, 0.4), "0.2 (95%: 0.001 to 0.4)"),
        (1234.5, (1100.2, 1400.7), "1234.5 (95%: 1100 to 1401)"),
        (0.25, (0.25, 0.25), "0.25 (95%: 0.25 to 0.25)"),
        (1e-7, None, "0.0000001"),
    ],
)
def test_rounding_keeps_the_score_inside_and_an_end_off_zero(value, ends, words):
    assert scores.with_interval(value, ends) == words


@pytest.mark.parametrize(
    "metrics",
    [{"a": 0.5, "a_low": 0.4}, {"a_low": 0.4, "a_high": 0.6}, metric("a", 0.9, 0.1, 0.2)],
)
def test_what_is_no_interval_is_shown_as_it_was_signed(metrics):
    assert scores.in_words(metrics) == {name: str(value) for name, value in metrics.items()}


def test_overall_scores_lead_hundreds_of_groups():
    signed = metric("accuracy", 0.5, 0.4, 0.6) | metric("mae", 2.0, 1.0, 3.0) | {"tokens/s": 9.0}
    for n in range(300):
        signed |= metric(f"accuracy/{n}", 0.5, 0.1, 0.9)
    signed = dict(sorted(signed.items()))
    shown = scores.in_words(signed)
    assert list(shown)[:3] == scores.overall(signed) == ["accuracy", "mae", "tokens/s"]
    assert (len(shown), shown["accuracy/7"]) == (303, "0.5 (95%: 0.1 to 0.9)")
    assert scores.one_line(signed).endswith("mae = 2 (95%: 1 to 3), tokens/s = 9, and 300 more")
    assert scores.one_line(signed, 50) == "accuracy = 0.5 (95%: 0.4 to 0.6), and 302 more"
    assert scores.one_line(signed, 30) == "see --json for its metrics"
