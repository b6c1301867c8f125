"""A verdict: the verifier's checks, and in plain terms what they come to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from heldout import shards
from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError
from heldout.formats.base import Level, Outcome, Property, SiteKind, printable
from heldout.formats.items import ItemRoot
from heldout.formats.plan import KeyHolder
from heldout.formats.trust import Trust
from heldout.reasons import explain
from heldout.verdict import (
    cautions,
    disclosure,
    gpus,
    layers,
    limitations,
    microvm,
    plan_settings,
    programs,
    properties,
)
from heldout.verdict.cautions import Caution
from heldout.verdict.claims import Finding, judge
from heldout.verdict.disclosure import Disclosed
from heldout.verdict.layers import Layer
from heldout.verdict.programs import Program
from heldout.verdict.requirements import Demands
from heldout.verdict.stamped import Stamp
from heldout.verdict.verifier import Check, Findings, examine

NO_DEMANDS = Demands()


@dataclass(frozen=True)
class Site:
    name: str
    kind: SiteKind
    key: str


@dataclass(frozen=True, kw_only=True)
class OfferUse:
    """The provider's side of a run."""

    provider: str  # by the trust file's name for their key
    key: str
    model: str  # the offer's name
    container: str  # `model`, or a service
    release: int | None  # which of the offer's key releases this was
    max_runs: int | None
    results: str  # what the evaluator got: "items" or "metrics"
    could_read_weights: str | None  # if their key was released


@dataclass(frozen=True, kw_only=True)
class ShardUse:
    """One attempt at one shard."""

    set: str  # a digest that only the shards of one evaluation have in common
    number: int
    total: int
    attempt: int
    run: int
    shares: dict[str, dict[str, int]]  # by metric, how many items were `right`, and `of` how many


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Unless `verified` is true, only `checks` and `missing_keys` say anything."""

    verified: bool
    run: int | None = None
    version: int | None = None  # of the run's formats and rules
    name: str | None = None  # the plan's
    dataset: str | None = None
    evaluator: str | None = None  # who signed the plan, by the trust file's name for their key
    time: int | None = None  # of the gate's decision, by the operator's clock
    stamps: list[Stamp] = field(default_factory=list)  # by trusted authorities, earliest first
    public: bool = False  # no data was held out
    outcome: Outcome | None = None
    reason: str | None = None
    message: str | None = None
    level: Level | None = None
    properties: list[Property] = field(default_factory=list)  # all that hold, required or not
    endorsement_key: str | None = None  # of the node's TPM, where `tpm` holds
    site: Site | None = None
    key_holder: KeyHolder | None = None
    release: int | None = None  # which of the dataset's key releases this was
    offer: OfferUse | None = None  # None if the model was the evaluator's, and so not sealed
    shards: list[ShardUse] = field(default_factory=list)  # one of a bundle, or all of a folder
    digests: dict[str, str] = field(default_factory=dict)  # of what the run pinned
    manifests: dict[str, str] = field(default_factory=dict)  # of the folders among those
    programs: dict[str, Program] = field(default_factory=dict)  # by container
    gpus: list[dict[str, str]] = field(default_factory=list)  # vendor, model, driver and device
    witnesses: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    unconfirmed_metrics: dict[str, float] = field(default_factory=dict)  # of a run that failed
    items: int | None = None  # how many results lie under the run's root, if it signed one
    disclosure: Disclosed | None = None
    cautions: list[Caution] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # the plan's, beside its digests
    claims: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    calls: dict[str, int] | None = None  # the relay's counts
    service_calls: dict[str, dict[str, int]] = field(default_factory=dict)  # their own relays'
    checks: list[Check]
    missing_keys: list[str] = field(default_factory=list)  # the checks that failed for want of one
    not_established: list[str] = field(default_factory=list)
    operators_word: list[str] = field(default_factory=list)  # part of `not_established`

    @property
    def lacks_only_keys(self) -> bool:
        """Whether it is unverified, and each failed check wanted a key in the trust file."""
        failed = [check.id for check in self.checks if check.status == "failed"]
        return bool(failed) and failed == self.missing_keys

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def unreadable(fault: str) -> Verdict:
    return Verdict(verified=False, checks=[Check("bundle", "failed", printable(fault))])


def verify(
    content: Mapping[str, bytes],
    digests: Mapping[str, str],
    trust: Trust,
    demands: Demands = NO_DEMANDS,
) -> Verdict:
    """Decide whether a bundle's members are a true record that meets the demands."""
    return check_run(content, digests, trust, demands)[0]


def check_run(
    content: Mapping[str, bytes],
    digests: Mapping[str, str],
    trust: Trust,
    demands: Demands = NO_DEMANDS,
) -> tuple[Verdict, Findings | None]:
    """The verdict and, only if it is verified, the statements that were checked for it."""
    e = Findings(trust, content, digests)
    checks = examine(e, demands)
    if any(check.status == "failed" for check in checks):
        return Verdict(verified=False, checks=checks, missing_keys=e.missing_keys), None
    return _verified(e, checks), e


