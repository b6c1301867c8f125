"""The answer that the built-in harness finds within a chat model's text."""

import pytest

from heldout_node.harness.extract import extract

CHOICES = {
    "B": [
        "B",
        " b.",
        "**(B)**",
        "B. Paris",
        "B) A city on the Seine",
        "The answer is B.",
        "The correct answer is:\n\n**B. Paris**",
        "A good question. I think it is B.",
        "Answer: (b)",
        "A. Rome\nB. Paris\nC. Oslo\n\nAnswer: B",
        "The answer is A. No, wait: the answer is B",
        r"So $\boxed{\text{B}}$",
        "Option B is correct, and C is a distractor.",
        "It is not A. It is B.",
        " B\n\nQuestion: And Norway?\nAnswer: C",
        "B. Vitamin C",
        "<think>The answer is A.</think>B",
        "The answer is A.</think>\n\nB",
        "B<think>Or is the answer C",
        "[THINK]A[/THINK]B",
    ],
    "A": ["A", "The answer is A because it is even.", "A is correct.", "I choose A."],
    None: [
        "",
        "Paris",
        "A cat sat there.",
        "The answer is a city.",
        "A or B",
        "The answer is A or B.",
        "The answer is A/B.",
        "Answer: A, B, C, D",
        "A or B is correct.",
        "A. Rome\nB. Paris\nC. Oslo\nD. Bern",
        "The answer is not C.",
        "The answer is E.",
        "It boils at 100 °C in Washington D.C.",
        "<think>The answer is B",
    ],
}


@pytest.mark.parametrize(("letter", "text"), [(k, t) for k, ts in CHOICES.items() for t in ts])
def test_a_choice(letter, text):
    assert extract(text, "choice", "ABCD") == letter


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("25 * 85 = 2,125.", "2,125"),
        ("She has **$1,450,000.50** left", "1,450,000.50"),
        (r"\boxed{2{,}125}", "2,125"),
        ("It falls to \N{MINUS SIGN}4 degrees", "-4"),
        ("a loss of -$5", "-5"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("12,3456", "3456"),
        ("about .5", ".5"),
        ("so...5", "5"),
        ("25 cm^2 of H2O", "25"),
        (r"\frac{3}{4}", "3/4"),
        ("6.02e23 atoms", "6.02e23"),
        ("答案是42。", "42"),
        ("<think>7</think>none", None),
        ("<think>6 * 7 = 42", None),
    ],
)
def test_the_last_number(text, number):
    assert extract(text, "number") == number


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("The capital is Paris.", "Paris"),
        ("**PARIS**, of course: Paris", "Paris"),
        ("It is New\nYork", "New York"),
        ("A Parisian", None),
        ("Paris or York", None),
        ("It is 4.", "4"),
        ("14, -4 or 4.5", None),
        ("首都是北京。", "北京"),
        ("<think>York?</think>Paris", "Paris"),
    ],
)
def test_the_one_label_that_a_text_contains(text, label):
    assert extract(text, "contains", ["Paris", "York", "New York", "4", "北京"]) == label


def test_a_pattern_gives_its_first_group():
    rule = {"regex": r"#### (\S+)|nothing"}
    assert extract("<think>#### 1</think>#### 2 #### 3", rule) == "2"
    assert extract("nothing", rule) is extract("2", rule) is None
