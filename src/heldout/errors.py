"""The error families. Each maps to one exit status, and only the command line exits."""


class HeldoutError(Exception):
    """Something that we can explain: the message names the cause and the next step."""


class InputError(HeldoutError):
    """Bad usage, bad input or a missing file (exit status 2)."""


class EvidenceError(HeldoutError):
    """Bytes from another party are malformed, or do not prove what they claim (exit status 4)."""


class ReasonError(HeldoutError):
    """A run cannot go on. `code` is one of `heldout.reasons.REASONS` (exit status 3)."""

    def __init__(self, code: str, detail: str = "") -> None:
        super().__init__(f"{code}: {detail}" if detail else code)
        self.code = code
        self.detail = detail
