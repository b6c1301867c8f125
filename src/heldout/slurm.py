"""Facts from the text that Slurm's commands print (tested on 22.05, 24.11 and 26.05).

Slurm quotes nothing, so a job's name, comment or paths can imitate any field, or whole lines. They
cannot remove the true line, though. So we read only lines that Slurm always prints, only from their
start, and only if there is exactly one: an imitation is then either ignored or refused.
"""

import re
from dataclasses import dataclass

from heldout.errors import EvidenceError

TERMINAL_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)

# TOPO also keeps other jobs off the node's switch or block.
_WHOLE_NODE = ("NODE", "TOPO")
_INDENT = "\n   "
_NUMBER = "([0-9]{1,10})"
_VOLATILE = re.compile(
    r"Configuration data as of |(BOOT_TIME|NEXT_JOB_ID|HASH_VAL) *=|Slurmctld\(.*\) at |\*\*"
)
_SUBMITTED = re.compile(rf"{_NUMBER}(?:;\S+)?|Submitted batch job {_NUMBER}(?: on cluster \S+)?")


@dataclass(frozen=True)
class JobFacts:
    id: str
    name: str
    user: str
    uid: int
    state: str
    reason: str
    exit_code: str  # "STATUS:SIGNAL"
    partition: str
    node: str | None  # Slurm's node list; None until the job has one
    nodes: int  # for a pending job, the least that it asks for
    exclusive: bool
    sharing: str  # the words that `exclusive` was read from
    requeue: bool
    restarts: int
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None


@dataclass(frozen=True)
class PartitionFacts:
    name: str
    default: bool
    state: str
    nodes: str | None
    max_time: str
    preempt_mode: str
    exclusive: bool  # every job here gets whole nodes
    forces_sharing: bool  # `--exclusive` does not keep other jobs off the node
    sharing: str


def is_finished(state: str) -> bool:
    """Whether a job in this state will never run again. An unknown state is not finished."""
    return state in TERMINAL_STATES or bool(re.fullmatch(r"CANCELLED( by [0-9]+|\+)", state))


def read_job_id(sbatch_output: str) -> str | None:
    """The job id among a site's notices, or None if there is none or more than one candidate."""
    matches = (_SUBMITTED.fullmatch(line.strip()) for line in sbatch_output.split("\n"))
    ids = {match[1] or match[2] for match in matches if match}
    return ids.pop() if len(ids) == 1 else None


def read_job(text: str) -> JobFacts:
    """Read `scontrol show job ID` for one plain job: no array, no heterogeneous job."""
    head = re.match(rf"JobId={_NUMBER} JobName=(.*?){_INDENT}UserId=", text, re.DOTALL)
    if head is None:
        raise EvidenceError(f"this is not Slurm's description of one plain job: {text[:80]!r}")
    user = _line(text, "UserId", rf"(.+?)\({_NUMBER}\) GroupId=")
    state = _line(text, "JobState", r"(\S+) Reason=(.*?) Dependency=")
    runs = _line(text, "Requeue", rf"([01]) Restarts={_NUMBER} .*?\bExitCode=([0-9]+:[0-9]+)\s")
    sharing = _line(text, "OverSubscribe", r"(\S+)(?: Exclusive=(\S+))? Contiguous=")
    # Without accounting an account is free text. Unless the whole line is plain, both are unknown.
    plain = rf"Priority=\S+ Nice=\S+ Account=(\S+) QOS=(\S+)(?: WCKey=\S*)?{_INDENT}JobState="
    billed = re.search(_INDENT + plain, text) if text.count(f"{_INDENT}Priority=") == 1 else None
    # Printed only if there is one. An imitation can add a reservation, but never hide it.
    reserved = f"{_INDENT}Reservation=" in text and _line(text, "Reservation", r"(\S+)")
    return JobFacts(
        id=head[1],
        name=head[2],
        user=user[1],
        uid=int(user[2]),
        state=state[1],
        reason=state[2],
        exit_code=runs[3],
        partition=_line(text, "Partition", r"(\S+) AllocNode:Sid=")[1],
        node=_unless_null(_line(text, "NodeList", r"(\S*)\s")[1]),
        nodes=int(_line(text, "NumNodes", rf"{_NUMBER}(?:-[0-9]+)? NumCPUs=")[1]),
        # Where Slurm prints Exclusive, a shared job says OverSubscribe=NO too.
        exclusive=sharing[1] == "NO" and sharing[2] in (None, *_WHOLE_NODE),
        sharing=_sharing_words(sharing[1], sharing[2]),
        requeue=runs[1] == "1",
        restarts=int(runs[2]),
        account=_unless_null(billed[1]) if billed else None,
        qos=_unless_null(billed[2]) if billed else None,
        reservation=reserved[1] if reserved else None,
    )


def read_partitions(text: str) -> dict[str, PartitionFacts]:
    """Read `scontrol show partition`, by name. Only the centre's administrators word this text."""
    blocks = re.split(r"^(?=PartitionName=)", text, flags=re.MULTILINE)[1:]
    if not blocks:
        raise EvidenceError(f"Slurm listed no partition: {text[:80]!r}")
    try:
        return {partition.name: partition for partition in map(_read_partition, blocks)}
    except KeyError as missing:
        raise EvidenceError(f"Slurm's description of a partition lacks {missing}") from None


def stable_config(text: str) -> str:
    """`scontrol show config` in a form that changes only when the configuration does."""
    lines = []
    for line in map(str.strip, text.split("\n")):
        if line and not _VOLATILE.match(line):
            key, equals, value = line.partition("=")
            # Newer releases print a lone Epilog as Epilog[0].
            lines.append(f"{key.strip().removesuffix('[0]')} {equals} {value.strip()}".rstrip())
    if not any(line.startswith("SLURM_VERSION = ") for line in lines):
        raise EvidenceError(f"this is not Slurm's whole configuration: {text[:80]!r}")
    return "\n".join(lines) + "\n"


def _line(text: str, key: str, rest: str) -> re.Match[str]:
    """Match the one line that starts with `key`."""
    start = f"{_INDENT}{key}="
    if text.count(start) > 1:
        raise EvidenceError(
            f"Slurm's description of the job has more than one {key} line:"
            " it covers several jobs, or a name, comment or path imitates that line"
        )
    match = re.search(start + rest, text)
    if match is None:
        raise EvidenceError(f"Slurm's description of the job has no {key} line that we can read")
    return match


def _read_partition(block: str) -> PartitionFacts:
    fields = dict(re.findall(r"([^\s=]+)=(\S*)", block))
    oversubscribe, exclusive = fields["OverSubscribe"], fields.get("Exclusive")
    return PartitionFacts(
        name=fields["PartitionName"],
        default=fields["Default"] == "YES",
        state=fields["State"],
        nodes=_unless_null(fields["Nodes"]),
        max_time=fields["MaxTime"],
        preempt_mode=fields["PreemptMode"],
        exclusive=oversubscribe == "EXCLUSIVE"
        or (oversubscribe == "NO" and exclusive in _WHOLE_NODE),
        forces_sharing=oversubscribe.startswith("FORCE"),
        sharing=_sharing_words(oversubscribe, exclusive),
    )


def _sharing_words(oversubscribe: str, exclusive: str | None) -> str:
    return f"OverSubscribe={oversubscribe}" + (f" Exclusive={exclusive}" if exclusive else "")


def _unless_null(value: str) -> str | None:
    return None if value in ("", "(null)") else value
