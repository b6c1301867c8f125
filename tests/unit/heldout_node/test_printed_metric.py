"""A metric that is read from the harness's output."""

import os

import pytest

from heldout.config import planfile
from heldout.errors import InputError, ReasonError
from heldout.formats.plan import Metric
from heldout_node.runner import outputs, printed_metric
from heldout_node.runner.container import Log


@pytest.mark.parametrize(
    ("pattern", "printed", "value"),
    [
        (r"acc: (\S+)", "acc: 0.1\nacc: 0.9\nbye\n", 0.9),
        (r"acc: (.*)%", "acc:  91.5 %\r\n", 91.5),
        (r"^loss=(\S+)$", "10%\rloss=-1.5e-3\rval_loss=7\n", -0.0015),
        (r"acc ([\d.]+)", "\x1b[1macc \x1b[32m0.75\x1b[0m, top-5 0.9", 0.75),
        (r"top-1-(\d+)", "top-1-7", 7),
        (r"acc is (\d\.\d+)", "acc is 0.5.", 0.5),
    ],
)
def test_the_last_match_is_the_value(pattern, printed, value):
    assert printed_metric.read("m", pattern, printed.encode()) == value


@pytest.mark.parametrize(
    ("pattern", "printed", "said"),
    [
        (r"acc: (\S+)", "loss: 1", "no match"),
        (r"acc: (\S+)", "acc: 0.5\nacc: nan", "no number"),
        (r"acc: (\d)?", "acc: x", "no number"),
        (r"loss ([\d.]+)", "loss 1.5e-05", "only a part"),
        (r"n (\d+)", "n 1,234", "only a part"),
        (r"acc (\d+)", "acc 91.5", "only a part"),
        (r"(\d+)%", "acc 91.5%", "only a part"),
        (r"([\d.]+) reward", "mean: -3.5 reward", "only a part"),
        (r"acc", "acc", "no group"),
        (r"(", "acc", "the pattern of m"),
    ],
)
def test_what_is_not_a_whole_number_fails_the_run(pattern, printed, said):
    with pytest.raises(ReasonError, match=said):
        printed_metric.read("m", pattern, printed.encode())


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(printed_metric, "_SEARCH_SECONDS", 0.05)
    with pytest.raises(ReasonError, match="too long"):
        printed_metric.read("m", r"(a+)+$", b"a" * 60 + b"!")


def test_an_early_score_does_not_stand_for_one_that_was_cut():
    reader, writer = os.pipe()
    log = Log(reader, 1024)
    with open(writer, "wb") as file:
        file.write(b"acc 0.1\n" + b"...\n" * 500 + b"acc 0.9\n" + b"...\n" * 500)
    assert b"acc 0.1" in log.whole()
    with pytest.raises(ReasonError, match="no match"):
        outputs.read_metrics([], {"m": Metric(min=0, max=1, pattern="acc (.*)")}, log.end())


@pytest.mark.parametrize(("pattern", "said"), [("acc", "needs brackets"), ("(", "is wrong")])
def test_a_plan_file_names_a_bad_pattern(tmp_path, pattern, said):
    plan = f"name='p'\nharness.image='h'\nmetrics.m={{min=0,max=1,pattern='{pattern}'}}"
    (tmp_path / "plan.toml").write_text(plan)
    with pytest.raises(InputError, match=said):
        planfile.read(tmp_path / "plan.toml")
