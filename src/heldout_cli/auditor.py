"""What an auditor does. It needs no home, no network and nothing of Linux."""

from pathlib import Path

from heldout import bundle, typed_files
from heldout.errors import EvidenceError
from heldout.formats.trust import Trust
from heldout.verdict import verifier


def read_trust(path: Path) -> Trust:
    return typed_files.load(Trust, path, "trust file")


def verify(path: Path, trust: Trust) -> verifier.Verdict:
    try:
        read = bundle.read(path)
    except EvidenceError as error:
        return verifier.unreadable(str(error))
    return verifier.verify(read.content, read.digests, trust)
