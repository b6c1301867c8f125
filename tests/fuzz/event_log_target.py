"""Fuzz target for the event log's parser, its replay and the reference values."""

import hashlib

import event_logs
from heldout.errors import EvidenceError
from heldout.tpm import boot_values, event_log

MAX_INPUT = 4096
WORDS = [b"Spec ID Event03\0", b"StartupLocality\0", b"\3\0\0\0", b"\x0b\0", b"\xff" * 4, b"initr"]


def check(data):
    """Whether the log gives reference values. Any exception but a refusal is a finding."""
    try:
        events = event_log.parse(data)
        values, registers = boot_values.of(events), event_log.replay(events)
    except EvidenceError:
        return False
    assert sum(16 + len(event.data) for event in events) <= len(data), "it read bytes twice"
    assert values.keys() == {*boot_values.PARTS, "registers"}
    assert set(boot_values.unmeasured(events)) <= set(boot_values.PARTS)
    for number in range(1, event_log.REGISTERS):  # the first may start from a locality
        value = bytes(32)
        for event in events:
            if event.register == number and event.type != event_logs.NO_ACTION:
                value = hashlib.sha256(value + event.digests["sha256"]).digest()
        assert registers[number] == value
    return True


def seeds():
    """Each input, and whether it is accepted."""
    boot = event_logs.boot()
    locality = (0, event_logs.NO_ACTION, b"StartupLocality\0\3", b"")
    yield event_logs.log_of(boot), True
    yield event_logs.log_of([locality, *boot, (4, event_logs.NO_ACTION, b"", b"")]), True
    yield event_logs.log_of(boot)[:-1], False
    yield event_logs.older_log_of(boot), False
