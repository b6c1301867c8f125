"""Derives a run's properties from checked evidence, for brokers and the verifier alike.

A property is a fact that terms, an offer or an auditor can require. No field states one.
"""

from base64 import b64decode
from collections.abc import Callable

from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import Property, SiteKind
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, Exchange
from heldout.formats.plan import Plan, Terms
from heldout.formats.trust import Trust
from heldout.verdict import microvm
from heldout.verdict.attested import Attested, Tpm
from heldout.verdict.chain import Evidence, need, require


def fault(name: Property, e: Evidence, asking: Exchange | None = None) -> str | None:
    """Why the run lacks a property, or None if it has it.

    With `asking`, only what a broker can know before it releases that key is judged.
    """
    before, after = _RULES[name]
    try:
        plan = need(e.plan, "the plan").body
        require(plan.version > 1, "a plan of version 1 can show no property")
        for exchange in [asking] if asking else e.exchanges:
            before(e, exchange)
        if asking is None:
            require(e.release, "no key was released")
            require(e.receipt, "there is no wipe receipt")
            after(e)
    except EvidenceError as error:
        return str(error)
    return None


def held(e: Evidence) -> list[Property]:
    """The properties of a run that has ended."""
    return [name for name in _RULES if fault(name, e) is None]


def check_required(e: Evidence, exchange: Exchange) -> None:
    """Raises ReasonError unless the node has shown all that this key's terms require."""
    for name in e.guard(exchange).body.required:
        if why := fault(name, e, exchange):
            raise ReasonError("property-missing", f"{name}: {why}")


def check_possible(terms: Terms, site: str, kind: SiteKind, trust: Trust) -> None:
    """Raises ReasonError if no node of the site could show what the terms require."""
    for name in (name for name in terms.required if name in ("tpm", "measured-boot")):
        if kind in ("simulator", "account"):
            raise ReasonError("property-missing", f"{name}: a site of kind {kind} uses no TPM")
        if not any(root.site == site for root in trust.tpm_roots):
            raise ReasonError("property-missing", f"{name}: {_no_root(site)}")
        if name == "measured-boot" and not any(boot.site == site for boot in trust.boots):
            raise ReasonError("property-missing", f"{name}: {_no_reference(site)}")


def check_planned(terms: Terms, plan: Plan) -> None:
    """Raises ReasonError if the plan itself rules out a property that the terms require."""
    if "microvm" in terms.required and not plan.tested.microvm:
        why = f'give the {plan.tested.name} isolation = "microvm"'
        raise ReasonError("property-missing", f"microvm: {why}")
    if "microvm" in terms.required and microvm.is_fork(plan):
        raise ReasonError("property-missing", f"microvm: {microvm.FORK}. Use an image that boots")


def is_pinned(e: Evidence) -> bool:
    """Whether the trust file or some terms name the TPMs that count, and not only their maker."""
    guards = [guard.body for guard in (e.terms, e.offer) if guard]
    return bool(_pins(e) or any(terms.endorsement_keys for terms in guards))


def endorsement_key(e: Evidence) -> str:
    """The fingerprint of the TPM in a run that has the property `tpm`."""
    return _tpm_of(e, DATA_KEY).endorsement.fingerprint


def _no_root(site: str) -> str:
    return f"the trust file has no TPM root for site {site}; see `heldout trust add-tpm`"


def _no_reference(site: str) -> str:
    return f"the trust file has no reference values for site {site}; see `heldout site reference`"


def _site(e: Evidence) -> str:
    return need(e.site, "the site").name


def _pins(e: Evidence) -> list[str]:
    return [pin.key for pin in e.trust.endorsement_keys if pin.site == _site(e)]


def _attested(e: Evidence, exchange: Exchange) -> Attested:
    if (found := e.attested.get(exchange.input)) is None:
        raise EvidenceError("no key request carries the node's attestation")
    return found


def _tpm_of(e: Evidence, exchange: Exchange) -> Tpm:
    if (tpm := _attested(e, exchange).tpm) is None:
        raise EvidenceError("the node showed no TPM")
    return tpm


def _trusted_tpm(e: Evidence, exchange: Exchange) -> None:
    endorsement, site = _tpm_of(e, exchange).endorsement, _site(e)
    roots = [b64decode(root.certificate) for root in e.trust.tpm_roots if root.site == site]
    require(roots, _no_root(site))
    require(endorsement.leads_to(roots), f"its maker's root is not trusted for site {site}")
    key = endorsement.fingerprint
    pinned = {"the trust file": _pins(e), "the terms": e.guard(exchange).body.endorsement_keys}
    for where, pins in pinned.items():
        require(not pins or key in pins, f"the endorsement key {key} is not pinned in {where}")
    if release := e.released(exchange):
        require(release.body.tpm_challenge, "the broker did not wrap the key for the TPM")


def _tpm_kept(e: Evidence) -> None:
    if why := e.tpm_shortfall:
        raise EvidenceError(why)
    if e.offer:
        keys = {_tpm_of(e, each).endorsement.fingerprint for each in (MODEL_KEY, DATA_KEY)}
        require(len(keys) == 1, "the two keys went to different TPMs")


def _known_boot(e: Evidence, exchange: Exchange) -> None:
    _trusted_tpm(e, exchange)
    from heldout.tpm import boot_values, event_log

    tpm = _tpm_of(e, exchange)
    if tpm.events is None:
        raise EvidenceError("the node has no event log, or one that is malformed or too large")
    replayed = event_log.replay(tpm.events)
    for register in boot_values.USED:
        same = replayed[register] == tpm.quoted.registers[register]
        require(same, f"the event log does not replay to the quoted register {register}")
    found = boot_values.of(tpm.events)
    differences = [
        ([part for part in found if getattr(boot, part) != found[part]], boot.name)
        for boot in e.trust.boots
        if boot.site == _site(e)
    ]
    require(differences, _no_reference(_site(e)))
    differing, nearest = min(differences, key=lambda pair: len(pair[0]))
    parts = [part for part in differing if part in boot_values.PARTS] or ["order of events"]
    require(not differing, f"the boot differs from {nearest} in {boot_values.in_words(parts)}")


def _clearing_kernel(e: Evidence, exchange: Exchange) -> None:
    clears = _attested(e, exchange).said.clears_freed_memory
    require(clears, "the node's kernel was not started with init_on_free=1")


def _memory_freed(e: Evidence) -> None:
    require(e.receipt and e.receipt.body.wiped, "the wipe failed, so some memory was not freed")


def _own_kernel(e: Evidence, exchange: Exchange) -> None:
    plan = need(e.plan, "the plan").body
    require(plan.tested.microvm, f'the {plan.tested.name} does not have isolation = "microvm"')
    require(not microvm.is_fork(plan), microvm.FORK)
    # No guest runs before an offered model's key is released. The runner then checks it itself.
    if exchange is not MODEL_KEY:
        observed = e.asked(exchange).body.observed
        for why in microvm.faults(plan, observed):
            raise EvidenceError(f"the {plan.tested.name} {why}")


# For each: what a key request must show, and what the ended run must show too.
_RULES: dict[Property, tuple[Callable[[Evidence, Exchange], None], Callable[[Evidence], None]]] = {
    "tpm": (_trusted_tpm, _tpm_kept),
    "measured-boot": (_known_boot, _tpm_kept),
    "cleared-memory": (_clearing_kernel, _memory_freed),
    "microvm": (_own_kernel, lambda _: None),
}
