"""Judges what a centre installs on a node."""

import re
from collections.abc import Iterator

from heldout import bounded_toml, statements
from heldout.errors import HeldoutError
from heldout.formats.node import Certificate
from heldout.formats.policy import Policy
from heldout_app.centre.site_check.findings import CENTRE, Condition, Facts, Finding
from heldout_app.centre.site_check.kernel import proc_options
from heldout_node.install import PREFIX
from heldout_node.node_policy import FILE, NodePolicy
from heldout_node.settings import CONFIG, PART_UIDS

_INSTALLED = Condition(
    "node-install",
    str(CONFIG),
    "Root signs the node's state, under the site's policy, with a key that the centre certified.",
    "The centre runs `heldout site install`, `site enrol` and `site certify`.",
    CENTRE,
)


def judge(facts: Facts, partition: str | None) -> Iterator[Finding]:
    """Check the node's install and, if that is there, the runner's account and the switches."""
    installed = _installed(facts, partition)
    yield installed
    if installed.status == "passed":
        yield from (_runner_ids(facts), _runner_group(facts), _sudo(facts))
        yield from (_sudo_session(facts), _network_switches(facts))


def policy_of(facts: Facts) -> Policy | None:
    """Return the node's site policy, or None if it could not be read."""
    try:
        return Policy.parse(bounded_toml.loads(facts.get("policy") or ""))
    except (HeldoutError, ValueError):
        return None


def chose(facts: Facts, key: str) -> bool:
    """Whether the node's node-policy.toml turns this on."""
    try:
        return bool(bounded_toml.loads(facts.get("node-policy") or "").get(key))
    except ValueError:
        return False


def _installed(facts: Facts, partition: str | None) -> Finding:
    if facts.get("closed"):
        return _INSTALLED.unknown(f"cannot look into {CONFIG}")
    if lacking := facts.lines("lacking"):
        return _INSTALLED.failed(f"there is no {lacking[0]}")
    policy_text, certificate_text = facts.get("policy"), facts.get("certificate")
    if policy_text is None or certificate_text is None:
        return _INSTALLED.unknown("cannot read policy.toml or node-cert.json")
    try:
        policy = Policy.parse(bounded_toml.loads(policy_text))
        certificate = statements.unverified(Certificate, certificate_text.encode())
    except (HeldoutError, ValueError) as error:
        return _INSTALLED.failed(f"policy.toml or node-cert.json is broken: {error}")
    if certificate.expires is not None and int(facts.get("time") or 0) >= certificate.expires:
        return _INSTALLED.failed("node-cert.json has expired")
    if partition and partition not in policy.partitions:
        return _INSTALLED.failed(
            f"policy.toml lists partitions {policy.partitions}: no {partition}"
        )
    return _INSTALLED.passed(f"node {certificate.node} of site {policy.site}")


def _runner_ids(facts: Facts) -> Finding:
    runner, uid = facts.get("runner"), facts.get("runner.uid")
    condition = Condition(
        "runner-ids",
        "/etc/subuid, /etc/subgid",
        "Runner, model, relay and harness must each have a uid, and none may be root's.",
        f"Give {runner} an account and a range in both files; install newuidmap and newgidmap.",
        CENTRE,
    )
    if uid in (None, "0"):
        return condition.failed(f"{runner} is not an unprivileged account")
    for file in ("subuid", "subgid"):
        if facts.get(file) is None and not facts.absent(file):
            return condition.unknown(f"cannot read /etc/{file}")
        rows = [line.strip().split(":") for line in facts.lines(file) if line.count(":") == 2]
        counts = [int(n) for owner, _, n in rows if owner in (runner, uid) and n.isdecimal()]
        if max(counts, default=0) < PART_UIDS:
            return condition.failed(f"/etc/{file} has no range for {runner}")
    programs = facts.lines("programs")
    for helper in ("newuidmap", "newgidmap"):
        if helper not in programs:
            return condition.failed(f"there is no {helper}")
        if helper not in facts.lines("privileged"):
            say = condition.failed if "getcap" in programs else condition.unknown
            return say(f"{helper} is not setuid, and shows no capability")
    return condition.passed(f"{runner} has a range")


