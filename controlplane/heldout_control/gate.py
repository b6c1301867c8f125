"""The gate: what it takes for a plan to be admitted. The broker checks it all again on evidence."""

from dataclasses import dataclass

from heldout import network_switches
from heldout.encoding import sha256
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import HIGHEST_LEVEL
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Terms
from heldout.formats.policy import Policy
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.statements import Signed, unverified, verified
from heldout.verdict import conditions, properties
from heldout_control.interface import DatasetView, NotFound
from heldout_control.ledger.datasets import Datasets, check_standing
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.runs import Runs, stop_for
from heldout_control.recorder import Recorder
from heldout_control.site import CurrentTrust, Site

SIMULATOR_PARTITION = "simulated"


@dataclass(frozen=True)
class Gate:
    ledger: Ledger
    datasets: Datasets
    recorder: Recorder
    trust: CurrentTrust
    site: Site
    policy: Policy

    def admit(self, envelope: bytes, terms: bytes) -> int:
        """Number the run, and log that it was admitted or refused. A refusal ends it at once.

        `terms` are the registered ones that the plan names. The same plan gets the same number.
        """
        claimed, db = unverified(Plan, envelope), self.ledger.db
        documents = {Member.PLAN: envelope, Member.TERMS: terms}
        with db.transaction():
            if known := db.one("SELECT run FROM runs WHERE plan = ?", sha256(envelope)):
                return int(known)
            self.recorder.key()  # no run starts that could not be recorded
            insert = """INSERT INTO runs (plan, name, site, site_kind, terms, owner)
                SELECT ?, ?, ?, ?, terms, owner FROM datasets WHERE terms = ? RETURNING run"""
            row = (sha256(envelope), claimed.name, self.site.name, self.site.kind, claimed.terms)
            number = int(db.one(insert, *row))
            try:
                offer = self._check(number, envelope, unverified(Terms, terms))
            except ReasonError as error:
                stop = stop_for(error)
                self.ledger.append("refused", claimed.terms, number, documents, stop=stop)
                self.recorder.close(number, {}, None)
            else:
                self.ledger.append("admitted", claimed.terms, number, documents)
                if offer:
                    self._file_under(offer, number, envelope)
        return number

    def _file_under(self, offer: DatasetView, number: int, plan: bytes) -> None:
        """Let the provider see the run, and put it into their offer's history."""
        query = "INSERT INTO offered_runs (offer, provider, run) VALUES (?, ?, ?)"
        self.ledger.db.rows(query, offer.terms, self.datasets.owner(offer.terms), number)
        documents = {Member.PLAN: plan, Member.OFFER: offer.envelope}
        self.ledger.append("model-admitted", offer.terms, number, documents)

    def _check(self, number: int, envelope: bytes, terms: Terms) -> DatasetView | None:
        """Raises ReasonError. Returns the plan's offer, if it names one."""
        signed, db = signed_plan(envelope, terms, self.trust()), self.ledger.db
        plan = signed.body
        once = (plan.nonce, f"{plan.terms} {signed.signer.id} {plan.sequence}")
        if db.one("SELECT 1 FROM runs WHERE nonce = ? OR sequence = ?", *once):
            raise ReasonError("plan-reused")
        db.rows("UPDATE runs SET nonce = ?, sequence = ? WHERE run = ?", *once, number)
        Runs(self.ledger).note_shard(number, signed)
        dataset = self.datasets.by_terms(plan.terms)
        check_standing(dataset)
        check(plan, terms, self.trust(), self.site, self.policy, dataset.releases)
        if plan.offer is None:
            return None
        try:
            offer = self.datasets.offer(plan.offer.terms)
        except NotFound:
            raise ReasonError("offer-unknown") from None
        check_offer(plan, signed.signer.id, offer, self.trust())
        return offer


def signed_plan(envelope: bytes, terms: Terms, trust: Trust) -> Signed[Plan]:
    """Open a plan. Raises ReasonError unless a trusted evaluator whom the terms name signed it."""
    signers = [key for key in trust.live().keys_of("evaluator") if key.id in terms.signers]
    try:
        return verified(Plan, envelope, signers)
    except EvidenceError as error:
        raise ReasonError("unknown-signer", str(error)) from None


def unread_version(version: int, site: Site) -> str:
    """Say that a site's nodes cannot read a plan of this version."""
    read = " and ".join(map(str, site.nodes_read))
    return f"the plan is of version {version}, and the nodes of {site.name} read version {read}"


def check(
    plan: Plan, terms: Terms, trust: Trust, site: Site, policy: Policy, releases: int
) -> None:
    """Raises ReasonError unless the terms and the site allow the plan after so many releases."""
    if (plan.ciphertext, plan.data) != (terms.ciphertext, terms.data):
        raise ReasonError("terms-mismatch")
    trusted = trust.live().site(plan.site)
    if trusted is None or plan.site != site.name:
        raise ReasonError(
            "site-not-allowed", f"{plan.site} is not this control plane's trusted site"
        )
    if plan.version not in site.nodes_read:
        raise ReasonError("site-policy", unread_version(plan.version, site))
    conditions.check_plan(plan)
    conditions.check_terms(terms, plan, trusted.kind, HIGHEST_LEVEL[trusted.kind], releases + 1)
    properties.check_possible(terms, trusted.name, trusted.kind, trust)
    properties.check_planned(terms, plan)
    network_switches.check(plan, node_network=site.node_network, allow_lists=site.allow_lists)
    partition = site.slurm.partition if site.slurm else SIMULATOR_PARTITION
    operators = [key.id for key in trust.live().keys_of("operator")]
    conditions.check_policy(policy, plan, partition, operators)


def check_offer(plan: Plan, evaluator: str, registered: DatasetView, trust: Trust) -> None:
    """Raises ReasonError unless the offer allows a plan that has passed `check`."""
    try:
        offer = verified(Offer, registered.envelope, trust.live().keys_of("provider")).body
    except EvidenceError as error:
        raise ReasonError("offer-unknown", f"its provider is not trusted: {error}") from None
    if plan.offer and (plan.offer.ciphertext, plan.offer.extent) != (offer.ciphertext, offer.data):
        raise ReasonError("offer-terms", "the plan names another ciphertext")
    check_standing(registered)
    site = trust.live().site(plan.site)
    assert site
    number = registered.releases + 1
    conditions.check_offer(offer, plan, evaluator, site.kind, HIGHEST_LEVEL[site.kind], number)
    properties.check_possible(offer, site.name, site.kind, trust)
    properties.check_planned(offer, plan)
