"""The parties' example, with each form of the courier."""

import re
import subprocess

from checkout import CHECKOUT

RUN = CHECKOUT / "examples/three-parties/run"


def play(*options):
    done = subprocess.run([RUN, *options], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    for said in ("https://", "VERIFIED: run 1 succeeded", "held by: the evaluator", "none found"):
        assert said in done.stdout
    for sent in ("digits.sealed", "digits.offer"):
        assert (f"{sent} is at centre:" in done.stdout) == ("--ssh" in options)
    return done.stdout


def test_it_ends_with_a_verified_bundle_through_ssh():
    assert "run-1.zip is run 1 of 1" in play("--ssh")


def test_neither_canary_leaves_its_home_however_a_run_ends():
    said = play("--mishaps")
    assert re.findall(r"heldout: run (\d) \w+ \((.*?)\)", said) == [
        ("3", "harness-timeout"),
        ("4", "dataset-frozen"),
        ("5", "offer-frozen"),
    ]
    assert "360 sent, 0 answered, 360 failed" in said  # the crash
    assert "provider's is outside their home: [PosixPath('/run/lab/spool/leak')]" in said
    assert said.count("none found") == 5
    assert "run-1.zip is run 1 of 5" in said
