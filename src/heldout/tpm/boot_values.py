"""Sums an event log up in a few digests, which a trust file holds as reference values.

Only the registers of code and of what it was told are used. The others hold serial numbers, boot
orders and partition tables, which differ between nodes of one kind.

An event's type and data decide which part it counts towards, and no quote covers them. So every
event of those registers counts towards some part, and `registers` covers them all, in order.
"""

from collections.abc import Sequence

from heldout.encoding import sha256
from heldout.tpm import event_log
from heldout.tpm.event_log import Event

USED = (0, 2, 4, 8, 9)
PARTS = ("firmware", "kernel", "initrd", "command_line")
_PROGRAMS = (0x0D, 0x80000003)  # the types of a loaded boot program, under BIOS and under UEFI
_KERNELS_ARGUMENTS = (b"LOADED_IMAGE::LoadOptions", b"kernel_cmdline")  # by Linux, and by GRUB


def of(events: Sequence[Event]) -> dict[str, str]:
    """A digest for each of PARTS, and `registers`. Raises EvidenceError."""
    replayed = event_log.replay(events)
    parts: dict[str, list[bytes]] = {part: [] for part in PARTS}
    for event in sorted(_used(events), key=lambda event: event.register):
        parts[_part(event)].append(bytes([event.register]) + event.digests["sha256"])
    parts["registers"] = [replayed[register] for register in USED]
    return {name: sha256(b"".join(digests)) for name, digests in parts.items()}


def unmeasured(events: Sequence[Event]) -> list[str]:
    """The parts of which the log says nothing, so that a change to them would not show."""
    used = _used(events)
    found = {_part(event) for event in used} - {"command_line"}
    if any(words in event.data for event in used for words in _KERNELS_ARGUMENTS):
        found.add("command_line")
    return [part for part in PARTS if part not in found]


def in_words(parts: Sequence[str]) -> str:
    return " and ".join(f"the {part.replace('_', ' ')}" for part in parts)


def _used(events: Sequence[Event]) -> list[Event]:
    return [event for event in events if event.extends and event.register in USED]


def _part(event: Event) -> str:
    """Boot loaders count with the kernel, and their settings with the command line."""
    if event.register == 4 and event.type in _PROGRAMS:
        return "kernel"
    if event.register <= 4:
        return "firmware"
    if event.register == 9 and b"initr" in event.data:
        return "initrd"
    if event.register == 9 and any(word in event.data for word in (b"vmlinu", b".mod", b".efi")):
        return "kernel"
    return "command_line"
