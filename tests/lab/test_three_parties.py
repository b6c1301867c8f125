"""The three parties' example, with each form of the courier."""

import subprocess

import pytest

from checkout import CHECKOUT

RUN = CHECKOUT / "examples/three-parties/run"


@pytest.mark.parametrize("form", [[], ["--ssh"]], ids=["pulling", "ssh"])
def test_it_ends_with_a_verified_bundle(form):
    done = subprocess.run([RUN, *form], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    for said in ("https://", "VERIFIED: run 1 succeeded", "held by: the evaluator", "none found"):
        assert said in done.stdout
    assert ("digits.sealed is at centre:" in done.stdout) == bool(form)
