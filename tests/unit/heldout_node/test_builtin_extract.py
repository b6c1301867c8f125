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
        "(A) is wrong, so (B)",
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
        "The answer is B or maybe C",
        "The answer is B (or C)",
        "The incorrect answer is B",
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
    ("text", "options", "letter"),
    [
        ("Drum", ["Harp", "Drum"], "B"),
        ("**Answer:** a  drum.", ["A drum", "A harp"], "A"),
        ("The answer is **Vitamin C**.", ["Vitamin C", "Iron", "Zinc"], "A"),
        ("A and B", ["x", "y", "A and B"], "C"),
        (" 12\n\nQuestion: And 2 x 2?\nAnswer: B", ["12", "4"], "A"),
        ("CO", ["Co", "CO"], "B"),
        ("The answer is B.", ["B", "A"], "B"),
        ("co", ["Co", "CO"], None),
        ("Drum", ["Drum", "Drum"], None),
        ("Harp or Drum", ["Harp", "Drum"], None),
        ("Not Drum", ["Harp", "Drum"], None),
        ("5", [".5", "-5"], None),
        ("**", ["*", "x"], None),
    ],
)
def test_a_reply_that_is_an_options_text(text, options, letter):
    assert extract(text, "choice", "ABCD"[: len(options)], options=options) == letter


PARTS = ["2^10", "2^{10}", "2^{n+1}", "2^n", "2**10", "2²", "7 gives x^2", "3 x 10^8 m/s", "10^-3"]
PARTS += ["√2", r"\sqrt{2}", r"2\pi", r"\pi/2", r"\frac{\sqrt{3}}{2}", r"\frac{1}{x}", "2.5/5"]
PARTS += ["1 1/2", r"1\frac{1}{2}", "3½", "1.5 million", "5k", "$2.5M", "12 000", "10:30", "1.2.3"]
PARTS += ["2 + 3", "18 dollars (9*2)", r"4 \times $5"]


@pytest.mark.parametrize("text", PARTS)
def test_a_part_of_an_expression_is_no_number(text):
    assert extract(f"After 6 steps, it is {text}.", "number") is None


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
        ("2^10 = 1024", "1024"),
        ("Step 2: **18** km", "18"),
        ("Part 1 **18**", "18"),
        ("In 2020 150 came", "150"),
        (r"90^\circ", "90"),
        (r"9.8 \text{m/s}^2", "9.8"),
        ("It is \N{EN DASH}5", "-5"),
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
        ("It isn't Paris", None),
        ("non-Paris", None),
        ("Not New York, but Paris", "Paris"),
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
