"""The verifier's tests forge from a stored run. This holds the forger to a live one."""

from forge import Forged, real_run
from heldout.verdict.requirements import Demands


def test_a_live_run_verifies_when_it_is_signed_afresh(tmp_path_factory, lab):
    verdict = Forged(real_run(tmp_path_factory, lab)).verdict(Demands(relay="builtin"))
    assert {check.status for check in verdict.checks} == {"passed"}
    assert (verdict.outcome, verdict.level, verdict.version) == ("succeeded", "centre", 2)
    assert (verdict.metrics, verdict.key_holder) == ({"accuracy": 1}, "operator")
