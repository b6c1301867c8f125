"""The plan's containers, and the links between them."""

from dataclasses import dataclass, replace

from heldout.formats.node import Traffic
from heldout.formats.plan import SANDBOX
from heldout.formats.record import Member
from heldout.reasons import explain
from heldout_control.console.diagram.facts import (
    REPORTED,
    Fact,
    Link,
    Part,
    PartState,
    event,
    member,
)
from heldout_control.console.diagram.known import Known

_AT_FAULT: dict[str, tuple[str, ...]] = {
    "harness": ("harness-", "output-", "metrics-", "validation-"),
    "relay": ("relay-", "probe-failed"),
    "model": ("model-",),
    SANDBOX: ("sandbox-failed",),
}
_PURPOSES = {
    "relay": "Passes on and counts the listed calls. Reaches no network.",
    "model": "Answers the calls. Reaches no network, and not the data's files.",
    "service": "Answers the harness, such as to grade. Reaches no network.",
    SANDBOX: "Runs the model's code. Reaches no network, and not the data's files.",
}
_PLANNED = member(Member.PLAN, "planned")
_SOCKET_BREAKS = ("relay-failed", "harness-crashed", "harness-timeout")
_LOOPBACK_BREAKS = ("relay-failed", "model-crashed")
_UNANSWERED = {
    "refused": "route refused",
    "too_large": "too large",
    "over_budget": "over budget",
    "failed": "failed",
}


@dataclass(frozen=True)
class Branch:
    """Further containers that only the harness reaches: a service with its relay, or a sandbox."""

    purpose: str
    socket: Link
    parts: list[Part]
    loopback: Link | None = None


def branches(k: Known) -> list[Branch]:
    """Draw each service and any sandbox that the plan has."""
    if not k.e.plan:
        return []
    drawn, from_harness = [], _link(k, "Unix socket", _SOCKET_BREAKS)
    for service in k.e.plan.body.services:
        counts = k.e.run.body.service_counts.get(service.name) if k.e.run else None
        sent = Fact("requests sent", f"{counts.sent:,}", member(Member.RUN)) if counts else None
        drawn.append(
            Branch(
                "The harness also calls a service, which the model cannot reach.",
                replace(from_harness, facts=(sent or Fact("requests sent"),)),
                [part(k, service.relay), part(k, service.name)],
                _link(k, "Loopback", ()),
            )
        )
    if k.e.plan.body.sandbox:
        purpose = "The harness also runs commands in fresh sandboxes. This is the first."
        drawn.append(Branch(purpose, from_harness, [part(k, SANDBOX)]))
    return drawn


def part(k: Known, role: str) -> Part:
    """Draw one container, with its state, node, user, image and network namespace."""
    if _alone(k) and role != "harness":
        return Part(
            _title(role),
            "not running",
            _PLANNED,
            "the plan has no model",
        )
    state = _ended(k, role) if k.ended else _under_way(k, role)
    facts = node(k), _user(k, role), _image(k, role), _namespace(k, role)
    return replace(state, facts=facts, purpose=_purpose(k, role))


def socket(k: Known) -> Link:
    """Draw the link from the harness to the relay, with the count of requests."""
    return replace(
        _link(k, "Unix socket", _SOCKET_BREAKS), facts=(_count(k, "requests sent", "sent"),)
    )


def loopback(k: Known) -> Link:
    """Draw the link from the relay to the model, with the counts of calls."""
    facts = [_count(k, "replies of any status", "answered")]
    counts = k.e.run.body.counts if k.e.run else None
    for field, label in _UNANSWERED.items():
        if number := counts and getattr(counts, field):
            facts.append(Fact(label, f"{number:,}", member(Member.RUN), tone="warn"))
    return replace(_link(k, "Loopback", _LOOPBACK_BREAKS), facts=tuple(facts))


def node(k: Known) -> Fact:
    """Name the node, from its own signed statements or else from the scheduler's report."""
    if k.e.certificate and k.e.prolog:  # a certificate alone is anybody's to copy
        return Fact("Node", k.e.certificate.body.node, member(Member.CERTIFICATE))
    if k.run.job and k.run.job.node:
        return Fact("Node", k.run.job.node, k.scheduled)
    return Fact("Node")


def _purpose(k: Known, role: str) -> str:
    if role != "harness":
        return _PURPOSES[role.partition("-")[0]]
    harness = k.e.plan.body.harness if k.e.plan else None
    reach = "only the listed hosts" if harness and harness.allow else "no network"
    reach = "the node's network" if harness and harness.network == "node" else reach
    return "Reads the data and scores the answers." + (f" Reaches {reach}." if harness else "")


def _title(role: str) -> str:
    return role.capitalize().replace("-", " ", 1)


def _at_fault(role: str, reason: str, detail: str) -> bool:
    if reason == "service-failed":
        return role.startswith("service-") and role in detail.split()
    return reason.startswith(_AT_FAULT.get(role, ()))


def _alone(k: Known) -> bool:
    return bool(k.e.plan and not k.e.plan.body.model)


def _traffic(k: Known) -> Traffic | None:
    return k.report.traffic if k.report and k.released else None


