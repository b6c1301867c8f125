"""Converts between version 1 and the current formats, which hold all that it can say."""

from collections.abc import Callable
from typing import Any

from heldout.errors import InputError
from heldout.formats.base import Format, Statement
from heldout.formats.v1 import ledger, node, observed, plan, record

Fields = dict[str, Any]

# Each has the name of its current counterpart.
CLASSES: dict[str, type[Format]] = {
    name: found
    for module in (plan, node, observed, record, ledger)
    for name, found in vars(module).items()
    if isinstance(found, type) and found.__module__ == module.__name__
} | {"Relay": plan.Part}
STATEMENTS = {kind.KIND: kind for kind in CLASSES.values() if issubclass(kind, Statement)}
_DATA = "data"  # the one sealed input of version 1
_ROLES = ("model", "relay", "harness")


class NeedsLaterVersion(InputError):
    """Something is set that version 1 has no field for. `field` names it."""

    def __init__(self, field: str) -> None:
        super().__init__(f"{field} cannot be written in version 1 of the formats.")
        self.field = field


def upgraded(value: Format) -> Fields:
    """The fields of the current format that says the same as this one of version 1."""
    fields = value.model_dump()
    if isinstance(value, plan.Plan):
        sealed = {name: fields.pop(name) for name in ("terms", "ciphertext")}
        fields["sealed"] = [sealed | {"name": _DATA, "extent": fields.pop("data")}]
        parts = {role: fields.pop(role) for role in _ROLES}
        fields["containers"] = [p | {"name": r, "role": r} for r, p in parts.items() if p]
    elif seen := fields.get("observed"):
        ciphertext = seen.pop("ciphertext")
        seen["ciphertexts"] = {_DATA: ciphertext} if ciphertext else {}
    return fields


def downgraded(value: Any, path: str = "") -> Any:
    """A current format as JSON of version 1. Raises NeedsLaterVersion rather than lose anything."""
    if isinstance(value, list):
        return [downgraded(item, path) for item in value]
    if isinstance(value, dict):
        return {key: downgraded(item, f"{path}{key}.") for key, item in value.items()}
    if not isinstance(value, Format):
        return value
    kind, fields = type(value), dict(value)
    if reshape := _RESHAPED.get(kind.__name__):
        reshape(fields)
    known = dict(CLASSES[kind.__name__].model_fields)
    if isinstance(value, Statement):  # its version is in its predicate type
        del fields["version"], known["version"]
    for name in fields.keys() - known.keys():
        if fields[name] != kind.model_fields[name].get_default(call_default_factory=True):
            raise NeedsLaterVersion(f"{path}{name}")
    return {name: downgraded(fields[name], f"{path}{name}.") for name in known}


def _plan(fields: Fields) -> None:
    sealed, parts = fields.pop("sealed"), {part.name: part for part in fields.pop("containers")}
    if len(sealed) != 1:
        raise NeedsLaterVersion("more than one sealed input")
    if others := parts.keys() - set(_ROLES):
        raise NeedsLaterVersion(f"the container {min(others)}")
    fields |= {"terms": sealed[0].terms, "ciphertext": sealed[0].ciphertext}
    fields |= {"data": sealed[0].extent} | {role: parts.get(role) for role in _ROLES}


def _part(fields: Fields) -> None:
    del fields["name"], fields["role"]


def _observed(fields: Fields) -> None:
    fields["ciphertext"] = fields.pop("ciphertexts").get(_DATA)


_RESHAPED: dict[str, Callable[[Fields], None]] = {
    "Plan": _plan,
    "Observed": _observed,
    **dict.fromkeys(("Model", "Relay", "Harness"), _part),
}
