"""Reads a binary structure from its start to its end, and never past it."""

from typing import Literal

from heldout.errors import EvidenceError


class Reader:
    """Each method raises EvidenceError, in which `what` names the structure."""

    def __init__(self, data: bytes, what: str, order: Literal["big", "little"] = "big") -> None:
        self._data, self._what, self._at = data, what, 0
        self._order: Literal["big", "little"] = order

    @property
    def left(self) -> int:
        return len(self._data) - self._at

    def fault(self, detail: str) -> EvidenceError:
        return EvidenceError(f"{self._what} is malformed: {detail}")

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise self.fault(f"it ends within the field at byte {self._at}")
        self._at += size
        return self._data[self._at - size : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), self._order)

    def sized(self, size: int = 2) -> bytes:
        """A field that follows its own length, which takes `size` bytes."""
        return self.take(self.number(size))

    def expect(self, wanted: bytes, otherwise: str) -> None:
        if self.take(len(wanted)) != wanted:
            raise self.fault(otherwise)

    def end(self) -> None:
        if self.left:
            raise self.fault("more bytes follow it")
