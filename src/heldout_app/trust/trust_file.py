"""Edits a trust file, and keeps its owner's comments and layout. It needs no home."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import tomlkit

from heldout import files
from heldout.config import config_files
from heldout.errors import InputError
from heldout.formats.trust import (
    Boot,
    EndorsementKey,
    NodeRevocation,
    Revocation,
    TimeAuthority,
    TpmRoot,
    Trust,
    TrustedKey,
    TrustedSite,
)
from heldout_app.locking import locked

Entry = (
    TimeAuthority
    | TrustedKey
    | TrustedSite
    | Revocation
    | TpmRoot
    | EndorsementKey
    | Boot
    | NodeRevocation
)
_TABLES: dict[type, str] = {
    TrustedKey: "keys",
    TrustedSite: "sites",
    Revocation: "revoked",
    TpmRoot: "tpm_roots",
    EndorsementKey: "endorsement_keys",
    Boot: "boots",
    TimeAuthority: "time_authorities",
    NodeRevocation: "revoked_nodes",
}
_BEFORE_TABLE = re.compile(r"(?m)^(?=[ \t]*\[\[)")
EMPTY = "version = 1\n"


def table(entry: Entry) -> str:
    """Format an entry as lines to add to the end of a trust file."""
    return "\n" + tomlkit.dumps({_TABLES[type(entry)]: [_fields(entry)]})


def _fields(entry: Entry) -> dict[str, Any]:
    fields = entry.model_dump(exclude_defaults=True)
    for name, value in fields.items():
        if isinstance(value, dict):  # on one line, so that an entry stays one table
            fields[name] = tomlkit.inline_table()
            fields[name].update(value)
    return fields


class Draft:
    """A trust file that is being edited in memory.

    Each change is checked: the new text must be valid, and say exactly what was meant.
    """

    def __init__(self, path: Path, text: str, trust: Trust) -> None:
        self._path, self.text, self.trust = path, text, trust

    def add(self, *entries: Entry) -> None:
        """Add each entry that is not listed yet. A site may pin thousands of TPMs at once."""
        for kind, group in groupby(entries, type):
            name = _TABLES[kind]
            listed = getattr(self.trust, name)
            known = {entry.encode() for entry in listed}
            new = list({e.encode(): e for e in group if e.encode() not in known}.values())
            if not new:
                continue
            by_hand = f"Add this by hand:{''.join(map(table, new))}"
            with self._changing(by_hand, **{name: [*listed, *new]}) as pieces:
                top = pieces[0]
                if top.get(name):  # an inline list
                    top[name].extend(map(_fields, new))
                else:
                    top.pop(name, None)  # `keys = []` would clash with `[[keys]]`
                    pieces += (tomlkit.parse(table(entry)) for entry in new)

    def confirm(self, site: TrustedSite) -> None:
        """Take the mark `unconfirmed` off a listed site."""
        confirmed = site.model_copy(update={"unconfirmed": False})
        sites = [confirmed if s == site else s for s in self.trust.sites]
        by_hand = f"Remove `unconfirmed` from {site.name} by hand."
        with self._changing(by_hand, sites=sites) as pieces:
            listed = [each for piece in pieces for each in piece.get("sites", ())]
            listed[self.trust.sites.index(site)].pop("unconfirmed", None)

    def require_witnesses(self, count: int) -> None:
        """Set how many witnesses must have cosigned a checkpoint."""
        by_hand = f"Put `witnesses = {count}` at its top by hand."
        with self._changing(by_hand, witnesses=count) as pieces:
            pieces[0]["witnesses"] = count

    def require_time_stamp(self) -> None:
        """Accept only bundles that a listed authority has stamped."""
        by_hand = "Put `require_time_stamp = true` at its top by hand."
        with self._changing(by_hand, require_time_stamp=True) as pieces:
            pieces[0]["require_time_stamp"] = True

    @contextmanager
    def _changing(self, by_hand: str, **changes: object) -> Iterator[list[Any]]:
        """Gives the file's top, then each of its tables, as documents to edit.

        Parsed as one, tomlkit would gather the tables of each kind, away from their comments.
        """
        meant = config_files.validate(
            Trust, vars(self.trust) | changes, "with that, the trust file"
        )
        try:
            whole = self.text.removesuffix("\n") + "\n"
            yield (pieces := [tomlkit.parse(piece) for piece in _BEFORE_TABLE.split(whole)])
            text = "".join(piece.as_string() for piece in pieces)
            as_meant = Trust.model_validate(tomllib.loads(text)) == meant
        except ValueError:
            as_meant = False
        if not as_meant:
            raise InputError(f"cannot edit {self._path} as it is laid out. {by_hand}")
        self.text, self.trust = text, meant


@contextmanager
def editing(path: Path, *, create: bool = False) -> Iterator[Draft]:
    """Lock a trust file, and yield a draft of it to change.

    The file is replaced once, whole, and only if the block ends without an error.
    """
    path = path.resolve()  # a link stays a link
    with locked(path.parent):
        if create and not path.exists():
            saved, trust, mode = EMPTY, Trust(version=1), 0o644
        else:
            trust = config_files.load(Trust, path, "trust file")
            saved, mode = config_files.read_text(path, "trust file"), path.stat().st_mode & 0o777
        draft = Draft(path, before := re.sub("\r\n?", "\n", saved), trust)
        yield draft
        if draft.text != before:
            ending = "\r\n" if "\r\n" in saved else "\n"
            files.write(path, draft.text.replace("\n", ending).encode(), mode)
