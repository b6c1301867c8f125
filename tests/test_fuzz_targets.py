"""The fuzz targets on their seeds, without atheris, and proof that their oracles can fail."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz import archive_target, relay_target
from heldout import archive
from heldout_node.relay import framing


@pytest.mark.parametrize("target", [relay_target, archive_target])
def test_seeds(target):
    for seed, accepted in target.seeds():
        assert len(seed) <= target.MAX_INPUT
        assert target.check(seed) == accepted, seed


@pytest.mark.parametrize("target", [relay_target, archive_target])
@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.data())
def test_the_oracles_hold_for_edited_seeds(target, data):
    seed = data.draw(st.sampled_from([seed for seed, accepted in target.seeds() if accepted]))
    at, cut = data.draw(st.integers(0, len(seed))), data.draw(st.integers(0, 3))
    new = data.draw(st.binary(max_size=3) | st.sampled_from(target.WORDS))
    target.check(seed[:at] + new + seed[at + cut :])  # which holds the assertions


@pytest.mark.parametrize(
    ("target", "owner", "name", "broken"),
    [
        (relay_target, framing, "_DROPPED", framing._SINGLE),
        (relay_target, framing, "reply_body", lambda reply: framing.SizedBody(0)),
        (archive_target, archive, "_excess", lambda *_: None),
        (archive_target, archive._Tree, "enter", lambda tree, folder: tree._root),
    ],
)
def test_a_planted_defect_is_found(monkeypatch, target, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises((AssertionError, h11.RemoteProtocolError)):
        for seed, _ in target.seeds():
            target.check(seed)
