"""Loads a filter of system calls into the kernel, with libseccomp."""

import ctypes
import errno
from typing import Any

_OPERATORS = ["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"]
_ALLOW = 0x7FFF0000
_ERRNO = 0x50000  # with an errno of 0, the call does nothing and seems to succeed
_ACTIONS = {"SCMP_ACT_ERRNO": _ERRNO | errno.EPERM, "SCMP_ACT_TRACE": 0x7FF00000, "PRETEND": _ERRNO}


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


class Filter:
    """A filter made from a profile in the OCI form. Make it while the host's files are in reach."""

    def __init__(self, profile: dict[str, Any]) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(self._library.seccomp_init(_ALLOW))
        for rule in profile["syscalls"]:
            self._add(rule)

    def load(self) -> None:
        """Apply the filter to this process and to all that it starts."""
        if self._library.seccomp_load(self._context):
            raise OSError("the kernel refused the seccomp filter")

    def _add(self, rule: dict[str, Any]) -> None:
        comparisons = (_Comparison * len(rule["args"]))()
        for at, given in enumerate(rule["args"]):
            operator = 1 + _OPERATORS.index(given["op"].removeprefix("SCMP_CMP_"))
            values = given["value"], given.get("valueTwo", 0)
            comparisons[at] = _Comparison(given["index"], operator, *values)
        for name in rule["names"]:
            number = self._library.seccomp_syscall_resolve_name(name.encode())
            # Other negative numbers are calls that this architecture lacks.
            if number == -1 or (
                number >= 0
                and self._library.seccomp_rule_add_array(
                    self._context, _ACTIONS[rule["action"]], number, len(comparisons), comparisons
                )
            ):
                raise OSError(f"libseccomp cannot refuse {name}; install a newer one")