def _was_seen(k: Known, role: str) -> bool:
    return bool(k.e.observed and k.e.observed.processes.get(role))


def _under_way(k: Known, role: str) -> Part:
    name, traffic = _title(role), _traffic(k)
    if k.silent and ("submitting" in k.run or k.run.job):
        return Part(name, note="no word from the courier")
    if "started" not in k.run:
        return Part(name, "not running" if k.run.stop else "pending", k.latest)
    if k.wiping:
        return Part(name, "torn down", REPORTED)
    if k.run.state == "stopping":
        return Part(name, "failing", k.latest, "being stopped")
    if "requested" not in k.run:
        return Part(name, "starting", event("started"))
    if not _was_seen(k, role):
        return Part(name, note="no signed sighting")
    if traffic and traffic.sent and role in ("harness", "relay", "model"):
        return Part(name, "moving", REPORTED)
    waits = role == "harness" and not k.released
    return Part(name, "ready", k.seen, "waits for the key" if waits else "")


def _ended(k: Known, role: str) -> Part:
    name, run, receipt = _title(role), k.e.run, k.e.receipt
    if k.discredited:
        return Part(name)
    if not (k.e.prolog or "started" in k.run):
        return Part(name, "not running", event("recorded"))
    if receipt and not receipt.body.processes_ended:
        return Part(name, "failing", member(Member.RECEIPT), "may still be running")
    if run and run.body.reason and _at_fault(role, run.body.reason, run.body.detail):
        return Part(name, "failing", member(Member.RUN), explain(run.body.reason))
    if run:
        state: PartState = "completed" if role == "harness" and not run.body.reason else "torn down"
        return Part(name, state if _was_seen(k, role) else "not running", member(Member.RUN))
    if receipt:
        return Part(
            name, "torn down" if _was_seen(k, role) else "not running", member(Member.RECEIPT)
        )
    return Part(name, note="the node signed no ending")


def _user(k: Known, role: str) -> Fact:
    views = k.e.observed.processes.get(role, []) if k.e.observed else []
    uids = sorted({uid for view in views for uid in view.uids})
    return Fact("User", f"uid {', '.join(map(str, uids))}", k.seen) if uids else Fact("User")


def _image(k: Known, role: str) -> Fact:
    if not k.e.plan:
        return Fact("Image")
    pinned = k.e.plan.body.parts()[role].image.digest
    copies = k.e.observed.copies.get(role) if k.e.observed else None
    if not copies:
        return Fact("Image", pinned, _PLANNED, digest=True)
    if copies.image != pinned:
        return Fact("Image", copies.image, k.seen, "not the plan's", "bad", digest=True)
    return Fact("Image", copies.image, k.seen, digest=True)


def _namespace(k: Known, role: str) -> Fact:
    seen = k.e.observed
    views = seen.processes.get(role, []) if seen else []
    nets = sorted({view.namespaces["net"] for view in views if "net" in view.namespaces})
    if seen and nets:
        names = ", ".join(f"net:{net}" for net in nets)
        if seen.runner_namespaces.get("net") in nets:
            return Fact("Namespace", names, k.seen, "the node's own network", "warn")
        return Fact("Namespace", names, k.seen)
    if not k.e.plan:
        return Fact("Namespace")
    shared = role == "harness" and k.e.plan.body.harness.network == "node"
    return Fact("Namespace", "the node's" if shared else "private", _PLANNED)


def _link(k: Known, name: str, breaks: tuple[str, ...]) -> Link:
    run, receipt, traffic = k.e.run, k.e.receipt, _traffic(k)
    if k.discredited:
        return Link(name)
    if _alone(k):
        return Link(name, "no run", _PLANNED)
    if not k.released:
        unused = k.ended or k.wiping or k.run.state == "stopping"
        return Link(name, "no run" if unused else "not yet connected", k.latest)
    if receipt and not receipt.body.processes_ended:
        return Link(name)
    if run:
        return Link(name, "broken" if run.body.reason in breaks else "closed", member(Member.RUN))
    if receipt:
        return Link(name, "closed", member(Member.RECEIPT))
    if k.ended or k.silent:
        return Link(name)
    if k.wiping:
        return Link(name, "closed", REPORTED)
    if traffic and traffic.sent:
        return Link(name, "traffic", REPORTED)
    return Link(name, "connected", event("released"))


def _count(k: Known, label: str, field: str) -> Fact:
    if k.e.run and k.e.run.body.counts:
        return Fact(label, f"{getattr(k.e.run.body.counts, field):,}", member(Member.RUN))
    if traffic := _traffic(k):
        number = getattr(traffic, field)
        coarse = 10 ** (len(str(number)) - 1)  # again, since anyone may write to the spool
        return Fact(label, f"{coarse:,}+" if number else "none yet", REPORTED)
    if _alone(k):
        return Fact(label, "none: no model", _PLANNED)
    if k.e.denial:
        return Fact(label, "none: it never ran", member(Member.DENIAL))
    if "refused" in k.run and not k.discredited:
        return Fact(label, "none: it never ran", event("refused"))
    return Fact(label)
