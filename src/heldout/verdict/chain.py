"""Opens a run's signed statements in order, and ties each to those before it.

Broker, courier and verifier all go through these links. A statement reaches `Evidence` only once
its link has passed, so later code never sees an unchecked one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

from heldout import bounded_toml
from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import EvidenceError
from heldout.formats.base import HIGHEST_LEVEL, LEVELS, Level, Statement
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, Exchange
from heldout.formats.node import (
    Certificate,
    Denial,
    KeyRequest,
    Prolog,
    Receipt,
    Release,
    RunStatement,
)
from heldout.formats.observed import Observed
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, SealedName, Terms
from heldout.formats.policy import Policy
from heldout.formats.record import Member, Record
from heldout.formats.trust import Trust, TrustedSite
from heldout.statements import S, Signed, Verifier, verified
from heldout.verdict import attested
from heldout.verdict.attested import Attested
from heldout.verdict.missing_keys import MissingKey, signed_by

T = TypeVar("T")


class Unsupported(EvidenceError):
    """A check cannot be made, since something that it rests on is missing or did not verify."""


@dataclass
class Evidence:
    trust: Trust
    content: Mapping[str, bytes]  # every member but the sealed results, which may be large
    digests: Mapping[str, str]  # every member
    verified: Verifier = field(default=verified, kw_only=True)
    terms: Signed[Terms] | None = None
    plan: Signed[Plan] | None = None
    site: TrustedSite | None = None
    certificate: Signed[Certificate] | None = None
    prolog: Signed[Prolog] | None = None
    policy: Policy | None = None
    offer: Signed[Offer] | None = None
    model_request: Signed[KeyRequest] | None = None
    model_release: Signed[Release] | None = None
    model_denial: Signed[Denial] | None = None
    request: Signed[KeyRequest] | None = None
    release: Signed[Release] | None = None
    denial: Signed[Denial] | None = None
    run: Signed[RunStatement] | None = None
    has_results: bool = False
    receipt: Signed[Receipt] | None = None
    record: Signed[Record] | None = None
    attested: dict[SealedName, Attested] = field(default_factory=dict, kw_only=True)  # by request

    def signed_by(
        self,
        role: str,
        kind: type[S],
        data: bytes,
        keys: Iterable[PublicKey],
        among: Collection[str] | None = None,
    ) -> Signed[S]:
        """Open a statement whose signer the trust file must list. Raises EvidenceError."""
        return signed_by(role, kind, data, keys, self.trust, self.verified, among)

    def guard(self, exchange: Exchange) -> Signed[Terms] | Signed[Offer]:
        """The terms that guard one of the two keys. Raises Unsupported."""
        if exchange is MODEL_KEY:
            return need(self.offer, "the offer")
        return need(self.terms, "the terms")

    def asked(self, exchange: Exchange) -> Signed[KeyRequest]:
        """The request for one of the two keys. Raises Unsupported."""
        return need(
            self.model_request if exchange is MODEL_KEY else self.request, "the key request"
        )

    def released(self, exchange: Exchange) -> Signed[Release] | None:
        """The release of one of the two keys, if there is one."""
        return self.model_release if exchange is MODEL_KEY else self.release

    @property
    def exchanges(self) -> list[Exchange]:
        """The keys that the plan needs, in the order in which a job asks for them."""
        return [MODEL_KEY, DATA_KEY] if self.plan and self.plan.body.offer else [DATA_KEY]

    @property
    def tpm_shortfall(self) -> str | None:
        """What the run's end lacks, if a key was wrapped for a TPM.

        Anybody can send a genuine endorsement certificate beside an attestation key of their own.
        They get a release that they cannot open, and must not get a success either.
        """
        releases = (self.model_release, self.release)
        challenges = {r.body.tpm_challenge for r in releases if r and r.body.tpm_challenge}
        answers = self.run.body.tpm_answers if self.run else []
        if challenges - {sha256(bytes.fromhex(answer)) for answer in answers}:
            return "the job did not show that the TPM opened the key"
        if challenges and not (self.receipt and self.receipt.body.quote):
            return "the TPM did not quote the receipt"
        return None

    @property
    def signers(self) -> dict[str, str]:
        """By member, the id of each lasting key that has signed. A job's key ends with its job."""
        signed: dict[str, Signed[Any] | None] = {
            Member.TERMS: self.terms,
            Member.PLAN: self.plan,
            Member.CERTIFICATE: self.certificate,
            Member.PROLOG: self.prolog,
            Member.OFFER: self.offer,
            Member.MODEL_RELEASE: self.model_release,
            Member.MODEL_DENIAL: self.model_denial,
            Member.RELEASE: self.release,
            Member.DENIAL: self.denial,
            Member.RECEIPT: self.receipt,
            Member.RECORD: self.record,
        }
        return {member: statement.signer.id for member, statement in signed.items() if statement}

    @property
    def level(self) -> Level | None:
        if not (self.site and self.prolog):
            return None
        return min(HIGHEST_LEVEL[self.site.kind], self.prolog.body.level, key=LEVELS.index)

    @property
    def observed(self) -> Observed | None:
        if request := self.request or self.model_request:
            return request.body.observed
        return self.run.body.observed if self.run else None


