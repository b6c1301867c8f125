"""The system calls that a container is refused. Both runtimes load this one profile."""

import platform
import socket
from typing import Any

from heldout_node import linux

_REFUSED = {
    "the kernel's keyring and log, which outlive a container": "add_key keyctl request_key syslog",
    "other processes": "ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp",
    "programs and queues inside the kernel": "bpf perf_event_open userfaultfd io_uring_setup "
    "io_uring_enter io_uring_register",
    "namespaces and mounts": "setns mount umount2 pivot_root chroot fsopen fsconfig fsmount fspick "
    "move_mount open_tree mount_setattr open_by_handle_at",
    "memory that no limit counts": "shmget",
    "the host's administration": "init_module finit_module delete_module kexec_load "
    "kexec_file_load reboot swapon swapoff acct quotactl",
}
# Their arguments lie in memory, out of a filter's sight. The C library falls back on ENOSYS.
# Apptainer's ERRNO is always EPERM, but TRACE gives ENOSYS where nothing may trace.
_ABSENT = ["clone3", "socketcall"]
# Memory that no limit counts. Libraries fall back on files in /dev/shm, which is node memory.
_ABSENT += ["memfd_secret"]
_NEW_TIME = 0x80
_NAMESPACES = (
    *(linux.NEWNS, linux.NEWUTS, linux.NEWIPC, linux.NEWUSER),
    *(linux.NEWPID, linux.NEWNET, linux.NEWCGROUP),
)
# Only these families stay inside a network namespace.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
ARCHITECTURES = {
    "x86_64": "SCMP_ARCH_X86_64",
    "aarch64": "SCMP_ARCH_AARCH64",
    "ppc64le": "SCMP_ARCH_PPC64LE",
}


def _rule(names: list[str], *conditions: dict[str, Any], action: str = "ERRNO") -> dict[str, Any]:
    return {"names": names, "action": f"SCMP_ACT_{action}", "args": [*conditions]}


def _masked(index: int, mask: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}


def _compared(index: int, operator: str, value: int) -> dict[str, Any]:
    return {"index": index, "op": f"SCMP_CMP_{operator}", "value": value}


def profile(*, memory_files: bool = False) -> dict[str, Any]:
    """In the OCI form. A call in another architecture's convention ends the thread.

    `memory_files` allows memfd_create, for a run whose limit on memory would count such files.
    """
    sockets, last = ["socket", "socketpair"], int(max(_FAMILIES))
    families = [_compared(0, "EQ", f) for f in range(last) if f not in _FAMILIES]
    families.append(_compared(0, "GT", last))  # which also covers junk in the upper 32 bits
    netlink = _compared(0, "EQ", int(socket.AF_NETLINK))
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": [ARCHITECTURES[platform.machine()]],
        "syscalls": [
            _rule(" ".join(_REFUSED.values()).split()),
            _rule(_ABSENT if memory_files else [*_ABSENT, "memfd_create"], action="TRACE"),
            *(_rule(["clone", "unshare"], _masked(0, flag, flag)) for flag in _NAMESPACES),
            _rule(["unshare"], _masked(0, _NEW_TIME, _NEW_TIME)),
            *(_rule(sockets, family) for family in families),
            # The C library lists interfaces over NETLINK_ROUTE; others, like audit, are global.
            _rule(sockets, netlink, _compared(2, "NE", socket.NETLINK_ROUTE)),
        ],
    }
