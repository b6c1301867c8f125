"""The reader on real `scontrol` output, and on edits of it."""

import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkout import CHECKOUT
from heldout import slurm
from heldout.errors import EvidenceError

SAMPLES = CHECKOUT / "tests" / "samples" / "slurm"
RELEASES = ["22.05", "24.11", "26.05"]
# id, partition, whether it had the node to itself, OverSubscribe before 26.05, the words on 26.05
JOBS = {
    "exclusive-flag": ("1", "general", True, "NO", "NO Exclusive=NODE"),
    "exclusive-partition": ("2", "sandbox", True, "NO", "NO Exclusive=NODE"),
    "shared": ("3", "general", False, "OK", "NO Exclusive=NO"),
    "exclusive-user": ("4", "general", False, "USER", "NO Exclusive=USER"),
    "exclusive-flag-on-forced-partition": ("5", "forced", False, "YES", "YES Exclusive=NO"),
    "name-imitates-fields": ("6", "general", False, "OK", "NO Exclusive=NO"),
}
each_release = pytest.mark.parametrize("release", RELEASES)


def sample(release, name):
    return (SAMPLES / release / f"show-{name}.txt").read_text()


def test_no_sample_goes_untested():
    names = ["config", "partition", *(f"job-{job}" for job in JOBS)]
    expected = {SAMPLES / release / f"show-{name}.txt" for release in RELEASES for name in names}
    assert set(SAMPLES.rglob("*.txt")) == expected


@each_release
@pytest.mark.parametrize("job", JOBS)
def test_running_jobs(release, job):
    job_id, partition, exclusive, old_words, new_words = JOBS[job]
    assert slurm.read_job(sample(release, f"job-{job}")) == slurm.JobFacts(
        id=job_id,
        name="x OverSubscribe=NO Exclusive=NODE" if "imitates" in job else "wrap",
        user="u_job",
        uid=1000 if release == "24.11" else 1001,
        state="RUNNING",
        reason="None",
        exit_code="0:0",
        partition=partition,
        node="n1",
        nodes=1,
        exclusive=exclusive,
        sharing="OverSubscribe=" + (new_words if release == "26.05" else old_words),
        requeue=False,
        restarts=0,
    )


@each_release
@pytest.mark.parametrize("node_list", ["(null)", "", " SchedNodeList=n2"])
def test_a_pending_job_has_no_node(release, node_list):
    reason = "ReqNodeNotAvail,_UnavailableNodes:n[1-2]"
    job = slurm.read_job(
        sample(release, "job-shared")
        .replace("RUNNING Reason=None", f"PENDING Reason={reason}")
        .replace(" NodeList=n1\n   BatchHost=n1", f" NodeList={node_list}")
        .replace("NumNodes=1", "NumNodes=1-1")
    )
    assert (job.state, job.reason, job.node, job.nodes) == ("PENDING", reason, None, 1)


@each_release
def test_a_finished_job(release):
    job = slurm.read_job(
        sample(release, "job-shared")
        .replace("RUNNING", "FAILED")
        .replace("ExitCode=0:0", "ExitCode=3:15")
        .replace("Requeue=0 Restarts=0", "Requeue=1 Restarts=2")
    )
    assert (job.state, job.exit_code, job.requeue, job.restarts) == ("FAILED", "3:15", True, 2)


FORGED = sample("26.05", "job-exclusive-partition").replace("RUNNING", "COMPLETED")
imitations = st.lists(
    st.sampled_from([*FORGED.splitlines(), *FORGED.split(), FORGED, " Exclusive=NODE"]).flatmap(
        lambda words: st.sampled_from([words, " " + words, "\n" + words, "\r" + words])
    ),
    max_size=4,
).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.sampled_from(RELEASES),
    st.sampled_from(
        ["JobName", "MCS_label", "Account", "Dependency", "Features", "Network", "WorkDir"]
    ),
    imitations,
)
def test_an_imitation_never_gives_a_false_answer(release, field, words):
    text = sample(release, "job-shared")
    truth = slurm.read_job(text)
    if field == "JobName":
        truth = dataclasses.replace(truth, name=words)
    try:
        job = slurm.read_job(re.sub(rf"{field}=\S*", lambda _: f"{field}={words}", text, count=1))
    except EvidenceError:
        assert "\n" in words
    else:
        assert job.account in (None, words if field == "Account" else None)
        assert dataclasses.replace(job, account=None) == truth


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not Slurm's description"),
        ("slurm_load_jobs error: Invalid job id specified\n", "Invalid job id"),
        (FORGED.replace(" JobName", " ArrayJobId=2 ArrayTaskId=0 JobName"), "one plain job"),
        (FORGED + FORGED, "more than one"),
        (FORGED.partition("Exclusive=")[0], "no OverSubscribe line"),
    ],
    ids=["empty", "error", "array", "two jobs", "cut short"],
)
def test_what_is_not_one_job(text, reason):
    with pytest.raises(EvidenceError, match=reason):
        slurm.read_job(text)


