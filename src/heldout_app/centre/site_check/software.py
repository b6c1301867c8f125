"""Judges what starts a container: the programs, subordinate ids, FUSE and Apptainer."""

import re
from collections.abc import Iterator

from heldout_app.centre.site_check import microvm
from heldout_app.centre.site_check.findings import CLUSTER, Condition, Facts, Finding

_OLDEST = (1, 3)
# The values that work, with Apptainer's default first.
_SETTINGS = {
    "allow user ns": ("yes",),
    "allow pid ns": ("yes",),
    "allow ipc ns": ("yes",),
    "allow uts ns": ("yes",),
    "allow container sif": ("yes",),
    "user bind control": ("yes",),
    "mount proc": ("yes",),
    "mount dev": ("yes", "minimal"),
    "memory fs type": ("tmpfs",),
    "always use nv": ("no",),
    "always use rocm": ("no",),
}


def judge(facts: Facts) -> Iterator[Finding]:
    """Check the programs and libraries that start a container, and Apptainer's settings."""
    loaded = facts.get("try.libseccomp")
    yield Condition(
        "libseccomp",
        "libseccomp.so.2",
        "The simulator loads its system call filter with it.",
        "Install libseccomp2 (libseccomp on RPM systems).",
        ("simulated",),
    ).holds(loaded == "ok", "loaded it" if loaded == "ok" else f"{loaded}")
    lacking = sorted({"prlimit", "setpriv"} - set(facts.lines("programs")))
    yield Condition(
        "util-linux",
        "prlimit, setpriv",
        "They set each container's limits and user.",
        "Install util-linux.",
        CLUSTER,
    ).holds(not lacking, f"no {' or '.join(lacking)}" if lacking else "found both")
    yield _own_ids(facts)
    opened = facts.get("try.fuse")
    yield Condition(
        "fuse",
        "/dev/fuse",
        "Without root, Apptainer mounts an image through FUSE.",
        "Load the fuse module, and give /dev/fuse mode 0666.",
        CLUSTER,
    ).holds(opened == "ok", "opened it" if opened == "ok" else f"{opened}")
    yield microvm.judge(facts)
    version = _version(facts)
    yield version
    if version.status == "passed":
        yield from (_seccomp(facts), _squashfuse(facts), _configuration(facts))


def _own_ids(facts: Facts) -> Finding:
    user, tried = facts.get("user"), facts.get("try.subids")
    condition = Condition(
        "subordinate-ids",
        "/etc/subuid, /etc/subgid",
        "Without them model, relay and harness share a uid below level centre, and verdicts say so."
        " A range that cannot be mapped stops a run.",
        f"Add a range for {user} to both files, and install setuid newuidmap and newgidmap.",
        ("operator",) if facts.get("uid") == "0" else ("simulated", "operator"),
    )
    if tried is None:
        return condition.advice(f"{user} has no range, or there is no newuidmap")
    return condition.holds(tried == "ok", "mapped a range" if tried == "ok" else tried)


def _version(facts: Facts) -> Finding:
    condition = Condition(
        "apptainer",
        "apptainer --version",
        "It starts the containers on a compute node.",
        "Install Apptainer {}.{} or later, or load its module.".format(*_OLDEST),
        CLUSTER,
    )
    if not (program := facts.get("apptainer")):
        return condition.failed("it is not on PATH")
    said = facts.get("apptainer.version") or "does not run"
    found = re.match(r"apptainer version (\d+)\.(\d+)", said)
    recent = found and (int(found[1]), int(found[2])) >= _OLDEST
    return condition.holds(recent, f"{program}: {said}")


def _seccomp(facts: Facts) -> Finding:
    condition = Condition(
        "apptainer-seccomp",
        "libseccomp, in Apptainer's starter",
        "A container with no system call filter gets no key.",
        "Install an Apptainer that was built with libseccomp, and that library.",
        CLUSTER,
    )
    if not (libraries := facts.get("apptainer.libraries")):
        return condition.unknown("ldd cannot list the starter's libraries")
    linked = re.search(r"libseccomp\.so\S* => /", libraries)
    return condition.holds(linked, "the starter loads it" if linked else "the starter lacks it")


def _squashfuse(facts: Facts) -> Finding:
    condition = Condition(
        "squashfuse",
        "squashfuse_ll",
        "Apptainer mounts an image with it.",
        "Install squashfuse.",
        CLUSTER,
    )
    if found := facts.lines("apptainer.squashfuse"):
        return condition.passed(f"found {found[0]}")
    return condition.unknown("it is neither among Apptainer's helpers nor in the system's folders")


def _configuration(facts: Facts) -> Finding:
    file = facts.get("apptainer.file") or "apptainer.conf"
    pairs = (line.partition("=") for line in facts.lines("apptainer.conf"))
    given = {name.strip(): value.strip() for name, _, value in pairs}
    wrong = [name for name, good in _SETTINGS.items() if given.get(name, good[0]) not in good]
    mended = "; ".join(f"{name} = {_SETTINGS[name][0]}" for name in wrong)
    condition = Condition(
        "apptainer-configuration",
        ", ".join(wrong) or "apptainer.conf",
        "A container that lacks a namespace or a mount of the plan's, or has another, gets no key.",
        f"In {file}, set: {mended}." if wrong else f"Let every account read {file}.",
        CLUSTER,
    )
    if facts.get("apptainer.conf") is None:
        return condition.unknown(f"cannot read {file}")
    return condition.holds(not wrong, "; ".join(f"{n} = {given[n]}" for n in wrong) or file)
