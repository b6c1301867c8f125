"""A table's bytes as lines of text, decoded a block at a time."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator

from .grid import TITLE_ROWS
from .settings import DatasetError

_BLOCK = 1 << 17
# `json.detect_encoding` must be shown ASCII, and a table may start in another script.
_WIDE_ASCII = re.compile(rb"(?s)(?:..){0,65536}?((?:\0[\t-~]){3}|(?:[\t-~]\0){3})")


class Text:
    """Text that can be read again from its start. Every line ends in a plain newline."""

    def __init__(self, opened: Callable[[], io.BufferedIOBase], declared: str | None) -> None:
        self._opened = opened
        data = opened().read(2 * _BLOCK)
        self._encoding: str = json.detect_encoding(data)
        if self._encoding.endswith(("8", "le", "be")):  # there is no byte-order mark
            sample = _WIDE_ASCII.match(data)
            self._encoding = declared or json.detect_encoding(sample[1] if sample else data)
        self.start = list(itertools.islice(self.lines(), TITLE_ROWS))

    def lines(self) -> Iterator[str]:
        """Yield each line, or raise `DatasetError` on reaching what is not text."""
        return itertools.chain.from_iterable(map(io.StringIO, self.blocks()))

    def holds(self, character: str) -> bool:
        """Say whether the character occurs anywhere."""
        return any(character in block for block in self.blocks())

    def blocks(self) -> Iterator[str]:
        """Yield the text in pieces that hold whole lines."""
        file, decoder = self._opened(), codecs.getincrementaldecoder(self._encoding)()
        waiting: list[str] = []
        while True:
            data = file.read(_BLOCK)
            try:
                whole, newline, rest = decoder.decode(data, not data).rpartition("\n")
            except UnicodeError:
                raise self._undecodable() from None
            if not data:
                yield _tidy("".join([*waiting, whole, newline, rest])).removesuffix("\x1a")
                return
            if newline:
                yield _tidy("".join([*waiting, whole, newline]))
                waiting.clear()
            waiting.append(rest)

    def _undecodable(self) -> DatasetError:
        line = 1
        try:
            self._opened().read().decode(self._encoding)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(self._encoding, "replace").count("\n")
        name = self._encoding.removesuffix("-sig").upper()
        return DatasetError(
            f"line {line} is not {name} text. Save the table as UTF-8, or name its "
            'encoding, like encoding = "cp1252".'
        )


def _tidy(text: str) -> str:
    if "\0" in text:
        raise DatasetError("it holds zero bytes, so it is not text. Save the table as UTF-8.")
    if "\r" in text:
        text = re.sub(r"\r+\n", "\n", text) if "\r\r" in text else text.replace("\r\n", "\n")
        text = text.replace("\r", "\n")
    # Files that were joined have a mark at the start of each.
    return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
