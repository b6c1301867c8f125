"""`site check --job` proves no level at a site whose key the caller's home has revoked."""

from heldout.crypto.keys import PrivateKey
from heldout.formats.trust import Revocation, Trust, TrustedSite
from heldout_app.centre.site_check.trial_choice import Caller, Prover
from heldout_app.progress import silent
from heldout_control.site import Site, SlurmSettings


def test_a_revoked_site_fails_before_any_job():
    key = PrivateKey.generate().public
    listed = TrustedSite(name="hpc", kind="centre", key=key.text)
    trust = Trust(version=1, sites=[listed], revoked=[Revocation(key=key.id)])
    site = Site(version=1, name="hpc", kind="centre", spool="", policy="")
    prover = Prover(None, SlurmSettings(partition="p"), Caller(site, None, trust), 0, 1, silent)
    outcome = prover._run(site, None, None, None)
    assert (outcome.status, "revokes the key of hpc" in outcome.detail) == ("failed", True)