def _runner_group(facts: Facts) -> Finding:
    condition = Condition(
        "runner-group",
        "gid, on /proc",
        "The runner must see that slurmstepd is its ancestor.",
        "Mount /proc with hidepid=2,gid=GID, where GID is the runner's group.",
        CENTRE,
    )
    if (options := proc_options(facts)) is None:
        return condition.unknown("cannot read /proc's options")
    hiding = any(option.startswith("hidepid=") for option in options)
    listed = any(f"gid={gid}" in options for gid in (facts.get("runner.groups") or "").split())
    # That mode exempts no group.
    exempt = listed and {"hidepid=4", "hidepid=ptraceable"}.isdisjoint(options)
    return condition.holds(exempt or not hiding, f"/proc has {','.join(options)}")


def _sudo(facts: Facts) -> Finding:
    condition = Condition(
        "sudo",
        "/etc/sudoers.d/heldout",
        "The job starts the runner as another account, so that the submitter cannot read the data.",
        "Install sudo and heldout's sudoers file. Check as one of the policy's `users`.",
        CENTRE,
    )
    if "sudo" not in facts.lines("programs"):
        return condition.failed("there is no sudo")
    if (tried := facts.get("try.sudo")) is None:
        return condition.unknown(f"{facts.get('user')} is not among the policy's users")
    return condition.holds(tried == "ok", "sudo lists the runner" if tried == "ok" else tried)


def _sudo_session(facts: Facts) -> Finding:
    condition = Condition(
        "sudo-session",
        "pam_systemd, !pam_session",
        "pam_systemd moves the runner out of the job's cgroup, and so out of Slurm's limits.",
        "Add !pam_session to the Defaults line in /etc/sudoers.d/heldout, or install again.",
        CENTRE,
    )
    if not (stacks := facts.lines("pam.systemd")):
        return condition.passed("sudo's PAM session has no pam_systemd")
    loaded = f"sudo loads pam_systemd from {stacks[0]}"
    if (rules := facts.get("sudo.rules")) is None:
        return condition.unknown(f"{loaded}, and sudo did not list its rules")
    # The runner's own defaults are listed after the general ones, and the last word counts.
    general, _, specific = rules.partition("Runas and Command-specific")
    own = re.findall(rf"Defaults!{re.escape(str(PREFIX))}/bin/runner\s.*", specific)
    words = re.findall(r"!?\bpam_session\b", " ".join([general, *own]))
    if words[-1:] == ["!pam_session"]:
        return condition.passed("sudo opens no PAM session for the runner")
    if not facts.get("logind"):
        return condition.advice(f"{loaded}, which does nothing only while logind is not running")
    return condition.failed(f"{loaded}, and the runner's rule lacks !pam_session")


def _network_switches(facts: Facts) -> Finding:
    condition = Condition(
        "network-switches",
        "node_network, allow_lists",
        "Unless they are off, a dataset's own terms can put an evaluator's code on your network.",
        "Set both to true or false at the top of the site file, then render and install again.",
        CENTRE,
    )
    text = "" if facts.absent("node-policy") else facts.get("node-policy")
    if text is None:
        return condition.unknown(f"cannot read {FILE}")
    try:
        policy = NodePolicy.parse(bounded_toml.loads(text))
    except (HeldoutError, ValueError) as error:
        return condition.failed(f"{FILE} is broken, so the node refuses every run: {error}")
    switches = {"node_network": policy.node_network, "allow_lists": policy.allow_lists}
    if unset := [name for name, value in switches.items() if value is None]:
        return condition.advice(
            f"the site has not chosen {' or '.join(unset)}: unset means allowed"
        )
    return condition.passed(", ".join(f"{n} = {str(v).lower()}" for n, v in switches.items()))
