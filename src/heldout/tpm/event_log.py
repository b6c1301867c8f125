"""Parses and replays the log in which firmware lists what it measured into a TPM's registers.

The format is that of the TCG PC Client Platform Firmware Profile. A log may have MAX_BYTES,
MAX_EVENTS, and digests of MAX_BANKS algorithms. The work is linear in its size.

A quote vouches only for each register's digests and their order. An event's type and data are
whatever the log's sender says.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from heldout.errors import EvidenceError
from heldout.formats.attestation import MAX_LOG_BYTES as MAX_BYTES
from heldout.tpm.reader import Reader

MAX_EVENTS = 4096
MAX_BANKS = 8
REGISTERS = 24

_NO_ACTION = 3  # the type of an event that extends no register
_BANKS = {0x04: "sha1", 0x0B: "sha256", 0x0C: "sha384", 0x0D: "sha512"}
_SEVERAL_BANKS = b"Spec ID Event03\0"
_LOCALITY = b"StartupLocality\0"


@dataclass(frozen=True, slots=True)
class Event:
    register: int
    type: int
    digests: dict[str, bytes]  # by bank, such as "sha256"
    data: bytes

    @property
    def extends(self) -> bool:
        return self.type != _NO_ACTION


def parse(log: bytes) -> list[Event]:
    """Raises EvidenceError for a log that is malformed, or past a limit."""
    reader = Reader(log, "the event log", "little")
    if len(log) > MAX_BYTES:
        raise reader.fault(f"it has more than {MAX_BYTES} bytes")
    events = [_event(reader, None)]
    several = not events[0].extends and events[0].data.startswith(_SEVERAL_BANKS)
    sizes = _digest_sizes(events[0].data) if several else None
    while reader.left:
        if len(events) == MAX_EVENTS:
            raise reader.fault(f"it has more than {MAX_EVENTS} events")
        events.append(_event(reader, sizes))
    return events


def _digest_sizes(header: bytes) -> dict[int, int]:
    reader = Reader(header, "the event log's header", "little")
    reader.take(len(_SEVERAL_BANKS) + 8)  # then the platform's class, and the format's version
    count = reader.number(4)
    if not 1 <= count <= MAX_BANKS:
        raise reader.fault(f"it names {count} algorithms, and may name 1 to {MAX_BANKS}")
    sizes = {reader.number(2): reader.number(2) for _ in range(count)}
    if len(sizes) != count:
        raise reader.fault("it names an algorithm twice")
    for algorithm, bank in _BANKS.items():
        if sizes.get(algorithm) not in (None, hashlib.new(bank).digest_size):
            raise reader.fault(f"it misstates the size of {bank}")
    return sizes


def _event(reader: Reader, sizes: dict[int, int] | None) -> Event:
    """With no `sizes`, it is in the older form, which has SHA-1 alone."""
    register, kind = reader.number(4), reader.number(4)
    if kind != _NO_ACTION and register >= REGISTERS:
        raise reader.fault(f"no TPM has the register {register}")
    digests = _digests(reader, sizes) if sizes else {"sha1": reader.take(20)}
    return Event(register, kind, digests, reader.sized(4))


def _digests(reader: Reader, sizes: dict[int, int]) -> dict[str, bytes]:
    found: dict[int, bytes] = {}
    for _ in range(reader.number(4)):  # a repeat ends this within MAX_BANKS turns
        algorithm = reader.number(2)
        if algorithm not in sizes or algorithm in found:
            raise reader.fault("an event repeats an algorithm, or uses one that the header lacks")
        found[algorithm] = reader.take(sizes[algorithm])
    return {bank: found[algorithm] for algorithm, bank in _BANKS.items() if algorithm in found}


def replay(events: Sequence[Event], bank: str = "sha256") -> list[bytes]:
    """What each register holds after the events, if it started at zero.

    Raises EvidenceError if an event has no digest for this bank.
    """
    registers = [bytes(hashlib.new(bank).digest_size)] * REGISTERS
    started = False
    for event in events:
        if event.extends:
            if bank not in event.digests:
                raise EvidenceError(f"the event log lacks {bank} digests; turn that bank on")
            extended = registers[event.register] + event.digests[bank]
            registers[event.register] = hashlib.new(bank, extended).digest()
            started |= event.register == 0
        elif not started and event.register == 0 and event.data[:-1] == _LOCALITY:
            registers[0] = registers[0][:-1] + event.data[-1:]
    return registers