def require(holds: object, fault: str) -> None:
    if not holds:
        raise EvidenceError(fault)


def need(value: T | None, what: str) -> T:
    if value is None:
        raise Unsupported(f"it rests on {what}, which is missing or did not verify")
    return value


def about(member: str, error: EvidenceError) -> EvidenceError:
    """The same error, with the member's name before its message."""
    error.args = (f"{member}: {error}",)
    return error


def check_unrevoked(e: Evidence, origin: str = "", places: Mapping[str, int] = {}) -> None:
    """`places` says where the ledger holds each member. Without, they count as signed now."""
    for member, key in e.signers.items():
        unrevoked = e.trust.counts(key, origin, places.get(member, 0))
        require(unrevoked, f"{member} is signed by {key}, which had been revoked")


def check_version(e: Evidence, statement: Statement) -> None:
    """Require a statement to be of its plan's version, so that no run mixes two sets of rules."""
    planned = need(e.plan, "the plan").body.version
    fault = f"it is of version {statement.version}, and its plan is of version {planned}"
    require(statement.version == planned, fault)


def _terms(e: Evidence, data: bytes) -> str:
    e.terms = e.signed_by("evaluator", Terms, data, e.trust.keys_of("evaluator"))
    return f"a trusted evaluator signed the terms of dataset {e.terms.body.name}"


def _plan(e: Evidence, data: bytes) -> str:
    terms = need(e.terms, "the terms")
    signers = [key for key in e.trust.keys_of("evaluator") if key.id in terms.body.signers]
    plan = e.signed_by("evaluator", Plan, data, signers, among=terms.body.signers)
    require(plan.body.terms == terms.digest, "the plan names other terms")
    require(plan.body.ciphertext == terms.body.ciphertext, "the plan names another ciphertext")
    require(plan.body.data == terms.body.data, "the plan gives the data another size")
    e.plan = plan
    return "an evaluator whom the terms name signed the plan"


def _certificate(e: Evidence, data: bytes) -> str:
    name = need(e.plan, "the plan").body.site
    if e.trust.site(name) is None:
        raise MissingKey(f"the trust file has no entry for site {name}", "site")
    entries = {site.public: site for site in e.trust.sites if site.name == name}
    certificate = e.signed_by("site", Certificate, data, entries)
    site = entries[certificate.signer]
    require(certificate.body.site == name, "the certificate is for another site")
    e.site, e.certificate = site, certificate
    return f"site {name} ({site.kind}) certified node {certificate.body.node}"


def _prolog(e: Evidence, data: bytes) -> str:
    certificate = need(e.certificate, "the node's certificate")
    prolog = e.verified(Prolog, data, [PublicKey.from_text(certificate.body.key)])
    require(prolog.body.certificate == certificate.digest, "it names another certificate")
    require(prolog.body.nonce == need(e.plan, "the plan").body.nonce, "it is another run's")
    e.prolog = prolog
    return f"the node signed the start of job {prolog.body.job} for this plan"


