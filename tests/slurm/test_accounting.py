"""Slurm with a real slurmdbd and MariaDB: forgotten jobs, the policy's lists, and two clusters."""

import json
import tomllib

import pytest
import tomli_w

from courier_lab_rig import STOP_CONTROLLER, Centre
from heldout_control.scheduler.base import Ending
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_simulate.lab import layout
from no_key_rig import Bench, assert_ended
from rig import Lab, until
from scheduler_rig import InLab, connect, let_go, reach, submit

ACCOUNTS = f"""
sacctmgr -i add qos fast,slow
sacctmgr -i add account paid,unpaid
sacctmgr -i add user {layout.JOB_ACCOUNT} account=paid,unpaid qos=normal,fast,slow
"""
# A second controller, which the login node's commands ask unless they name a cluster.
FRONT = "/run/lab/front.conf"
START_FRONT = f"""
mkdir /run/lab/front
sed -E '/^(Include|ClusterName|StateSaveLocation|Slurmctld(Pid|Log)File|NodeName)/d' \
    /etc/slurm/slurm.conf >{FRONT}
cat >>{FRONT} <<END
ClusterName=front
SlurmctldPort=6827
StateSaveLocation=/run/lab/front
SlurmctldPidFile=/run/lab/front/pid
SlurmctldLogFile=/run/lab/log/front.log
NodeName=absent NodeAddr={layout.LOGIN_ADDRESS} Port=6828 State=DOWN
END
SLURM_CONF={FRONT} slurmctld
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("accounting"), "--accounting") as lab:
        until(lambda: "6817" in lab.sh("sacctmgr --noheader show cluster"))
        lab.sh(ACCOUNTS)
        yield lab


@pytest.fixture
def bench(tmp_path, lab):
    site = lab.path("/run/lab/site.toml")
    before = site.read_text()
    yield Bench(tmp_path, lab)
    site.write_text(before)


def await_accounted(lab, job):
    """A job that ends before slurmdbd hears of its start is kept without its name."""
    until(lambda: lab.sh(f"sacct -XnP -j {job.id} -o State") == "RUNNING")


def forget(lab, job):
    """Restart the controller with no state, which also starts its job ids again."""
    until(lambda: lab.sh(f"sacct -Xn -j {job.id} -o End") not in ("", "Unknown"))
    until(lambda: not lab.sh("squeue --noheader"))
    lab.sh(f"{STOP_CONTROLLER}; rm {layout.SLURM_STATE}/controller/job_state*; slurmctld -c")
    until(lambda: "Invalid job id" in lab.attempt(f"scontrol show job {job.id}").stderr)


def test_an_older_job_of_the_same_id_does_not_pass_for_ours(lab):
    """First, so that both jobs are the first of their controller."""
    scheduler = connect(SlurmCommands, lab)
    older = submit(scheduler)
    await_accounted(lab, reach(scheduler, older, "RUNNING"))
    let_go(lab, older, 7)
    job = reach(scheduler, older, "FAILED")
    forget(lab, job)
    ours = submit(scheduler)
    assert reach(scheduler, ours, "RUNNING").id == job.id
    await_accounted(lab, job)
    assert scheduler.recall(job.id, ours) is None
    scheduler.cancel(ours)
    assert until(lambda: scheduler.recall(job.id, ours)).state == "CANCELLED"
    assert scheduler.recall(job.id, older) == Ending("FAILED", "7:0")
    assert scheduler.recall(job.id, "0" * 32) is None


def test_the_record_of_a_forgotten_job_has_its_end_from_the_accounts(tmp_path, lab):
    centre = Centre(tmp_path, lab)
    with centre.courier():
        centre.submit()
        centre.await_harness()
    await_accounted(lab, centre.job)
    centre.let_go()
    forget(lab, centre.job)
    assert centre.heldout("courier", "--until-idle").returncode == 0
    assert centre.ending() == ("succeeded", None, "COMPLETED", True)
    # Slurm 22.05 may skip the prolog for an id that the node has just seen, so use those up.
    for _ in range(int(centre.job.id)):
        lab.sh("scancel $(sbatch --parsable --hold --wrap true)", user=layout.JOB_ACCOUNT)


@pytest.fixture
def listing(lab):
    """The policy lists one account, QOS and reservation; Slurm has one more of each."""
    policy = lab.path("/etc/heldout/policy.toml").read_text()
    lists = {"accounts": ["paid"], "qos": ["fast"], "reservations": ["ours"]}

    def install(text):
        lab.path("/run/lab/policy.toml").write_text(text)
        for node in (None, *layout.NODES):
            lab.sh("cp /run/lab/policy.toml /etc/heldout/policy.toml", node)

    install(tomli_w.dumps(tomllib.loads(policy) | lists))
    for name, node in (("ours", "n1"), ("theirs", "n2")):
        lab.sh(f"""scontrol create reservation ReservationName={name} Nodes={node} \
            Users={layout.JOB_ACCOUNT} StartTime=now Duration=60 Flags=IGNORE_JOBS""")
    yield
    until(lambda: not lab.sh("squeue --noheader"))
    lab.sh("scontrol delete ReservationName=ours; scontrol delete ReservationName=theirs")
    install(policy)


@pytest.mark.parametrize(
    "odd", [{}, {"account": "unpaid"}, {"qos": "slow"}, {"reservation": "theirs"}], ids=json.dumps
)
def test_the_policy_admits_what_it_lists_and_nothing_else(bench, listing, odd):
    chosen = {"account": "paid", "qos": "fast", "reservation": "ours"} | odd
    options = [f"--{name}={value}" for name, value in chosen.items()]
    bench.edit_site(lambda site: site["slurm"].update(options=options))
    ran = bench.run(bench.echo())
    assert {name: ran.record["job"][name] for name in chosen} == chosen
    if odd:
        assert_ended(bench, ran, "refused", "site-policy")
    else:
        assert (ran.ending, bench.verify(ran.bundle)[0]) == ((0, "succeeded", None), 0)


def test_every_command_asks_the_named_cluster(bench, lab, monkeypatch):
    lab.sh(START_FRONT)
    until(lambda: "6827" in lab.sh("sacctmgr --noheader show cluster front"))
    front, replies = f"SLURM_CONF={FRONT}", []
    run = InLab.run
    monkeypatch.setattr(InLab, "run", lambda *a: replies.append(run(*a)) or replies[-1])
    scheduler = connect(SlurmCommands, lab, front, cluster="lab")
    nonce = submit(scheduler)
    job = reach(scheduler, nonce, "RUNNING")
    assert replies[0].stdout == f"{job.id};lab\n"
    assert connect(SlurmCommands, lab, front).observe([nonce]) == {}
    scheduler.cancel(nonce)
    reach(scheduler, nonce, "CANCELLED")
    assert until(lambda: scheduler.recall(job.id, nonce)).state == "CANCELLED"
    assert b"ClusterName = lab\n" in scheduler.configuration()

    monkeypatch.setenv("SLURM_CONF", FRONT)
    bench.edit_site(lambda site: site["slurm"].update(cluster="lab"))
    ran = bench.run(bench.echo())
    assert (ran.ending, bench.verify(ran.bundle)[0]) == ((0, "succeeded", None), 0)
