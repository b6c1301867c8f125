"""What an auditor does with a bundle. It needs no home, no network and nothing of Linux."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from heldout import bundle, statements
from heldout.config import config_files
from heldout.crypto import dsse
from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError
from heldout.formats.offer import Offer
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict import disclosure, result, shard_set
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import Findings, first_failed

_EXPORT_START = b'{"checkpoint":"'


def read_trust(path: Path) -> Trust:
    return config_files.load(Trust, path, "trust file")


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_EXPORT_START)) == _EXPORT_START


def read_bundle(path: Path) -> bundle.Bundle:
    try:
        return bundle.read(path)
    except EvidenceError:
        if is_export(path):
            raise EvidenceError(
                "this is an export of the ledger, not a bundle. Check it with "
                "`heldout audit EXPORT --trust TRUST`"
            ) from None
        raise


def verify(path: Path, trust: Trust, demands: Demands = result.NO_DEMANDS) -> result.Verdict:
    """The verdict on a bundle, or on a folder with all the shards of one evaluation."""
    if path.is_dir():
        return shard_set.combine({f.name: checked_alone(f, trust, demands) for f in files_of(path)})
    return checked_alone(path, trust, demands).verdict


def verify_disclosure(path: Path, trust: Trust, demands: Demands, shown: Path) -> result.Verdict:
    """The verdict on a bundle together with a disclosure of some of its items."""
    with bundle.opened(shown, "disclosure") as file:
        data = file.read(disclosure.MOST_BYTES + 1)
    verdict, checked = _examined(path, trust, demands)
    return result.with_disclosure(verdict, checked, data) if checked else verdict


def files_of(path: Path) -> list[Path]:
    """The bundles in a folder, without the hidden twins that macOS leaves. A file is itself."""
    if not path.is_dir():
        return [path]
    return sorted(f for f in path.iterdir() if f.suffix.lower() == ".zip" and f.name[:2] != "._")


def checked_alone(
    path: Path, trust: Trust, demands: Demands = result.NO_DEMANDS
) -> shard_set.Checked:
    return shard_set.Checked.of(*_examined(path, trust, demands))


def _examined(path: Path, trust: Trust, demands: Demands) -> tuple[result.Verdict, Findings | None]:
    try:
        read = read_bundle(path)
    except EvidenceError as error:
        return result.unreadable(str(error)), None
    return result.check_run(read.content, read.digests, trust, demands)


def verified(path: Path, trust: Trust, what: str = "") -> tuple[result.Verdict, Findings]:
    """The verdict and the checked run of a bundle that must verify. Raises EvidenceError."""
    read = bundle.read(path)
    verdict, checked = result.check_run(read.content, read.digests, trust)
    if failed := first_failed(verdict.checks):
        raise EvidenceError(
            f"{what or path} does not verify against the trust file ({failed.id}: {failed.detail})"
        )
    assert checked
    return verdict, checked


def digest_of(given: str, *, packed: bool = False) -> str:
    """A digest as it is, or the one that a plan would pin for a file or folder."""
    if found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", given.lower()):
        return found[1]
    path, digest = Path(given), hashlib.sha256()
    if not (given and path.exists()):
        raise InputError(f"{given!r} is neither a SHA-256 digest nor a file or folder. Check it.")
    if packed or path.is_dir():
        from heldout import archive  # tarfile is slow to import

        archive.pack(archive.scan_image(path), digest.update)
        return digest.hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ciphertext_of(given: str) -> str:
    """As `digest_of`, but an offer's file stands for the ciphertext that it names."""
    with suppress(OSError, ValueError, EvidenceError), Path(given).open("rb") as file:
        return statements.unverified(Offer, file.read(bundle.MAX_MEMBER_BYTES + 1)).ciphertext
    return digest_of(given)


def contents(path: Path) -> dict[str, Any]:
    """What each member says, with nothing checked."""
    read = read_bundle(path)
    shown: dict[str, Any] = {}
    for name in (name for name in Member.ALL if name in read.digests):
        shown[name] = {"sha256": read.digests[name]}
        if data := read.content.get(name):
            shown[name] |= _says(data)
    return shown


def _says(data: bytes) -> dict[str, Any]:
    try:
        payload, signer, _ = dsse.split(data)
        statement = read_json(payload)
        return {"claimed_signer": signer, "says": statement["predicate"]}
    except (EvidenceError, TypeError, KeyError):
        return {"text": data.decode(errors="replace")}
