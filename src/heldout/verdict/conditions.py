"""What must hold before a key is released. The broker asks first, and the verifier asks again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.base import LEVELS, Level, SiteKind
from heldout.formats.exchange import DATA_KEY, Exchange
from heldout.formats.node import Prolog
from heldout.formats.observed import Cgroups, Copies, Network, Observed, Probe
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Terms
from heldout.formats.policy import Policy
from heldout.formats.record import Job
from heldout.reasons import explain
from heldout.verdict import containment, gpus, offer_rules, plan_rules
from heldout.verdict.chain import Evidence, need
from heldout.verdict.metric_bits import metric_bits

CONTROL_PROBE = "control"

# Where tunnel modules are loaded, the kernel puts these in every new namespace.
_FALLBACK_TUNNELS = frozenset(
    {"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"}
)


@dataclass(frozen=True)
class Case:
    terms: Terms
    plan: Plan
    kind: SiteKind
    level: Level
    node: str
    prolog: Prolog
    policy: Policy
    observed: Observed
    job: Job
    number: int  # the release that this would be
    time: int  # the broker's
    expires: int | None
    revoked: bool  # by the site's list, for a release at `time`
    operators: list[str]  # the record's signer or, before there is one, those who may sign it
    evaluator: str  # the plan's signer

    @property
    def standing(self) -> tuple[str, ...]:
        """The containers that the node must have seen. Before an offered model, only the probe."""
        return (self.plan.relay.name,) if isinstance(self.terms, Offer) else self.plan.running

    @classmethod
    def of(
        cls, e: Evidence, job: Job | None, number: int, time: int, exchange: Exchange = DATA_KEY
    ) -> "Case":
        operators = [e.record.signer] if e.record else e.trust.live().keys_of("operator")
        node_key = need(e.prolog, "the prolog's statement").signer.id
        since = e.trust.node_revoked_since(need(e.site, "the site").name, node_key)
        return cls(
            terms=e.guard(exchange).body,
            plan=need(e.plan, "the plan").body,
            kind=need(e.site, "the site").kind,
            level=need(e.level, "the prolog's statement"),
            node=need(e.certificate, "the node's certificate").body.node,
            prolog=need(e.prolog, "the prolog's statement").body,
            policy=need(e.policy, "the site policy"),
            observed=e.asked(exchange).body.observed,
            job=need(job, "the scheduler's report"),
            number=number,
            time=time,
            expires=need(e.certificate, "the node's certificate").body.expires,
            # A broker that has the list makes no new release, whatever its clock says.
            revoked=since is not None and (since <= time or not e.released(exchange)),
            operators=[key.id for key in operators],
            evaluator=need(e.plan, "the plan").signer.id,
        )


def _unless(holds: object, code: str, detail: str = "") -> None:
    if not holds:
        raise ReasonError(code, detail)


def check_plan(plan: Plan) -> None:
    """Raises ReasonError if the plan asks for something that no plan may."""
    if fault := next(plan_rules.faults(plan), None):
        raise ReasonError("site-policy", fault)


def check_terms(terms: Terms, plan: Plan, kind: SiteKind, level: Level, number: int) -> None:
    _unless(
        LEVELS.index(level) >= LEVELS.index(terms.min_level),
        "level-too-low",
        f"the site gives {level}; the terms need {terms.min_level}",
    )
    _unless(kind in terms.site_kinds, "site-not-allowed", f"the terms admit no site of kind {kind}")
    _unless(plan.harness.network == "none" or "node-network" in terms.allow, "network-not-allowed")
    _unless(not plan.harness.allow or "allow-list" in terms.allow, "allow-list-not-allowed")
    _unless(number <= (terms.max_runs or number), "max-runs-reached", f"max-runs {terms.max_runs}")
    if not isinstance(terms, Offer) and (fault := next(_later_terms(terms, plan), None)):
        raise ReasonError("outside-terms" if plan.version > 1 else "terms-mismatch", fault)


def _later_terms(terms: Terms, plan: Plan) -> Iterator[str]:
    """Each way in which a plan breaks what version 2 of a dataset's terms added."""
    if plan.version < terms.version:
        yield f"terms of version {terms.version} need a plan of that version"
    offered = any(service.sealed for service in plan.services)
    if offered and not (plan.public or "offered-service" in terms.allow):
        yield "a provider's service would see the labels; see seal --allow offered-service"
    if terms.max_bits and (bits := metric_bits(plan)) > terms.max_bits:
        yield (
            f"the metrics can carry {bits} bits, and the terms allow {terms.max_bits}; declare "
            "fewer metrics or decimals, or with shards use fewer of them and lower limits.calls"
        )


