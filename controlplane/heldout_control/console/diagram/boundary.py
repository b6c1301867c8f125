"""The model's network namespace: each way out of it, and what they come to."""

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.observed import Network, Probe
from heldout.formats.record import Member
from heldout.verdict import containment
from heldout.verdict.conditions import CONTROL_PROBE, check_network
from heldout_control.console.diagram.facts import Fact, Link, member
from heldout_control.console.diagram.known import Known

_PROBED = {
    "address": "Internet address",
    "resolver": "Public resolver",
    "name": "Name look-up",
    CONTROL_PROBE: "The node (control)",
}


def ways_out(k: Known) -> list[Link]:
    """List the network interfaces and each probe, with whether that way out is shut."""
    return [_interfaces(k), *_probed(k)]


def probes(k: Known) -> Fact:
    """Say how many of the probes were refused."""
    label, ways = "Probes refused", _probed(k)
    if not (k.e.observed and k.e.observed.probes):
        return Fact(label, note="no signed result" + ("" if k.ended else " yet"))
    states = [way.state for way in ways]
    # As the verifier counts: the control only shows that a probe which got out would be seen.
    counted = [way.state for way in ways if way.name != _PROBED[CONTROL_PROBE]]
    value = f"{counted.count('blocked')} of {len(counted)}"
    if opened := [way.name for way in ways if way.state == "open"]:
        return Fact(label, value, k.seen, f"open: {', '.join(opened)}", "bad")
    if None in states:
        return Fact(label, value, k.seen, "the rest prove nothing", "bad")
    return Fact(label, value, k.seen, "and so was the control", "good")


def isolation(k: Known) -> Fact:
    """Sum up whether the containers were isolated as planned, from what the runner observed."""
    label, seen, plan, level = "Isolation", k.e.observed, k.e.plan, k.e.level
    if not (seen and plan and level and _closed(k)):
        if plan and not k.ended:
            return Fact(
                label, "not yet seen", member(Member.PLAN, "planned"), "to be loopback only"
            )
        return Fact(label, note="no signed observation")
    states = [way.state for way in ways_out(k)]
    if "open" in states:
        return Fact(label, "not isolated", k.seen, "a way out is open", "bad")
    if beyond := _beyond_loopback(seen.networks.get("harness")):
        return Fact(label, "not isolated", k.seen, f"the harness has {beyond}", "bad")
    if None in states:
        return Fact(label, "not shown", k.seen, "a way out was not shown to be shut", "bad")
    if not seen.processes:
        return Fact(label, "not shown", k.seen, "loopback only, but no part was seen in it", "warn")
    for role in plan.body.running:
        spec = layout.containers(plan.body)[role]
        if fault := next(containment.faults(spec, plan.body, seen, level), None):
            return Fact(label, "not as planned", k.seen, f"the {role} {fault}", "bad")
    if plan.body.harness.network == "node":
        return Fact(label, "model only", k.seen, "the harness has the node's network", "warn")
    if allowed := ", ".join(plan.body.harness.allow):
        return Fact(label, "allow-list", k.seen, f"the harness can reach {allowed}", "warn")
    return Fact(label, "loopback only", k.seen, "as seen before the key request", "good")


def _closed(k: Known) -> Network | None:
    """The namespace of the part under test: the model's, or that of a harness which runs alone."""
    seen, plan = k.e.observed, k.e.plan
    return seen.networks.get(plan.body.running[0]) if seen and plan else None


def _beyond_loopback(network: Network | None) -> str | None:
    try:
        if network:
            check_network(network)
    except ReasonError as error:
        return error.detail
    return None


def _unobserved(k: Known, name: str) -> Link:
    if k.e.plan and not (k.ended or k.e.observed):
        return Link(name, None, member(Member.PLAN, "planned"), "not yet observed")
    return Link(name, note="no signed result")


def _interfaces(k: Known) -> Link:
    name = "Network interfaces"
    if not (network := _closed(k)):
        return _unobserved(k, name)
    if beyond := _beyond_loopback(network):
        return Link(name, "open", k.seen, f"the kernel shows {beyond}")
    return Link(name, "blocked", k.seen, "the kernel shows only loopback")


def _probed(k: Known) -> list[Link]:
    made = k.e.observed.probes if k.e.observed else []
    missing = [name for id, name in _PROBED.items() if all(probe.id != id for probe in made)]
    return [*(_probe(k, probe) for probe in made), *(_unobserved(k, name) for name in missing)]


def _probe(k: Known, probe: Probe) -> Link:
    name, said = _PROBED.get(probe.id, probe.id), f"{probe.target} {probe.result}"
    if probe.result == "open":
        return Link(name, "open", k.seen, f"{probe.target} was reached")
    if probe.id == CONTROL_PROBE and not (k.e.observed and k.e.observed.control_answered_node):
        return Link(name, None, k.seen, "it did not answer the node either")
    return Link(name, "blocked" if probe.result == "refused" else None, k.seen, said)
