"""The event log's parser, its limits, and the reference values that come of a log."""

import hashlib
import struct
import tomllib

import pytest
from click.testing import CliRunner

from event_logs import NO_ACTION, boot, event, header, log_of, older_log_of
from heldout.errors import EvidenceError, InputError
from heldout.formats.trust import Trust
from heldout.tpm import boot_values, event_log
from heldout_cli.main import cli

ONE = event(4, 5, b"data", b"measured")


def extended(start, measured):
    return hashlib.sha256(start + hashlib.sha256(measured).digest()).digest()


def test_a_replay_extends_each_register_from_its_start():
    events = [(0, NO_ACTION, b"StartupLocality\0\3", b""), (0, 8, b"", b"a"), (4, 5, b"", b"b")]
    late = (0, NO_ACTION, b"StartupLocality\0\4", b"")
    registers = event_log.replay(event_log.parse(log_of([*events, late, (4, 5, b"", b"c")])))
    assert registers[0] == extended(bytes(31) + b"\3", b"a")
    assert registers[4] == extended(extended(bytes(32), b"b"), b"c")
    assert set(registers[5:]) == {bytes(32)}


def test_both_forms_give_the_same_sha1_registers():
    newer, older = (event_log.parse(make(boot())) for make in (log_of, older_log_of))
    assert event_log.replay(newer, "sha1") == event_log.replay(older, "sha1")


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (b"", "it ends within"),
        (header() + ONE[:-1], "it ends within"),
        (header() + ONE[:-8] + b"\xff" * 4, "it ends within"),
        (header() + event(24, 5, b"", b""), "no TPM has the register 24"),
        (header() + ONE[:8] + b"\xff" * 4 + ONE[12:34] * 3, "repeats an algorithm"),
        (header([(0x0B, 32)]) + ONE, "one that the header lacks"),
        (header([(0x0B, 0)]), "misstates the size of sha256"),
        (header([(0x0B, 32)] * 2), "twice"),
        (header([(n + 99, 1) for n in range(9)]), "may name 1 to 8"),
        (header([(0x0B, 32)]) + struct.pack("<4I", 0, NO_ACTION, 0, 0) * 4096, "4096 events"),
        (header() + event(4, 5, bytes(event_log.MAX_BYTES), b""), "262144 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_log_is_refused_with_its_fault(log, words):
    with pytest.raises(EvidenceError, match=words):
        event_log.parse(log)


def through_grub(kernel=b"k", initrd=b"i", command_line=b"c"):
    return [
        *boot()[:-2],
        (9, 0x0D, b"/boot/grub/grub.cfg\0", b"menu"),
        (9, 0x0D, b"/boot/vmlinuz-6.1\0", kernel),
        (8, 0x0D, b"kernel_cmdline: /boot/vmlinuz-6.1 ro\0", command_line),
        (9, 0x0D, b"/boot/initrd.img-6.1\0", initrd),
    ]


@pytest.mark.parametrize("part", ["kernel", "initrd", "command_line"])
def test_grubs_events_count_towards_their_part(part):
    good, changed = (
        boot_values.of(event_log.parse(log_of(through_grub(**parts))))
        for parts in ({}, {part: b"another"})
    )
    assert [name for name in good if good[name] != changed[name]] == [part, "registers"]


def reference(tmp_path, log):
    (tmp_path / "log").write_bytes(log)
    words = ["site", "reference", "centre", str(tmp_path / "log"), "--name", "gpu"]
    return CliRunner().invoke(cli, words, catch_exceptions=False).stdout


def test_the_command_prints_an_entry_for_trust_files(tmp_path):
    printed = reference(tmp_path, log_of(boot()))
    [entry] = Trust.parse(tomllib.loads(f"version = 1\n{printed}")).boots
    values = boot_values.of(event_log.parse(log_of(boot())))
    assert entry.model_dump() == {"site": "centre", "name": "gpu", **values}


def test_the_command_refuses_a_log_that_measures_too_little(tmp_path):
    with pytest.raises(InputError, match="not measure the initrd and the command line"):
        reference(tmp_path, log_of(through_grub()[:-2]))
    with pytest.raises(EvidenceError, match="malformed"):
        reference(tmp_path, b"not a log")
