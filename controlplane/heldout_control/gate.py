"""The gate: what it takes for a plan to be admitted. The broker checks it all again on evidence."""

from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import HIGHEST_LEVEL
from heldout.formats.plan import Plan, Terms
from heldout.formats.policy import Policy
from heldout.formats.trust import Trust
from heldout.statements import Signed, verified
from heldout.verdict import conditions
from heldout_control.site import Site

SIMULATOR_PARTITION = "simulated"


def signed_plan(envelope: bytes, terms: Terms, trust: Trust) -> Signed[Plan]:
    signers = [key for key in trust.live().keys_of("evaluator") if key.id in terms.signers]
    try:
        return verified(Plan, envelope, signers)
    except EvidenceError as error:
        raise ReasonError("unknown-signer", str(error)) from None


def check(
    plan: Plan, terms: Terms, trust: Trust, site: Site, policy: Policy, releases: int
) -> None:
    if (plan.ciphertext, plan.data) != (terms.ciphertext, terms.data):
        raise ReasonError("terms-mismatch")
    trusted = trust.live().site(plan.site)
    if trusted is None or plan.site != site.name:
        raise ReasonError(
            "site-not-allowed", f"{plan.site} is not this control plane's trusted site"
        )
    conditions.check_plan(plan)
    conditions.check_terms(terms, plan, trusted.kind, HIGHEST_LEVEL[trusted.kind], releases + 1)
    partition = site.slurm.partition if site.slurm else SIMULATOR_PARTITION
    operators = [key.id for key in trust.live().keys_of("operator")]
    conditions.check_policy(policy, plan, partition, operators)