def _verified(e: Findings, checks: list[Check]) -> Verdict:
    assert e.record and e.terms and e.log
    record, terms = e.record.body, e.terms.body
    summary = record.summary
    pinned = {"dataset": terms.ciphertext, "terms": e.terms.digest}
    plan = e.plan.body if e.plan else None
    pinned |= {"policy": e.prolog.body.policy} if e.prolog else {}
    pinned |= {"node release": e.prolog.body.code} if e.prolog else {}
    pinned |= {"offer": e.offer.digest} if e.offer else {}
    blobs = {}
    for part in plan.containers if plan else ():
        blobs[part.name] = part.image
        blobs |= {f"{part.name} input {name}": blob for name, blob in part.inputs.items()}
    if plan and plan.tested.microvm:
        blobs["kernel"] = plan.tested.microvm.kernel
    pinned |= {name: blob.digest for name, blob in blobs.items()}
    if summary.runtime and summary.runtime.base_image:
        pinned["base image"] = summary.runtime.base_image
    settings = plan_settings.of(plan) if plan else {}
    observed = e.observed if e.release else None  # only then has the broker's check passed
    if plan and observed and (seen := gpus.in_words(plan, observed)):
        settings["GPUs observed"] = seen
    if plan and observed and observed.microvm:
        settings["microVM observed"] = microvm.in_words(plan, observed.microvm)
        pinned["microVM tools"] = observed.microvm.tools
    on_word = list(limitations.operators_word(e, record, e.log))
    held = properties.held(e)
    return Verdict(
        verified=True,
        run=record.run,
        version=record.version,
        name=plan.name if plan else None,
        dataset=terms.name,
        evaluator=_name_of(e, e.plan.signer) if e.plan else None,
        time=e.log.entries[0].event.time,
        stamps=e.stamps,
        items=root.count if (root := item_root(e)) else None,
        public=not terms.data.files,
        outcome=summary.outcome,
        reason=summary.reason,
        message=explain(summary.reason, printable(summary.detail)) if summary.reason else None,
        level=summary.level,
        properties=held,
        endorsement_key=properties.endorsement_key(e) if "tpm" in held else None,
        site=Site(e.site.name, e.site.kind, e.site.public.id) if e.site else None,
        key_holder=terms.key_holder,
        release=e.release.body.number if e.release else None,
        offer=_offer_use(e),
        shards=_shard_use(e, record.run),
        digests=pinned,
        manifests={name: blob.manifest for name, blob in blobs.items() if blob.manifest},
        programs=programs.of(plan) if plan else {},
        gpus=[gpu.model_dump() for gpu in observed.gpus] if observed else [],
        witnesses=e.log.witnesses,
        metrics=summary.metrics,
        unconfirmed_metrics=cautions.unconfirmed_metrics(e, summary),
        cautions=cautions.of(e, summary, e.log, e.stamps[0].time if e.stamps else None),
        settings=settings,
        claims=judge(plan.claims, summary.metrics) if plan and not plan.shard else [],
        layers=layers.of(plan) if plan and e.release else [],
        calls=summary.counts.model_dump() if summary.counts else None,
        service_calls={
            n: c.model_dump() for n, c in (e.run.body.service_counts if e.run else {}).items()
        },
        checks=checks,
        not_established=[*limitations.not_established(e, record), *on_word],
        operators_word=on_word,
    )


def item_root(e: Findings) -> ItemRoot | None:
    """The root over the items of a run that succeeded."""
    succeeded = e.record and e.record.body.summary.outcome == "succeeded"
    return e.run.body.items if succeeded and e.run else None


def with_disclosure(verdict: Verdict, e: Findings, data: bytes) -> Verdict:
    """The verdict on a verified run together with a disclosure of its items."""
    try:
        found = disclosure.check(data, item_root(e))
    except EvidenceError as error:
        failed = Check("disclosure", "failed", printable(str(error)))
        return Verdict(verified=False, checks=[*verdict.checks, failed])
    passed = Check("disclosure", "passed", f"the run's root proves {len(found.items)} items")
    return replace(
        verdict,
        disclosure=found,
        checks=[*verdict.checks, passed],
        not_established=[disclosure.NOT_ESTABLISHED, *verdict.not_established],
    )


def _name_of(e: Findings, signer: PublicKey) -> str:
    return next(key.name for key in e.trust.keys if key.public == signer)


def _offer_use(e: Findings) -> OfferUse | None:
    if not (e.offer and (offered := e.offer.body.model.offered)):
        return None
    return OfferUse(
        provider=_name_of(e, e.offer.signer),
        key=e.offer.signer.id,
        model=e.offer.body.name,
        container=part.name if e.plan and (part := e.plan.body.offered_part) else "model",
        release=e.model_release.body.number if e.model_release else None,
        max_runs=e.offer.body.max_runs,
        results=offered.results,
        could_read_weights=limitations.who_could_read_weights(e) if e.model_release else None,
    )


def _shard_use(e: Findings, run: int) -> list[ShardUse]:
    if not (e.plan and (shard := e.plan.body.shard)):
        return []
    signed = e.run.body.shares if e.run and not e.run.body.reason else {}
    shares = {name: share.model_dump() for name, share in signed.items()}
    place = shard.model_dump(exclude={"set"})
    return [ShardUse(**place, set=shards.set_digest(e.plan.body), run=run, shares=shares)]
