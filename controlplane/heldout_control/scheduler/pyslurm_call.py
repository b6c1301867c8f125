"""One call to pyslurm: reads [NAME, ARGUMENT...] and prints a result or an error, as JSON.

A program, not a module. It imports nothing of ours, since it may run under the centre's Python.
"""

import json
import os
import sys
import tempfile
from typing import Any

import pyslurm  # type: ignore[import-not-found]


def version() -> Any:
    return pyslurm.__version__


def submit(description: Any, script: str, whole_memory: bool) -> None:
    """Submit a job. With `whole_memory`, one that names no size asks for a whole node's."""
    if whole_memory and not description["memory_per_node"]:
        # pyslurm takes 0 for "not set", so ask for as much as every node can give.
        nodes = pyslurm.Nodes.load().values()
        sizes = [
            (node.real_memory or 0) - (node.memory_reserved_for_system or 0)
            for node in nodes
            if description["partitions"] in node.partitions
        ]
        description["memory_per_node"] = min(sizes, default=None)
    # Given as text, a script is first tried as a path, which fails if it is long.
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(script)
        file.flush()
        pyslurm.JobSubmitDescription(script=file.name, **description).submit()


def _mine() -> Any:
    return [job for job in pyslurm.Jobs.load().values() if job.user_id == os.getuid()]


def listing() -> Any:
    """List this account's jobs, each as id, state, name and reason."""
    return [[str(job.id), job.state, job.name or "", job.state_reason or "None"] for job in _mine()]


def describe(job_id: int) -> Any:
    """Return the details of one job."""
    job = pyslurm.Job.load(job_id)
    return {
        "id": str(job.id),
        "name": job.name,
        "state": job.state,
        "exit_code": f"{job.exit_code or 0}:{job.exit_code_signal or 0}",
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "reservation": job.reservation,
        "node": job.allocated_nodes or None,
        "sharing": job.resource_sharing,
    }


def cancel(name: str) -> None:
    """Cancel this account's jobs of this name."""
    for job in _mine():
        if job.name == name:
            job.cancel()


if __name__ == "__main__":
    name, *arguments = json.load(sys.stdin)
    calls: Any = {call.__name__: call for call in (version, submit, listing, describe, cancel)}
    try:
        print(json.dumps({"result": calls[name](*arguments)}))
    except pyslurm.RPCError as error:
        print(json.dumps({"error": str(error)}))