@lru_cache(maxsize=4)
def _read_policy(data: bytes) -> Policy:
    try:
        return Policy.parse(bounded_toml.loads(data.decode()))
    except ValueError as error:
        raise EvidenceError(f"the policy is not TOML that can be read: {error}") from None


def _policy(e: Evidence, data: bytes) -> str:
    signed = need(e.prolog, "the prolog's statement").body.policy
    require(e.digests[Member.POLICY] == signed, "it is not the policy that the node signed")
    policy = _read_policy(data)
    require(policy.site == need(e.site, "the site").name, "it is another site's policy")
    e.policy = policy
    return "the site policy is the one that the node signed"


def _offer(e: Evidence, data: bytes) -> str:
    sealed = need(e.plan, "the plan").body.offer
    require(sealed, "the plan names no offer")
    offer = e.signed_by("provider", Offer, data, e.trust.keys_of("provider"))
    named = sealed and (sealed.terms, sealed.ciphertext, sealed.extent)
    require(named == (offer.digest, offer.body.ciphertext, offer.body.data), "it is another offer")
    e.offer = offer
    return f"a trusted provider signed the offer of model {offer.body.name}"


def _request(exchange: Exchange, e: Evidence, data: bytes) -> str:
    plan, prolog = need(e.plan, "the plan"), need(e.prolog, "the prolog's statement")
    need(e.policy, "the site policy")
    request = e.verified(KeyRequest, data, [PublicKey.from_text(prolog.body.job_key)])
    require(request.body.input == exchange.input, "it asks for another key")
    require(request.body.prolog == prolog.digest, "it names another prolog statement")
    require(
        (request.body.plan, request.body.nonce) == (plan.digest, plan.body.nonce),
        "it names another plan",
    )
    check_version(e, request.body)
    require(exchange is DATA_KEY or plan.body.offer, "the plan names no offer")
    certificate = need(e.certificate, "the node's certificate")
    if hardware := attested.opened(request.body, certificate, prolog, e.verified):
        e.attested[exchange.input] = hardware
    if exchange is MODEL_KEY:
        e.model_request = request
    else:
        e.request = request
    return "the job's own key signed what the runner observed"


def _release(exchange: Exchange, e: Evidence, data: bytes) -> str:
    request, terms = e.asked(exchange), e.guard(exchange)
    release = e.signed_by("broker", Release, data, e.trust.brokers(terms.body.broker))
    same = (release.body.request, release.body.input) == (request.digest, exchange.input)
    require(same, "it answers another request")
    require(release.body.plan == request.body.plan, "it names another plan")
    require(release.body.terms == terms.digest, "it names other terms")
    check_version(e, release.body)
    if exchange is MODEL_KEY:
        e.model_release = release
        return f"the broker that the offer names signed key release {release.body.number}"
    e.release = release
    return f"the broker that the terms name signed key release {release.body.number}"


def _denial(exchange: Exchange, e: Evidence, data: bytes) -> str:
    denial = e.signed_by("broker", Denial, data, e.trust.brokers(e.guard(exchange).body.broker))
    require(exchange.release not in e.digests, "the key was both released and refused")
    require(denial.body.input == exchange.input, "it refuses another key")
    require(denial.body.plan == need(e.plan, "the plan").digest, "it names another plan")
    check_version(e, denial.body)
    if exchange is MODEL_KEY:
        e.model_denial = denial
        return f"the provider's broker refused the model's key: {denial.body.reason}"
    e.denial = denial
    return f"the broker refused the key: {denial.body.reason}"


