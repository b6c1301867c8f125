"""The lab's fixed names, addresses and paths, as seen inside it."""

from pathlib import Path

from heldout_node.install import PREFIX

SITE = "lab"
LOGIN = "login"
# This range is reserved for documentation, and the lab has no route out of it.
LOGIN_ADDRESS = "192.0.2.1"
NODES = {"n1": "192.0.2.11", "n2": "192.0.2.12"}
MACHINE_NODE = "n1"  # with --machine, the only one
MACHINE_MEMORY = 1 << 30

PROBE_NAME = "probe.lab.test"
PROBE_TCP_PORT = 7443
PROBE_UDP_PORT = 7053

JOB_ACCOUNT = "heldout-job"
RUNNER_ACCOUNT = "heldout-run"
BYSTANDER = "other"
PARTIES = ("provider", "evaluator", "operator", "auditor")
SSH_HOST = "centre"  # in the parties' SSH configuration

SHARED = Path("/run/lab")
BIN = SHARED / "bin"
PYTHON = SHARED / "python"  # one that every account can run
LOG = SHARED / "log"
PIDS = SHARED / "pids"
SPOOL = SHARED / "spool"
SLURM_STATE = SHARED / "slurm"

APPTAINER = Path("/usr/bin/apptainer")
APPTAINER_PREFIX = Path("/usr/local/lib/apptainer")
CONFIG = Path("/etc/heldout")
MACHINE = Path("/run/machine")
MUNGE = Path("/run/munge")
SLURM_CONFIG = Path("/etc/slurm")
TPM = Path("/run/tpm")  # on a node, with --tpm
SUDOERS = Path("/etc/sudoers.d")

# Whatever the host has in these folders is out of sight in the lab.
REPLACED = (APPTAINER_PREFIX, CONFIG, MUNGE, PREFIX, SHARED, SLURM_CONFIG, SUDOERS)
