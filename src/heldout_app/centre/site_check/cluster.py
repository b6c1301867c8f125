"""Judges Slurm's configuration, the partition and the spool."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from heldout.formats.record import Job
from heldout.slurm import PartitionFacts
from heldout_app.centre.site_check import centre
from heldout_app.centre.site_check.findings import CENTRE, CLUSTER, Condition, Facts, Finding
from heldout_node.account import MEMORY
from heldout_node.install import PREFIX
from heldout_node.root import free_memory, gpu_reset

_NETWORKED = re.compile(r"nfs|lustre|gpfs|beegfs|fhgfs|ceph|panfs|wekafs")
_OLDEST_SLURM = (22, 5)
_NO_TIME_LIMIT = 65534  # as Slurm prints an unset one
_WIPE_BYTES_A_SECOND = 1 << 30  # assumed; two slow cores reach somewhat more
_HOOK_SECONDS = 90  # for all but the wipe, when the spool is slow

SLURM = Condition(
    "slurm",
    "scontrol show config",
    "Above level simulated, a run is a Slurm job.",
    "Run the check on a login node, with Slurm's commands on PATH.",
    CLUSTER,
)
COMPUTE_NODE = Condition(
    "compute-node",
    "--job",
    "A run happens on a compute node, whose settings may differ from this host's.",
    "Run `heldout site check --job`. If that fails, mend its cause or give a longer --wait.",
    CLUSTER,
)


@dataclass(frozen=True)
class Cluster:
    """Slurm's configuration, and the partition that is checked."""

    config: str  # as `slurm.stable_config` gives it
    partition: PartitionFacts

    def values(self, *names: str) -> list[str]:
        """Return every value that the configuration sets for any of these settings."""
        found = re.findall(rf"^(?:{'|'.join(names)})(?:\[\d+\])? = (.*)$", self.config, re.M)
        return [value for value in found if value != "(null)"]


@dataclass(frozen=True)
class Visit:
    """What came of `--job`."""

    facts: Facts | None = None
    job: Job | None = None
    fault: str = ""
    unshared: bool = False  # the node could not write the file that we made in the spool


def judge(cluster: Cluster, facts: Facts, visit: Visit, of_node: bool) -> Iterator[Finding]:
    """Check the partition, prolog, epilog and spool. `of_node` says that `facts` are a node's."""
    partition = cluster.partition
    yield SLURM.passed(f"version {cluster.values('SLURM_VERSION')[0]}")
    yield Condition(
        "partition",
        "State, Nodes",
        "A job must be able to start there.",
        "Name another with --partition, or set State=UP.",
        CLUSTER,
    ).holds(
        partition.state == "UP" and partition.nodes,
        f"{partition.name} has State={partition.state} Nodes={partition.nodes or ''}",
    )
    yield from (_sharing(partition, visit.job), _preemption(cluster))
    node = facts if of_node else Facts("")
    yield from (_hook(cluster, "Prolog", node), _hook(cluster, "Epilog", node))
    yield from (_release(cluster), _time_limit(cluster, node))
    yield from (_job_container(cluster, visit), _spool(facts, visit))


def _release(cluster: Cluster) -> Finding:
    condition = Condition(
        "slurm-release",
        "SLURM_VERSION",
        "The prolog knows a heldout job by SLURM_JOB_COMMENT, which Slurm gives it from 22.05.",
        "Upgrade Slurm to 22.05 or later.",
        CENTRE,
    )
    version = cluster.values("SLURM_VERSION")[0]
    if not (found := re.match(r"(\d+)\.(\d+)", version)):
        return condition.unknown(f"cannot read the version {version}")
    return condition.holds((int(found[1]), int(found[2])) >= _OLDEST_SLURM, f"version {version}")


def _time_limit(cluster: Cluster, node: Facts) -> Finding:
    # Slurm prints the second name where prolog and epilog have different limits.
    setting = "EpilogTimeout" if cluster.values("EpilogTimeout") else "PrologEpilogTimeout"
    policy, kilobytes = centre.policy_of(node), node.get("memory") or ""
    memory = int(kilobytes) * 1024 if kilobytes.isdecimal() else 0
    memory = memory * (policy.memory_percent if policy else 100) // 100
    needed = _HOOK_SECONDS + math.ceil(memory / _WIPE_BYTES_A_SECOND)
    if centre.chose(node, "gpu_reset"):
        needed += gpu_reset.SECONDS
    if centre.chose(node, "overwrite_free_memory"):
        needed += free_memory.SECONDS
    condition = Condition(
        "epilog-time",
        setting,
        "An epilog that Slurm ends in mid-wipe leaves data in node memory, and drains the node.",
        f"Set {setting} to {needed} or more, or lower the policy's memory_percent.",
        CENTRE,
    )
    limits = [int(value) for value in cluster.values(setting) if value.isdecimal()]
    if not limits or limits[0] >= _NO_TIME_LIMIT:
        return condition.passed("the epilog has no time limit")
    if not memory:
        unseen = replace(condition, fix="See compute-node.")
        return unseen.unknown(f"{setting}={limits[0]}, and no node's memory was seen")
    detail = (
        f"{setting}={limits[0]}; full node memory ({memory / 2**30:.0f} GiB) may take {needed} s"
    )
    return (condition.passed if limits[0] >= needed else condition.advice)(detail)


