"""Edits a trust file as text, so that its owner's comments stay. It needs no home."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from heldout import files, typed_files
from heldout.errors import InputError
from heldout.formats.trust import Revocation, Trust, TrustedKey, TrustedSite
from heldout_cli.locking import locked

Entry = TrustedKey | TrustedSite | Revocation
_TABLES = {TrustedKey: "keys", TrustedSite: "sites", Revocation: "revoked"}
EMPTY = "version = 1\n"


def table(entry: Entry) -> str:
    fields = entry.model_dump(exclude_defaults=True)
    # For ASCII text, numbers and lists, JSON is TOML too.
    lines = [f"{n} = {json.dumps(v, separators=(', ', ' = '))}\n" for n, v in fields.items()]
    return f"\n[[{_TABLES[type(entry)]}]]\n{''.join(lines)}"


class Draft:
    """Each change is checked: the new text must be valid, and say exactly what was meant."""

    def __init__(self, path: Path, text: str, trust: Trust) -> None:
        self._path, self.text, self.trust = path, text, trust

    def add(self, *entries: Entry) -> None:
        """A listed entry is skipped."""
        for entry in entries:
            name = _TABLES[type(entry)]
            if entry not in (listed := getattr(self.trust, name)):
                text = re.sub(rf"(?m)^[ \t]*{name}[ \t]*=[ \t]*\[\]", "", self.text)
                text += "\n" * (not text.endswith("\n")) + table(entry)
                self._become(text, f"Add this by hand:{table(entry)}", **{name: [*listed, entry]})

    def confirm(self, site: TrustedSite) -> None:
        mark = re.compile(r"(?m)^[ \t]*unconfirmed[ \t]*=[ \t]*true[ \t]*\n?")
        tables = re.split(r"(?m)^(?=[ \t]*\[\[)", self.text)
        text = "".join(mark.sub("", part) if site.key in part else part for part in tables)
        confirmed = site.model_copy(update={"unconfirmed": False})
        sites = [confirmed if s == site else s for s in self.trust.sites]
        self._become(text, f"Remove `unconfirmed` from {site.name} by hand.", sites=sites)

    def require_witnesses(self, count: int) -> None:
        line = f"witnesses = {count}"
        text, found = re.subn(r"(?m)^[ \t]*witnesses[ \t]*=[ \t]*[^\s#]+", line, self.text)
        if not found:
            text = re.sub(r"(?m)^[ \t]*version[ \t]*=.*", rf"\g<0>\n{line}", text, count=1)
        self._become(text, f"Put `{line}` at its top by hand.", witnesses=count)

    def _become(self, text: str, by_hand: str, **changes: object) -> None:
        meant = typed_files.validate(Trust, vars(self.trust) | changes, "with that, the trust file")
        with suppress(ValueError):
            if Trust.model_validate(tomllib.loads(text)) == meant:
                self.text, self.trust = text, meant
                return
        raise InputError(f"cannot edit {self._path} as it is laid out. {by_hand}")


@contextmanager
def editing(path: Path, *, create: bool = False) -> Iterator[Draft]:
    """The file is replaced once, whole, and only if the block ends without an error."""
    path = path.resolve()  # a link stays a link
    with locked(path.parent):
        if create and not path.exists():
            saved, trust, mode = EMPTY, Trust(version=1), 0o644
        else:
            trust = typed_files.load(Trust, path, "trust file")
            saved, mode = typed_files.read_text(path, "trust file"), path.stat().st_mode & 0o777
        draft = Draft(path, before := re.sub("\r\n?", "\n", saved), trust)
        yield draft
        if draft.text != before:
            ending = "\r\n" if "\r\n" in saved else "\n"
            files.write(path, draft.text.replace("\n", ending).encode(), mode)
