"""The entry points: a centre's hooks, `job` and `runner`, a plain `account`, and a node's set-up.

Each imports only what it needs, so that root loads as little as it can.
"""

import gc
import os
import re
import sys
from pathlib import Path

from heldout import spool
from heldout.errors import HeldoutError, InputError
from heldout_node.settings import CONFIG, STATE, JobFolder, Node, read_policy


def _prolog() -> int:
    from heldout_node.root import orphans
    from heldout_node.root.prolog import prolog

    job = os.environ
    nonce = job.get("SLURM_JOB_COMMENT", "").removeprefix(spool.COMMENT_PREFIX)
    try:
        policy = read_policy(CONFIG)[1]
        ours = job["SLURM_JOB_USER"] in policy["users"]
        ours &= job["SLURM_JOB_PARTITION"] in policy["partitions"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        print(f"heldout: cannot read {CONFIG}/policy.toml: {error!r}", file=sys.stderr)
        return 0
    if ours and re.fullmatch(r"[0-9a-f]{32}", nonce):
        uid, gid = int(job["SLURM_JOB_UID"]), int(job["SLURM_JOB_GID"])
        orphans.drop_stale_markers(STATE, CONFIG)
        prolog(Node.installed(), job["SLURM_JOB_ID"], nonce, uid, gid, orphans.jobs_with_steps())
    return 0


def _sweep() -> int:
    from heldout_node.root import orphans

    orphans.wipe_ended_runs(STATE, CONFIG, os.environ.get("SLURM_JOB_ID"))  # a timer has none
    return 0


def _deliver() -> int:
    from heldout_node.root import deliver

    deliver.send_kept(STATE)
    return 0


def _epilog() -> int:
    from heldout_node.root.epilog import epilog

    if not epilog(JobFolder(STATE, os.environ["SLURM_JOB_ID"]), CONFIG):
        raise InputError(
            "node memory is not wiped, or the GPUs not reset; "
            "see 'A drained node' in the centre's guide"
        )
    return 0


def _job(nonce: str) -> int:
    import signal
    import subprocess

    from heldout_node import spool_pipe

    policy = read_policy(CONFIG)[1]
    runner = [f"{Path(__file__).parents[2]}/bin/runner", os.environ["SLURM_JOB_ID"]]
    command = ["/usr/bin/sudo", "-n", "-u", policy["runner"], *runner]
    # The runner gets the signal too, and needs us to carry its last statement.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={}) as sudo:
        assert sudo.stdin and sudo.stdout
        spool_pipe.serve(Path(policy["spool"]), nonce, sudo.stdout, sudo.stdin)
    return sudo.returncode


def _runner(job_id: str) -> int:
    from heldout_node.runner import caller, cgroups, userns
    from heldout_node.runner.apptainer import Apptainer
    from heldout_node.runner.run import run

    node = Node.installed()
    job_cgroup = cgroups.of(caller.check(node.job(job_id)))
    accounts = userns.enter(node.accounts)
    runtime = Apptainer(read_policy(CONFIG)[1]["apptainer"])
    pipe = sys.stdin.buffer, sys.stdout.buffer
    return run(node.job(job_id), CONFIG, accounts, runtime, *pipe, job_cgroup)


def main() -> None:
    """Run the entry point that the arguments name, and exit with its status."""
    os.umask(0o022)
    gc.set_threshold(50_000)  # collections are a tenth of the time that the imports take
    try:
        match sys.argv[1:]:
            case ["prolog"]:
                sys.exit(_prolog())
            case ["epilog"]:
                sys.exit(_epilog())
            case ["sweep"]:
                sys.exit(_sweep())
            case ["deliver"]:
                sys.exit(_deliver())
            case ["install" | "uninstall" | "enrol" | "verify", *_]:
                from heldout_node.setup import command

                sys.exit(command.main(sys.argv[1:]))
            case ["job", nonce]:
                sys.exit(_job(nonce))
            case ["account", folder, nonce]:
                from heldout_node import account

                sys.exit(account.job(Path(folder), nonce))
            case ["runner", job_id]:
                sys.exit(_runner(job_id))
        raise InputError("usage: node install | uninstall | enrol | verify, each with --help")
    except (HeldoutError, OSError) as error:
        sys.exit(f"heldout: {error}")


if __name__ == "__main__":
    main()
