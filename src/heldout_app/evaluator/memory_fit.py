"""Refuses a plan whose files or guest would not fit a node's memory, before it is queued."""

import os

from heldout.config import planfile
from heldout.encoding import size_in_words
from heldout.errors import InputError
from heldout.formats import plan as formats
from heldout_app.home.home import Home


def node_memory(home: Home) -> int | None:
    if home.joined and not home.site.node_memory:
        return None  # this machine's memory says nothing of a node's
    return home.site.node_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_guest(machine: formats.MicroVm, job: int | None, needed: int) -> None:
    if job and needed + machine.memory > job:
        raise InputError(
            f"the guest's memory is {size_in_words(machine.memory)}, its files need "
            f"{size_in_words(needed)}, and the job has {size_in_words(job)}. "
            "Lower microvm.memory, or ask for more with resources.memory."
        )


def check(
    home: Home, resources: formats.Resources, needed: int, sandbox: planfile.Sandbox | None
) -> None:
    if not (node := node_memory(home)):
        return
    asked = resources.memory
    if asked and asked > node:
        raise InputError(
            f"resources.memory is {size_in_words(asked)}, and a node has {size_in_words(node)}. "
            "Ask for less."
        )
    room = node * home.policy.memory_percent // 100
    limit, what = (
        (asked, "resources.memory is") if asked and asked < room else (room, "node memory holds")
    )
    if needed > limit:
        raise InputError(
            f"the images, inputs and data need {size_in_words(needed)} of node memory, and {what} "
            f"{size_in_words(limit)}. Make them smaller, or ask for more."
        )
    if sandbox and needed + sandbox.most_memory > (asked or node):
        raise InputError(
            f"{sandbox.at_once} sandboxes may take {size_in_words(sandbox.most_memory)} beside the "
            f"images, inputs and data, and the job has {size_in_words(asked or node)}. Lower "
            "sandbox.at_once, sandbox.memory or sandbox.disk, or ask for more."
        )
