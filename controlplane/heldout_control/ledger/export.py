"""Writes the ledger out for an auditor: some datasets in full, and the others' leaves alone."""

import base64
from collections.abc import Collection, Iterator

from heldout.encoding import canonical, read_json
from heldout.errors import InputError
from heldout.formats.base import Format
from heldout.formats.export import MAX_DATASETS, Document, Header, Hidden
from heldout.formats.ledger import Entry
from heldout_control.interface import NotFound
from heldout_control.ledger.cosignatures import Cosignatures
from heldout_control.ledger.log import Ledger

_PAGE = 500  # events a query, so that no writer waits for an export
_PIECE = 256 << 10


def chosen_checkpoint(
    ledger: Ledger, cosignatures: Cosignatures, datasets: Collection[str], head: bool
) -> tuple[int, bytes]:
    """The size at which an export ends, and its checkpoint. It leaves out no dataset's event."""
    if head:
        return cosignatures.best(ledger.size())
    query = "SELECT coalesce(max(position) + 1, 0) FROM events WHERE terms = ?"
    return cosignatures.best(max((ledger.db.one(query, terms) for terms in datasets), default=0))


def pieces(
    ledger: Ledger, cosignatures: Cosignatures, datasets: Collection[str], *, head: bool = False
) -> Iterator[bytes]:
    """`datasets` are digests of terms. A refusal is raised at once, before the first piece."""
    size, checkpoint = chosen_checkpoint(ledger, cosignatures, datasets, head)
    query = "SELECT 1 FROM events WHERE terms = ? AND kind = 'registered' AND position < ?"
    shown = [terms for terms in datasets if ledger.db.one(query, terms, size)]
    if not shown:
        raise NotFound("the ledger's checkpoint covers no dataset of yours yet. Seal one first.")
    if len(shown) > MAX_DATASETS:
        raise InputError(f"an export holds {MAX_DATASETS} datasets at most. Give --dataset.")
    header = Header(
        format="heldout-ledger", version=1, checkpoint=checkpoint.decode(), datasets=shown
    )
    return _joined(_lines(ledger, header, size))


def _lines(ledger: Ledger, header: Header, size: int) -> Iterator[Format | Entry]:
    yield header
    shown = set(header.datasets)
    last: dict[str, int] = {}
    for index, _, event, terms in _rows(ledger, size):
        if terms in shown:
            last |= dict.fromkeys(read_json(event)["documents"].values(), index)
    for index, salt, event, terms in _rows(ledger, size):
        entry = Entry.load(index, salt, event)
        if terms not in shown:
            yield Hidden(leaf=entry.leaf().hex())
            continue
        for digest in entry.event.documents.values():
            if digest in last:
                data = base64.b64encode(ledger.document(digest)).decode()
                yield Document(document=data, last=last.pop(digest))
        yield entry


def _rows(ledger: Ledger, size: int) -> Iterator[tuple[int, str, bytes, str]]:
    query = """SELECT position, salt, event, terms FROM events
        WHERE position >= ? AND position < ? ORDER BY position"""
    for start in range(0, size, _PAGE):
        yield from ledger.db.rows(query, start, min(start + _PAGE, size))


def _joined(lines: Iterator[Format | Entry]) -> Iterator[bytes]:
    piece = bytearray()
    for line in lines:
        piece += (canonical(line.as_json()) if isinstance(line, Entry) else line.encode()) + b"\n"
        if len(piece) >= _PIECE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
