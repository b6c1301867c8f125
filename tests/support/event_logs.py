"""Event logs as firmware writes them, made from a list of what was measured."""

import hashlib
import struct

NO_ACTION, SEPARATOR, TAG, VERSION, APPLICATION = 3, 4, 6, 8, 0x80000003
BANKS = {"sha1": 0x04, "sha256": 0x0B}


def boot(firmware=b"1.0", kernel=b"6.1", initrd=b"root", command_line=b"quiet", serial=b"7"):
    """Register, type, description and measured bytes, for a kernel that UEFI starts directly."""
    return [
        (0, VERSION, b"version", firmware),
        (1, TAG, b"serial number", serial),
        *((register, SEPARATOR, bytes(4), bytes(4)) for register in range(8)),
        (4, APPLICATION, b"a device's path", kernel),
        (9, TAG, b"LOADED_IMAGE::LoadOptions", command_line),
        (9, TAG, b"Linux initrd", initrd),
    ]


def header(sizes=None):
    sizes = sizes or [(number, hashlib.new(bank).digest_size) for bank, number in BANKS.items()]
    listed = b"".join(struct.pack("<HH", *pair) for pair in sizes)
    data = b"Spec ID Event03\0" + struct.pack("<I4BI", 0, 0, 2, 0, 2, len(sizes)) + listed + b"\0"
    return struct.pack("<II20sI", 0, NO_ACTION, b"", len(data)) + data


def event(register, kind, data, measured):
    digests = b"".join(
        struct.pack("<H", number) + hashlib.new(bank, measured).digest()
        for bank, number in BANKS.items()
    )
    return struct.pack("<III", register, kind, len(BANKS)) + digests + sized(data)


def sized(data):
    return struct.pack("<I", len(data)) + data


def log_of(events):
    return header() + b"".join(event(*each) for each in events)


def older_log_of(events):
    """In the form that has SHA-1 alone."""
    return b"".join(
        struct.pack("<II", register, kind) + hashlib.sha1(measured).digest() + sized(data)
        for register, kind, data, measured in events
    )
