"""Picks the items out of a folder of files, and leaves out what tools have dropped there."""

import codecs
import posixpath
import re
from typing import NamedTuple, Protocol

from .settings import DatasetError, Settings

LFS_POINTER = b"version https://git-lfs.github.com/spec/"

_LITTER = re.compile(
    # Hidden files, and the folders of archivers, file systems, file servers and version control.
    r"(^|/)(\.|(__MACOSX|__pycache__|@eaDir|#recycle|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|_svn)/|CVS/(Root|Entries|Repository|Tag)(\.\w+)?$"
    # File managers, and the lock files of office programs and editors.
    r"|((eh)?thumbs(_vista)?\.db(:encryptable)?|desktop\.ini|Icon[\r\uf00d]|~\$[^/]*|#[^/]*#)$)"
    # Downloads, unfinished or marked, and editors' backups.
    r"|([:\uf03a_]?Zone\.Identifier|\.(crdownload|aria2|dvc)|~)$",
    re.IGNORECASE,
)
_LEFTOVER = re.compile(
    r".*\.(bak|old|orig|rej|swp|tmp|part|partial|download|lock|lnk|url|webloc|md5|sha1|sha256|sfv"
    r"|torrent|pyc)|(md5|sha[0-9]*|check)sums?(\.txt)?|nohup\.out|wget-log.*|index\.html.*|robots\.txt",
    re.IGNORECASE,
)
_COPY = re.compile(
    r"( ?\([0-9]+\)|( -)? copy( [0-9]+)?| \([^)]*copy[^)]*\))(?=(\.\w+)?$)|\.[0-9]$", re.I
)
_MEDIA = re.compile(
    r".*\.(png|jpe?g|gif|bmp|tiff?|webp|heic|avif|p[bgp]m|dcm|wav|mp[34]|flac|ogg|opus|m4a|avi|mov"
    r"|mkv|webm)",
    re.IGNORECASE,
)
_TABLE = re.compile(r".*\.(csv|tsv|tab|jsonl|ndjson|parquet|xlsx?|zip|tar|tgz|gz)", re.IGNORECASE)
_NOTES = re.compile(r"(README|LICEN[CS]E)[^/]*", re.IGNORECASE)
_PAPERS = re.compile(
    r"(README|LICEN[CS]E)(\.(md|txt|rst))?|(labels?|metadata|annotations?)\.(txt|json|xlsx?|csv)",
    re.IGNORECASE,
)
_TOOL_FOLDER = re.compile(
    r"\.(git|github|hg|svn|dvc|idea|vscode|venv|fseventsd|Trash.*|ipynb_checkpoints|.*cache)"
)


class Readable(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


class Seen(NamedTuple):
    """What one look at a file showed."""

    fit: bool  # whether it can be sent in the form that `files` names
    empty: bool
    pointer: bool  # whether Git LFS left it in place of the real file


def is_litter(name: str) -> bool:
    """Say whether a path is one that a system or a tool made, and is surely no data."""
    return bool(_LITTER.search(name))


def look_at(file: Readable, settings: Settings) -> Seen:
    """Read as much of a file as it takes to judge it."""
    start = file.read(len(LFS_POINTER))
    return Seen(settings.files != "text" or _is_text(start, file), not start, start == LFS_POINTER)


def _is_text(start: bytes, file: Readable) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        decoder.decode(start)
        while piece := file.read(1 << 20):
            decoder.decode(piece)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def item_names(seen: dict[str, Seen], settings: Settings) -> list[str]:
    """List the files that are items, each as LABEL/FILE, or raise `DatasetError`."""
    names = [name for name in seen if not (is_litter(name) or _is_note_at_top(name))]
    if dotted := [name for name in seen if _in_dotted_label(name)]:
        settings.doubt(
            "dot-folders",
            "a folder whose name starts with a dot holds files, so it may be a label. Remove it "
            "if it is none.",
        )
    names = sorted(names + dotted)
    if strays := sum(name.count("/") != 1 for name in names):
        raise DatasetError(
            f"{strays} of {len(names)} files are not directly in a label's folder. Seal a folder "
            "laid out as LABEL/FILE, or name a table's columns with `input` and `label`."
        )
    if pointers := sum(seen[name].pointer for name in names):
        raise DatasetError(
            f"{pointers} of {len(names)} files are Git LFS pointers. "
            "Run `git lfs pull`, and seal again."
        )
    if unfit := sum(not seen[name].fit for name in names):
        raise DatasetError(
            f'{unfit} of {len(names)} files are not UTF-8 text. Set files = "base64".'
        )
    _check_odd_files(names, seen, settings)
    return names


def check_tables(names: set[str], settings: Settings) -> None:
    """Refuse a backup or a copy among the tables that a pattern matched."""
    leftovers = {name for name in names if _LEFTOVER.fullmatch(posixpath.basename(name))}
    if odd := _copies(names) | (leftovers if leftovers != names else set()):
        settings.doubt(
            "notes",
            f"`file` matches {min(odd)!r}, which is named as a backup or a copy, so its rows may "
            "count twice. Narrow the pattern, or move the file out and seal again.",
        )


def _copies(names: set[str]) -> set[str]:
    return {name for name in names if _COPY.search(name) and _COPY.sub("", name) in names}


def _is_note_at_top(name: str) -> bool:
    return "/" not in name and bool(_NOTES.fullmatch(name) or _LEFTOVER.fullmatch(name))


def _in_dotted_label(name: str) -> bool:
    folder, _, rest = name.partition("/")
    dotted = folder.startswith(".") and not _TOOL_FOLDER.fullmatch(folder)
    return dotted and bool(rest) and not is_litter(rest)


def _check_odd_files(names: list[str], seen: dict[str, Seen], settings: Settings) -> None:
    """Refuse the few files that differ from the rest. If most are so, they are the items."""

    def like(pattern: re.Pattern[str]) -> set[str]:
        return {name for name in names if pattern.fullmatch(posixpath.basename(name))}

    def few(found: set[str]) -> set[str]:
        return found if len(found) * 2 < len(names) else set()

    known = set(names)
    odd = {
        "a README, a licence, a table or an archive": like(_PAPERS) | few(like(_TABLE)),
        "a backup, a checksum, a shortcut or a part of a download": few(like(_LEFTOVER)),
        "a file of another kind than the images or recordings": few(known - like(_MEDIA)),
        "an empty file": few({name for name in names if seen[name].empty}),
        "a file named as a copy of another": _copies(known),
    }
    for what, found in odd.items():
        if found:
            settings.doubt(
                "notes",
                f"{what} is in a label's folder ({len(found)} of {len(names)} files), and would "
                "be sent as an item. Move it out.",
            )