def check_offer(
    offer: Offer, plan: Plan, evaluator: str, kind: SiteKind, level: Level, number: int
) -> None:
    """Raises ReasonError unless the offer allows this release to a plan of `evaluator`."""
    if fault := next(offer_rules.faults(offer, plan, evaluator), None):
        raise ReasonError("offer-terms", fault)
    _unless(number <= (offer.max_runs or number), "offer-spent", f"max_runs is {offer.max_runs}")
    try:
        check_terms(offer, plan, kind, level, number)
    except ReasonError as error:
        raise ReasonError("offer-terms", error.detail or explain(error.code)) from None


def check_containers(plan: Plan, observed: Observed, level: Level, names: Iterable[str]) -> None:
    """Raises ReasonError unless each of these containers was seen as the plan has it."""
    specs = layout.containers(plan)
    for name in names:
        fault = next(containment.faults(specs[name], plan, observed, level), None)
        _unless(fault is None, "sandbox-mismatch", f"the {name} {fault}")


def check_policy(policy: Policy, plan: Plan, partition: str, operators: list[str]) -> None:
    listed = not policy.operators or set(operators) & set(policy.operators)
    _unless(listed, "site-policy", "the operator's key is not listed")
    most = policy.max_seconds
    _unless(plan.seconds <= most, "site-policy", f"max_seconds is {most}")
    _unless(plan.resources.gpus <= policy.max_gpus, "site-policy", f"max_gpus is {policy.max_gpus}")
    _unless(partition in policy.partitions, "site-policy", f"partition {partition} is not listed")


def check_network(network: Network) -> None:
    for link in network.interfaces:
        inert = link.name in _FALLBACK_TUNNELS and not (
            link.up or link.has_address or link.has_route
        )
        _unless(link.name == "lo" or inert, "network-not-isolated", f"interface {link.name}")


def check_copies(plan: Plan, ciphertexts: dict[str, str], copies: dict[str, Copies]) -> None:
    """Raises ReasonError unless the bytes in node memory are those that the plan pins."""
    pinned = {sealed.name: sealed.ciphertext for sealed in plan.sealed}
    _unless(ciphertexts == pinned, "ciphertext-mismatch")
    for name, part in plan.parts().items():
        inputs = {n: blob.digest for n, blob in part.inputs.items()}
        found = copies.get(name)
        same = found and (found.image, found.inputs) == (part.image.digest, inputs)
        _unless(same, "image-mismatch", f"the {name}'s")
        kernel = part.blobs().get("kernel")
        same = found and found.kernel == (kernel and kernel.digest)
        _unless(same, "image-mismatch", f"the {name}'s kernel")


def check_manifests(plan: Plan, copies: dict[str, Copies]) -> None:
    """Raises ReasonError unless each unpacked folder has the manifest that the plan pins."""
    for name, part in plan.parts().items():
        pinned = {path: blob.manifest for path, blob in part.blobs().items() if blob.manifest}
        _unless(copies[name].manifests == pinned, "image-mismatch", f"the {name}'s files")


def check_cgroups(cgroups: Cgroups | None) -> None:
    """Raises ReasonError unless the runner is where Slurm's limits and signals reach it."""
    _unless(cgroups, "sandbox-mismatch", "the runner's cgroup was not observed")
    _unless(
        cgroups and cgroups.runner == cgroups.job,
        "sandbox-mismatch",
        "the runner has left the job's cgroup; the centre's sudoers line needs !pam_session",
    )


def probe_targets(policy: Policy) -> dict[str, str]:
    return policy.probes.model_dump()


def _plan_rules(c: Case) -> str:
    check_plan(c.plan)
    return "the plan gives the relay only an image, and sets no variable that it may not"


def _within_terms(c: Case) -> str:
    if isinstance(c.terms, Offer):
        check_offer(c.terms, c.plan, c.evaluator, c.kind, c.level, c.number)
    else:
        check_terms(c.terms, c.plan, c.kind, c.level, c.number)
    if c.terms.node_releases and c.prolog.code not in c.terms.node_releases:
        code = "offer-terms" if isinstance(c.terms, Offer) else "outside-terms"
        raise ReasonError(code, f"the node runs release {c.prolog.code}, which is not listed")
    return f"release {c.number} of {c.terms.max_runs or 'any number'}, within the terms"


def _within_policy(c: Case) -> str:
    check_policy(c.policy, c.plan, c.job.partition, c.operators)
    lists = {"account": c.policy.accounts, "qos": c.policy.qos}
    lists |= {"reservation": c.policy.reservations} if c.job.reservation else {}
    for name, listed in lists.items():
        used = getattr(c.job, name)
        _unless(not listed or used in listed, "site-policy", f"{name} {used} is not listed")
    return "the job was within the site's policy"


def _unexpired(c: Case) -> str:
    current = c.expires is None or max(c.time, c.prolog.time) < c.expires
    _unless(current, "node-certificate-expired", f"node {c.node}")
    _unless(not c.revoked, "bad-key-request", f"the site has revoked node {c.node}")
    return "the node's certificate had not expired when the key was released"


