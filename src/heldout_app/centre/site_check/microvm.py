"""Judges whether a node can run microVMs, and with KVM. No level needs them."""

from contextlib import suppress

from heldout import bounded_toml
from heldout.errors import HeldoutError
from heldout_app.centre.site_check.findings import EVERY, Condition, Facts, Finding
from heldout_node.node_policy import NodePolicy


def judge(facts: Facts) -> Finding:
    """Report KVM. It is advice only where the node has tools for microVMs and could run none."""
    condition = Condition(
        "kvm",
        "/dev/kvm",
        "A microVM runs under KVM, or else many times more slowly under emulation.",
        "Load the kvm module and open /dev/kvm to the runner's account, or set microvm_emulation "
        "= true in the site file's [node]. microvm_tools must name what `site microvm` made.",
        EVERY,
    )
    policy = NodePolicy()
    with suppress(HeldoutError, ValueError):  # another condition reports that
        policy = NodePolicy.parse(bounded_toml.loads(facts.get("node-policy") or ""))
    mode = facts.get("kvm.mode")
    if mode is None and not facts.absent("kvm"):
        return condition.advice("it could not be examined")
    groups = (facts.get("runner.groups") or "").split()
    bits, _, group = (mode or "0 ").partition(" ")
    usable = bits.endswith(("6", "7")) or (bits[-2:-1] in ("6", "7") and group in groups)
    said = "a run can open it" if usable else "it is closed to runs" if mode else "there is none"
    if not policy.microvm_tools:
        return condition.passed(f"{said}; no node policy here offers microVMs")
    if not facts.get("microvm.tools"):
        return condition.advice(f"{said}; {policy.microvm_tools} holds no QEMU")
    if usable and policy.microvm_kvm is not False:
        return condition.passed(f"{said}, so microVMs use KVM")
    said += ", but microvm_kvm is false" if usable else ""
    if policy.microvm_emulation:
        return condition.passed(f"{said}; microVMs are emulated")
    return condition.advice(f"{said}; emulation is not allowed, so microVMs are refused")
