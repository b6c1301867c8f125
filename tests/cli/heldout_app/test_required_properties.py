"""`seal` and `offer` accept any property, and a site that cannot have it refuses in good time."""

from heldout import statements
from heldout_app.home.home import Home
from offer_rig import Offered


def test_the_simulator_refuses_terms_that_require_a_tpm_before_any_job(simulated):
    sealed = simulated.seal("--require", "measured-boot", "--endorsement-key", "A" * 64)
    [terms] = map(statements.terms_in, Home(simulated.home).broker.envelopes())
    assert (terms.required, terms.endorsement_keys) == (["tpm", "measured-boot"], ["a" * 64])
    plan = simulated.plan(sealed=sealed)
    checked = simulated.heldout("check", plan)
    assert checked.returncode != 0
    assert "uses no TPM" in checked.stdout + checked.stderr
    ran = simulated.run(plan)
    assert (ran.ending, ran.record["job"]) == ((3, "refused", "property-missing"), None)
    assert simulated.verify(ran.bundle)[0] == 3


def test_an_offer_can_require_one_too(simulated):
    offered = Offered(simulated, require=["tpm"])
    ran = simulated.run(offered.plan())
    assert (ran.ending, ran.record["job"]) == ((3, "refused", "property-missing"), None)