def _run(e: Evidence, data: bytes) -> str:
    prolog = need(e.prolog, "the prolog's statement")
    run = e.verified(RunStatement, data, [PublicKey.from_text(prolog.body.job_key)])
    body = run.body
    require(body.prolog == prolog.digest, "it names another prolog statement")
    require(body.plan in (need(e.plan, "the plan").digest, None), "it names another plan")
    if e.request:
        require(body.request == e.request.digest, "it names another key request")
    if body.release:
        require(body.release == need(e.release, "a key release").digest, "it names another release")
    if e.model_request:
        same = body.model_request == e.model_request.digest
        require(same, "it names another request for the model's key")
    if body.model_release:
        released = need(e.model_release, "a release of the model's key")
        require(body.model_release == released.digest, "it names another release")
    opened = body.model_release or not need(e.plan, "the plan").body.offer
    require(body.reason or opened, "it claims success without the model's key")
    require(body.reason or (body.release and body.plan), "it claims success without a key")
    if body.plan:  # a node that could not read the plan did not know its version
        check_version(e, body)
    e.run = run
    return "the job's own key signed how the run ended"


def _results(e: Evidence, _: bytes) -> str:
    signed = need(e.run, "the run statement").body.results
    require(e.digests[Member.RESULTS] == signed, "they are not the results that the job signed")
    e.has_results = True
    return "the sealed results are those that the job signed"


def _start_log(e: Evidence, _: bytes) -> str:
    signed = need(e.run, "the run statement").body.start_log
    require(e.digests[Member.START_LOG] == signed, "it is not the log that the job signed")
    return "the model's log from before the key request is the one that the job signed"


def _receipt(e: Evidence, data: bytes) -> str:
    certificate = need(e.certificate, "the node's certificate")
    receipt = e.verified(Receipt, data, [PublicKey.from_text(certificate.body.key)])
    prolog = need(e.prolog, "the prolog's statement")
    require(receipt.body.prolog == prolog.digest, "it is another job's receipt")
    if e.run:
        require(receipt.body.run == e.run.digest, "it names another run statement, or none")
    if receipt.body.version > 1:
        check_version(e, receipt.body)
    for hardware in e.attested.values():
        if hardware.tpm and receipt.body.quote:
            attested.check_receipt(hardware.tpm, receipt.body.quote, data)
    e.receipt = receipt
    wipe = "wiped" if receipt.body.wiped else "could NOT wipe"
    reset = {None: "", True: ", and reset the GPUs", False: ", and could NOT reset the GPUs"}
    percent = receipt.body.free_memory_overwritten
    free = "" if percent is None else f", and overwrote {percent}% of its free memory"
    return f"the node signed that it {wipe} node memory{free}{reset[receipt.body.gpus_reset]}"


@dataclass(frozen=True)
class Link:
    check: str
    member: str
    _open: Callable[[Evidence, bytes], str]

    def follow(self, evidence: Evidence) -> str | None:
        """What the link establishes, or None without its member. Raises EvidenceError."""
        if self.member not in evidence.digests:
            return None
        try:
            return self._open(evidence, evidence.content.get(self.member, b""))
        except EvidenceError as error:
            raise about(self.member, error) from None


LINKS = (
    Link("terms", Member.TERMS, _terms),
    Link("plan", Member.PLAN, _plan),
    Link("node-certificate", Member.CERTIFICATE, _certificate),
    Link("prolog", Member.PROLOG, _prolog),
    Link("site-policy", Member.POLICY, _policy),
    Link("offer", Member.OFFER, _offer),
    Link("model-key-request", Member.MODEL_REQUEST, partial(_request, MODEL_KEY)),
    Link("model-key-release", Member.MODEL_RELEASE, partial(_release, MODEL_KEY)),
    Link("model-key-denial", Member.MODEL_DENIAL, partial(_denial, MODEL_KEY)),
    Link("key-request", Member.REQUEST, partial(_request, DATA_KEY)),
    Link("key-release", Member.RELEASE, partial(_release, DATA_KEY)),
    Link("key-denial", Member.DENIAL, partial(_denial, DATA_KEY)),
    Link("run-statement", Member.RUN, _run),
    Link("results", Member.RESULTS, _results),
    Link("start-log", Member.START_LOG, _start_log),
    Link("wipe-receipt", Member.RECEIPT, _receipt),
)


def follow_all(evidence: Evidence) -> dict[str, str]:
    """Follow every link. Returns the fault of each member that failed."""
    faults = {}
    for link in LINKS:
        try:
            link.follow(evidence)
        except EvidenceError as error:
            faults[link.member] = str(error)
    return faults