@each_release
def test_partitions(release):
    partitions = slurm.read_partitions(sample(release, "partition"))
    assert {name: (p.default, p.exclusive, p.forces_sharing) for name, p in partitions.items()} == {
        "sandbox": (True, True, False),
        "general": (False, False, False),
        "forced": (False, False, True),
    }
    assert {(p.state, p.nodes, p.max_time, p.preempt_mode) for p in partitions.values()} == {
        ("UP", "n[1-2]", "UNLIMITED", "OFF")
    }


@pytest.mark.parametrize(("word", "whole"), [("TOPO", True), ("MCS", False), ("LATER", False)])
def test_a_job_or_partition_with_a_topology_segment_to_itself_has_whole_nodes(word, whole):
    def edited(name):
        return sample("26.05", name).replace("Exclusive=NODE", f"Exclusive={word}")

    job = slurm.read_job(edited("job-exclusive-flag"))
    assert (job.exclusive, job.sharing) == (whole, f"OverSubscribe=NO Exclusive={word}")
    assert slurm.read_partitions(edited("partition"))["sandbox"].exclusive == whole
    shared = edited("job-exclusive-flag").replace("OverSubscribe=NO", "OverSubscribe=OK")
    assert not slurm.read_job(shared).exclusive


def test_what_is_not_partitions_or_configuration():
    with pytest.raises(EvidenceError, match="no partition"):
        slurm.read_partitions("Partition x not found\n")
    with pytest.raises(EvidenceError, match="lacks 'OverSubscribe'"):
        slurm.read_partitions("PartitionName=x\n")
    with pytest.raises(EvidenceError, match="whole configuration"):
        slurm.stable_config(sample("22.05", "config")[:2000])


@each_release
def test_the_configuration_changes_only_with_its_settings(release):
    text = sample(release, "config")
    stable = slurm.stable_config(text)
    later = re.sub(r"(NEXT_JOB_ID|HASH_VAL)( *= ).*", r"\1\2other", text)
    later = later.replace("2026-12-25", "2027-01-01").replace("is UP", "is DOWN")
    assert slurm.stable_config(later) == stable
    assert "\nEpilog = /srv/cluster/epilog\n" in stable
    assert "\nProlog = /srv/cluster/prolog\n" in stable
    assert stable.count(" =") == text.count(" = ") - 3
    assert slurm.stable_config(text.replace("cluster/epilog", "cluster/other")) != stable
    second = text.replace("EpilogMsgTime", "Epilog[1] = /bin/true\nEpilogMsgTime")
    assert "\nEpilog[1] = /bin/true\n" in slurm.stable_config(second)


@pytest.mark.parametrize(
    ("output", "job_id"),
    [
        ("42\n", "42"),
        ("42;lab\n", "42"),
        ("sbatch: 90 hours left\n42\r\nMaintenance on day 7\n", "42"),
        ("Submitted batch job 42 on cluster lab\n", "42"),
        ("sbatch: error: Socket timed out after 10 s\n", None),
        ("2027\n42\n", None),
        ("", None),
    ],
)
def test_job_ids(output, job_id):
    assert slurm.read_job_id(output) == job_id


def test_finished_states():
    for state in ["COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED by 123"]:
        assert slurm.is_finished(state)
    for state in ["PENDING", "RUNNING", "COMPLETING", "REQUEUED", "SUSPENDED", "FAILED_NEW", ""]:
        assert not slurm.is_finished(state)


@pytest.mark.parametrize("release", RELEASES)
def test_account_qos_and_reservation(release):
    text = sample(release, "job-shared").replace("Account=(null) QOS=(null)", "Account=a QOS=q")
    job = slurm.read_job(text.replace("\n   OverSub", "\n   Reservation=r\n   OverSub"))
    assert (job.account, job.qos, job.reservation) == ("a", "q", "r")
