"""Judges the kernel: namespaces, and the settings that the prolog signs."""

from collections.abc import Iterator
from dataclasses import replace

from heldout_app.centre.site_check.findings import CENTRE, CLUSTER, EVERY, Condition, Facts, Finding
from heldout_node.root.attest import clears_freed_memory
from heldout_node.runner.seccomp import ARCHITECTURES

# The kernel's word, ours, how many a run holds at the least, and what for.
_NAMESPACES = (
    ("user", "user", 3, "Containers are started without root, inside user namespaces."),
    ("net", "network", 2, "The model must be in a namespace that has only loopback."),
    ("mnt", "mount", 3, "A container must see only its own files."),
    ("pid", "pid", 3, "A container must not see or signal other processes."),
    ("ipc", "ipc", 3, "A container must share no memory or queue with another."),
    ("uts", "uts", 3, "Each container has a host name of its own."),
)
_HIDING = {"hidepid=2", "hidepid=invisible", "hidepid=4", "hidepid=ptraceable"}
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_CLONE = "kernel.unprivileged_userns_clone"
_PROFILE = f"Set {_APPARMOR}=0, or give heldout's Python and Apptainer profiles with `userns,`."


def judge(facts: Facts) -> Iterator[Finding]:
    """Check the system, each kind of namespace, swap, core dumps, /proc and the kernel's log."""
    system, machine = facts.get("system"), facts.get("machine")
    yield Condition(
        "linux",
        "uname -sm",
        "Isolation rests on Linux namespaces, and on a seccomp filter for this processor.",
        f"Use Linux on {', '.join(ARCHITECTURES)}.",
        EVERY,
    ).holds(system == "Linux" and machine in ARCHITECTURES, f"{system} {machine}")
    account = Condition(
        "ordinary-account",
        "id -u",
        "Root may do what a job may not.",
        "Run the check from an ordinary account.",
        CLUSTER,
    )
    if facts.get("ordinary"):
        yield account.passed("namespaces and /dev/fuse were tried without root")
    else:
        yield account.unknown("this is root, and setpriv could not give that up")
    for namespace in _NAMESPACES:
        yield _namespace(facts, *namespace)
    yield from (_swap(facts), _core_dumps(facts), _hidepid(facts), _kernel_log(facts))
    yield _cleared_memory(facts)


def _namespace(facts: Facts, kind: str, name: str, least: int, why: str) -> Finding:
    setting = f"user.max_{kind}_namespaces"
    fix = f"Set {setting}=15000 with sysctl, and keep it in /etc/sysctl.d."
    condition = Condition(f"{name}-namespaces", setting, why, fix, EVERY)
    limit, tried = facts.get(setting) or "", facts.get(f"try.{kind}")
    if limit.isdecimal() and int(limit) < least:
        return condition.failed(f"{setting} is {limit}, and a run needs at least {least}")
    if tried is None:
        return replace(condition, fix="Install util-linux.").unknown("no unshare to try it with")
    if kind == "user" and facts.get(_APPARMOR) == "1":
        condition = replace(condition, setting=_APPARMOR, fix=_PROFILE)
        if tried == "ok":
            return condition.unknown("unshare may make one, but AppArmor judges each program")
        return condition.failed(f"{_APPARMOR} is 1: {tried}")
    if tried == "ok":
        return condition.passed("made one")
    if kind != "user" and facts.get("try.user") != "ok":
        waiting = replace(condition, fix="Mend user-namespaces, and check again.")
        return waiting.unknown("cannot be tried without a user namespace")
    if kind == "user" and facts.get(_CLONE) == "0":
        return replace(condition, setting=_CLONE, fix=f"Set {_CLONE}=1.").failed(tried)
    if "No space left" in tried:
        return condition.failed(f"{setting} is used up, here or in an outer namespace: {tried}")
    fix = "Lift what refuses it: a container's seccomp filter or masked /proc, SELinux, a chroot."
    return replace(condition, fix=fix).failed(f"{setting} does not explain this: {tried}")


def _swap(facts: Facts) -> Finding:
    why = "The data could be written to a disk, where no wipe reaches it."
    condition = Condition("swap", "/proc/swaps", why, "Run `swapoff -a`.", EVERY, "swap")
    if facts.get("swaps") is None and not facts.absent("swaps"):
        return condition.unknown("cannot read /proc/swaps")
    areas = [line.partition(" ")[0] for line in facts.lines("swaps")[1:]]
    return condition.holds(not areas, f"active swap: {', '.join(areas) or 'none'}")


def _core_dumps(facts: Facts) -> Finding:
    condition = Condition(
        "core-dumps",
        "kernel.core_pattern",
        "A dump that goes to a program or a socket ignores the core limit, and holds the data.",
        "Set kernel.core_pattern=core.",
        EVERY,
        "core-dumps",
    )
    if (pattern := facts.get(condition.setting)) is None:
        return condition.unknown("cannot read it")
    return condition.holds(not pattern.startswith(("|", "@")), f"it is {pattern!r}")


def proc_options(facts: Facts) -> list[str] | None:
    """Return the mount options of /proc, or None if they could not be read."""
    words = facts.mount("/proc")
    return words[-1].split(",") if words else None


def _hidepid(facts: Facts) -> Finding:
    condition = Condition(
        "hidepid",
        "hidepid, on /proc",
        "A model can write data into its command line, where every user of the node reads it.",
        "Mount /proc with hidepid=2,gid=GID, where GID is the runner's group.",
        CENTRE,
        "visible-processes",
    )
    if (options := proc_options(facts)) is None:
        return condition.unknown("cannot read /proc's options")
    return condition.holds(not _HIDING.isdisjoint(options), f"/proc has {','.join(options)}")


def _kernel_log(facts: Facts) -> Finding:
    condition = Condition(
        "kernel-log",
        "kernel.dmesg_restrict",
        "The kernel logs the name of a process that crashes, and a model chooses its name.",
        "Set kernel.dmesg_restrict=1.",
        CENTRE,
        "visible-processes",
    )
    if (value := facts.get(condition.setting)) is None:
        return condition.unknown("cannot read it")
    return condition.holds(value == "1", f"it is {value}")


def _cleared_memory(facts: Facts) -> Finding:
    condition = Condition(
        "cleared-memory",
        "init_on_free, on the kernel's command line",
        "Freed RAM keeps a run's data after the wipe, and terms may require `cleared-memory`.",
        "Boot Linux 5.3 or later with init_on_free=1, and with no page poisoning.",
        CENTRE,
    )
    if clears_freed_memory((facts.get("cmdline") or "").encode(), facts.get("release") or ""):
        return condition.passed("the kernel zeroes memory as it is freed")
    return condition.advice("the kernel was not seen to zero memory as it is freed")