def _sharing(partition: PartitionFacts, job: Job | None) -> Finding:
    condition = Condition(
        "partition-sharing",
        "OverSubscribe",
        "A job that does not have its node to itself gets no key.",
        "Use a partition with OverSubscribe=EXCLUSIVE or NO.",
        CLUSTER,
    )
    if job and not job.exclusive:
        return condition.failed(f"job {job.id} asked for a whole node, and has {job.sharing}")
    return condition.holds(not partition.forces_sharing, partition.sharing)


def _preemption(cluster: Cluster) -> Finding:
    condition = Condition(
        "preemption",
        "PreemptMode",
        "Suspension puts another job beside the data. Other modes end a run, which is not retried.",
        "Use a partition, and a QOS, with PreemptMode=OFF.",
        CLUSTER,
    )
    mode, overall = cluster.partition.preempt_mode, "".join(cluster.values("PreemptMode"))
    if re.search("SUSPEND|GANG", mode):
        return condition.failed(f"PreemptMode={mode}")
    if "preempt/qos" in cluster.values("PreemptType") and re.search("SUSPEND|GANG", overall):
        return condition.unknown(f"the job's QOS decides, and the cluster has {overall}")
    return (condition.passed if mode == "OFF" else condition.advice)(f"PreemptMode={mode}")


def _hook(cluster: Cluster, name: str, facts: Facts) -> Finding:
    ours, listed = f"{PREFIX}/bin/{name.lower()}", cluster.values(name)
    why = "Root makes node memory and signs the node's state there."
    if name == "Epilog":
        why = "Root wipes node memory there. Slurm skips the epilogs after one that fails."
    fix = f"Set {name}={ours} in slurm.conf, before any other."
    condition = Condition(name.lower(), name, why, fix, CENTRE)
    detail = f"{name}={', '.join(listed)}" if listed else f"slurm.conf has no {name}"
    if name == "Prolog" and (ours in listed or facts.get("marked")):
        return condition.passed(detail)
    if listed and ours not in listed and ours not in facts.lines("lacking"):
        return condition.unknown(f"{detail}, which may or may not run ours")
    return condition.holds(listed[:1] == [ours], detail)


def _job_container(cluster: Cluster, visit: Visit) -> Finding:
    condition = Condition(
        "job-container",
        "JobContainerType",
        "A job with mounts of its own must still see the node memory that root mounts under /run.",
        "Keep /run out of Dirs in job_container.conf.",
        CENTRE,
    )
    plugins = [p for p in cluster.values("JobContainerType", "NamespaceType") if "none" not in p]
    if not plugins:
        return condition.passed("jobs share the node's mounts")
    under = f"under {plugins[0]}"
    if "RunInJob" in "".join(cluster.values("PrologFlags")):
        # Otherwise the job's mounts are copied after the prolog, and so include node memory.
        condition = replace(
            condition,
            setting="PrologFlags=RunInJob, Shared",
            why="With RunInJob, Slurm copies a job's mounts before the prolog mounts node memory.",
            fix="Set Shared=true in job_container.conf or namespace.yaml, or remove RunInJob.",
        )
        if visit.facts is None:
            return condition.unknown(f"{under}, only --job shows whether Shared=true")
        mount = visit.facts.mount("/run") or visit.facts.mount("/")
        if not any(word.startswith("master:") for word in mount):
            return condition.failed(f"{under}, the node's later mounts do not reach a job's /run")
    if visit.facts and not visit.facts.get("marked"):
        return condition.unknown(f"{under}, the job saw no mark of our prolog's in /run")
    return condition.passed(f"{under}, a job sees what the prolog mounts")


def _spool(facts: Facts, visit: Visit) -> Finding:
    condition = Condition(
        "spool",
        "spool",
        "Images, sealed data and messages reach the node as files there.",
        "Give --spool a folder on the shared file system that the submitting account can write.",
        CLUSTER,
    )
    folder, kind = facts.get("spool") or "", facts.get("spool.type") or "an unknown file system"
    if facts.absent("spool"):
        return condition.failed(f"there is no folder {folder}")
    if not facts.get("spool.writable"):
        return condition.failed(f"{facts.get('user')} cannot write {folder}")
    if visit.unshared:
        return condition.failed(f"the compute node cannot write the same {folder} ({kind})")
    if PurePosixPath(folder).is_relative_to(MEMORY):
        return condition.failed(f"{folder} is under {MEMORY}, and a job may have its own")
    if visit.facts:
        return condition.passed(f"the node wrote, and this host read, {folder} ({kind})")
    if _NETWORKED.match(kind):
        return condition.passed(f"{folder} is on {kind}")
    return condition.unknown(f"{folder} is on {kind}; only --job shows whether nodes share it")
