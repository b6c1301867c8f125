"""Reads an export in one pass, and keeps a document only while a later entry needs it."""

import base64
from collections.abc import Iterable, Iterator

from heldout.encoding import read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats import export
from heldout.formats.ledger import Entry
from heldout.formats.record import Member
from heldout.verdict.chain import require

Shown = tuple[Entry, dict[str, bytes]]  # with its documents, by name


class Reader:
    """Any fault of form raises EvidenceError. Nothing here is known to be in the ledger yet."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self._lines, self.line = iter(lines), 1
        self._kept: dict[str, tuple[bytes, int]] = {}
        self._kept_bytes = 0
        self._unnamed: set[str] = set()

    def header(self) -> export.Header:
        first = next(self._lines, b"")
        require(not first.startswith(b"PK"), "it is a zip; check a bundle with `heldout verify`")
        value = _object(first)
        require(value.get("format") == "heldout-ledger", "it is not from `heldout ledger`")
        return export.Header.parse(value)

    def leaves(self, header: export.Header, size: int) -> Iterator[bytes | Shown]:
        index, exported = 0, set(header.datasets)
        for line in self._lines:
            self.line += 1
            require(index < size, f"it goes on past the {size} events of its checkpoint")
            value = _object(line)
            if "document" in value:
                self._keep(export.Document.parse(value))
                continue
            leaf: bytes | Shown
            if "leaf" in value:
                leaf = bytes.fromhex(export.Hidden.parse(value).leaf)
            else:
                entry = Entry.parse(value)
                require(entry.index == index, f"event {entry.index} stands in place of {index}")
                require(entry.event.terms in exported, "the header does not list its dataset")
                leaf = entry, self._take(entry)
            require(not self._unnamed, "it does not name a document that stands before it")
            yield leaf
            index += 1
        require(index == size, f"it has {index} of the {size} events of its checkpoint")

    def _keep(self, document: export.Document) -> None:
        try:
            data = base64.b64decode(document.document, validate=True)
        except ValueError:
            raise EvidenceError("the document is not base64") from None
        digest = sha256(data)
        require(digest not in self._kept, "the document is repeated")
        self._kept[digest] = data, document.last
        self._unnamed.add(digest)
        self._kept_bytes += len(data)
        require(len(self._unnamed) <= len(Member.ALL), "more documents than an event can name")
        most = export.MAX_KEPT_BYTES
        require(self._kept_bytes <= most, f"it needs more than {most} bytes of documents at once")

    def _take(self, entry: Entry) -> dict[str, bytes]:
        named = entry.event.documents
        for name, digest in named.items():
            require(digest in self._kept, f"its {name} is missing or was changed")
        documents = {name: self._kept[digest][0] for name, digest in named.items()}
        for digest in set(named.values()):
            self._unnamed.discard(digest)
            if self._kept[digest][1] <= entry.index:
                self._kept_bytes -= len(self._kept.pop(digest)[0])
        return documents


def _object(line: bytes) -> dict[str, object]:
    require(len(line) <= export.MAX_LINE_BYTES, f"it is longer than {export.MAX_LINE_BYTES} bytes")
    require(line.endswith(b"\n"), "it is cut short")
    value = read_json(line)
    if not isinstance(value, dict):
        raise EvidenceError("it is not a JSON object")
    return value
