"""node-policy.toml: the centre's choices that the node itself enforces.

It lies beside policy.toml, which goes into bundles and so can gain no key.
"""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from heldout import network_switches
from heldout.config import config_files
from heldout.errors import InputError, ReasonError
from heldout.formats.base import Format, Version
from heldout.formats.plan import Argument, Folder, Plan

FILE = "node-policy.toml"


def _absolute(command: list[str]) -> list[str]:
    if command and not command[0].startswith("/"):
        raise ValueError('should start with an absolute path, as in ["/usr/bin/nvidia-smi", "-r"]')
    return command


Tcti = Annotated[str, Field(pattern=r"^(device|swtpm|mssim|tabrmd)(:[A-Za-z0-9_/.=,-]{1,200})?$")]
Command = Annotated[list[Argument], AfterValidator(_absolute)]


class NodePolicy(Format):
    """A switch that is None has not been chosen, and allows."""

    version: Version = 1
    node_network: bool | None = None  # may a harness use the node's own network?
    allow_lists: bool | None = None  # may it reach listed hosts through the runner's proxy?
    gpu_reset: Command = []  # what root runs after a run that had GPUs
    overwrite_free_memory: bool = False  # does the epilog do so after each run?
    tpm: Tcti | None = None  # with it, enrolment uses this TPM
    microvm_tools: Folder | None = None  # without them, the node runs no microVM
    microvm_kvm: bool | None = None  # may a microVM use /dev/kvm?
    microvm_emulation: bool = False  # may it run without?


def read(config: Path) -> NodePolicy:
    """Read the file in the node's config folder. Without one, the defaults hold.

    Raises ReasonError if it is there and unusable, since it may have forbidden something.
    """
    try:
        os.lstat(config / FILE)
        fields = config_files.read_toml(config / FILE, "node policy")
        # A file that lost its content has no version.
        return config_files.validate(NodePolicy, {"version": None} | fields, FILE)
    except FileNotFoundError:
        return NodePolicy()
    except (InputError, OSError):
        raise ReasonError(
            "site-policy", f"the node's {FILE} is damaged; the centre must install it again"
        ) from None


def check_plan(policy: NodePolicy, plan: Plan) -> None:
    """Raises ReasonError if the plan needs a network that the centre has switched off."""
    network_switches.check(plan, node_network=policy.node_network, allow_lists=policy.allow_lists)
