"""The fuzz targets on their seeds, without atheris, and proof that their oracles can fail."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge import real_run
from fuzz import archive_target, bundle_target, event_log_target, relay_target
from heldout import archive
from heldout.crypto import merkle
from heldout.tpm import event_log
from heldout.verdict import verifier
from heldout_node.relay import framing

TARGETS = [relay_target, archive_target, bundle_target, event_log_target]


@pytest.fixture(scope="module", autouse=True)
def shared_run(tmp_path_factory):
    real_run(tmp_path_factory)
    bundle_target.sound()


@pytest.mark.parametrize("target", TARGETS)
def test_seeds(target):
    for seed, accepted in target.seeds():
        assert len(seed) <= target.MAX_INPUT
        assert target.check(seed) == accepted, seed


@pytest.mark.parametrize("target", TARGETS)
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
        (relay_target, framing, "DROPPED", framing._SINGLE),
        (relay_target, framing, "reply_body", lambda reply: framing.SizedBody(0)),
        (archive_target, archive._read, "excess_over", lambda *_: None),
        (archive_target, archive._unpack._Tree, "enter", lambda tree, folder: tree._root),
        (bundle_target, merkle, "verify_inclusion", lambda *_: True),
        (bundle_target, verifier, "require", lambda *_: None),
        (event_log_target, event_log.Event, "extends", property(lambda event: event.register > 0)),
    ],
)
def test_a_planted_defect_is_found(monkeypatch, target, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises((AssertionError, h11.RemoteProtocolError)):
        for seed, _ in target.seeds():
            target.check(seed)