def _same_job(c: Case) -> str:
    _unless(
        (c.job.id, c.job.node) == (c.prolog.job, c.node),
        "bad-key-request",
        f"the scheduler names job {c.job.id} on {c.job.node}; the node, {c.prolog.job} on {c.node}",
    )
    real = (c.job.scheduler, c.observed.runtime.name) == ("slurm", "apptainer")
    _unless(real or c.level == "simulated", "level-too-low", "scheduler or runtime is simulated")
    return f"scheduler and node both name job {c.job.id} on {c.node}"


def _exclusive(c: Case) -> str:
    _unless(c.job.exclusive, "node-shared", f"the scheduler says {c.job.sharing}")
    others = sorted({*c.prolog.other_jobs, *c.observed.other_jobs})
    _unless(not others, "node-shared", f"the node saw job {', '.join(others)}")
    if c.level == "operator":
        return "the scheduler says that the job was alone; no prolog watched the node"
    return "scheduler and node agree that the job was alone when it asked for the key"


def _node_settings(c: Case) -> str:
    allow = c.terms.allow
    _unless(not c.prolog.swap or "swap" in allow, "node-swap", "see seal --allow swap")
    _unless(
        not c.prolog.core_dumps or "core-dumps" in allow,
        "node-core-dumps",
        "see seal --allow core-dumps",
    )
    if c.level == "centre" and "visible-processes" not in allow:
        _unless(c.prolog.processes_hidden, "node-processes-visible", "/proc has no hidepid=2")
        _unless(c.prolog.kernel_log_hidden, "node-processes-visible", "kernel.dmesg_restrict is 0")
    return "swap, core dumps and the process list are as the terms and the level need"


def _images(c: Case) -> str:
    check_copies(c.plan, c.observed.ciphertexts, c.observed.copies)
    check_manifests(c.plan, c.observed.copies)
    return "the copies in node memory have the digests that the plan pins"


def _network(c: Case) -> str:
    closed = layout.closed_networks(c.plan)
    _unless(set(c.observed.networks) == set(closed), "network-not-isolated", "not observed")
    for network in c.observed.networks.values():
        check_network(network)
    return f"the kernel shows only loopback for the {' and the '.join(closed)}"


def _probes(c: Case) -> str:
    expected = probe_targets(c.policy)
    _check_probes(c.observed.probes, expected)
    for service in c.plan.services:
        _check_probes(c.observed.service_probes.get(service.name, []), expected)
    _unless(c.observed.control_answered_node, "probe-not-refused", "the control did not answer")
    where = " for the model and for each service" if c.plan.services else ""
    return f"{len(expected)}/{len(expected)} refused{where}; the control answered the node alone"


def _check_probes(probes: list[Probe], expected: dict[str, str]) -> None:
    made = {p.id: p.target for p in probes if p.id != CONTROL_PROBE}
    complete = made == expected and len(probes) == len(expected) + 1
    _unless(complete and any(p.id == CONTROL_PROBE for p in probes), "probe-not-refused", "missing")
    for probe in probes:
        _unless(probe.result == "refused", "probe-not-refused", f"{probe.id}: {probe.result}")


def _containers(c: Case) -> str:
    if c.plan.version > 1:  # version 1 cannot record it, so there the runner alone checks
        check_cgroups(c.observed.cgroups)
    check_containers(c.plan, c.observed, c.level, c.standing)
    others = ", ".join(sorted(c.observed.processes.keys() - c.plan.parts().keys()))
    _unless(not others, "sandbox-mismatch", f"the plan has no container named {others}")
    # Whoever shares a uid with the run can read the data and sign with the job's key.
    uids = {u for views in c.observed.processes.values() for view in views for u in view.uids}
    apart = c.prolog.job_uid not in {c.observed.runner_uid, *uids}
    _unless(apart or c.level != "centre", "sandbox-mismatch", "the run has the submitter's uid")
    return "users, namespaces, mounts and privileges are as the plan says"


def _gpus(c: Case) -> str:
    fault = next(gpus.faults(c.plan, c.observed), "")
    _unless(not fault, "sandbox-mismatch", fault)
    seen = gpus.in_words(c.plan, c.observed)
    who = "each container" if c.plan.services else f"the {c.plan.tested.name}"
    return f"{who} had its GPUs: {seen}" if seen else "the plan asks for no GPU"


CONDITIONS: dict[str, Callable[[Case], str]] = {
    "within-terms": _within_terms,
    "plan-rules": _plan_rules,
    "exclusive": _exclusive,
    "within-policy": _within_policy,
    "unexpired": _unexpired,
    "same-job": _same_job,
    "node-settings": _node_settings,
    "images": _images,
    "network": _network,
    "probes": _probes,
    "containers": _containers,
    "gpus": _gpus,
}


def check_all(case: Case) -> None:
    """Raises ReasonError unless every condition holds for the key that the case asks for."""
    for name, condition in CONDITIONS.items():
        # No model runs before its key is released. The data's broker then asks about its GPUs.
        if not (name == "gpus" and isinstance(case.terms, Offer)):
            condition(case)
