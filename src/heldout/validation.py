"""Checks an output file against what the plan expects of it."""

import json
from collections.abc import Iterator
from typing import Any

from heldout import bounded_json
from heldout.encoding import read_json
from heldout.errors import EvidenceError
from heldout.formats.plan import Expected

MAX_JSON_BYTES = 32 << 20  # parsed in the runner's own memory
MAX_JSON_VALUES = 3_000_000
_SCHEMA_BYTES = 1 << 16


def checked_schema(text: str) -> str:
    """The schema as a plan holds it. Raises ValueError."""
    try:
        schema = read_json(text.encode())
    except EvidenceError as error:
        raise ValueError(str(error)) from None
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("it should be a JSON object, and any $schema a string")
    for reference in _references(schema):
        if not reference.startswith("#"):
            raise ValueError(f"it refers to {reference}, which a node cannot fetch; copy that in")
    compact = json.dumps(schema, separators=(",", ":"))
    if len(compact) > _SCHEMA_BYTES:
        raise ValueError(f"it is larger than {_SCHEMA_BYTES} bytes")
    _check(schema)
    return compact


def fault(data: bytes, expected: Expected) -> str | None:
    """What is wrong with a JSON file's content. The text may quote it."""
    try:
        value = bounded_json.read(data, MAX_JSON_VALUES)
    except EvidenceError as error:
        return str(error)
    if expected.json_schema and (broken := _against_schema(value, expected.json_schema)):
        return broken
    for pointer, allowed in expected.ranges.items():
        steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
        for number in _at(value, steps):
            if isinstance(number, bool) or not isinstance(number, int | float):
                return f"there is no number at {pointer}"
            if not allowed.min <= number <= allowed.max:
                return f"{pointer} is {number}, outside {allowed.min:g} to {allowed.max:g}"
    return None


def _check(schema: dict[str, Any]) -> None:
    import jsonschema  # slow to load, and few plans need it
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        _validator(schema).check_schema(schema)
        resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _references(schema):
            resolver.lookup(reference)
    except jsonschema.SchemaError as error:
        raise ValueError(error.message) from None
    except RecursionError:
        raise ValueError("a pattern in it is nested too deeply") from None
    except Unresolvable as error:
        raise ValueError(f"the reference to {error.ref} leads nowhere") from None


def _validator(schema: dict[str, Any]) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _against_schema(value: Any, text: str) -> str | None:
    from referencing import Registry

    try:
        schema = json.loads(text)
        # With a registry of our own, the library fetches nothing.
        errors = _validator(schema)(schema, registry=Registry()).iter_errors(value)
        return next((f"{error.json_path}: {error.message}" for error in errors), None)
    except Exception as error:  # a schema that passed its own check can still break in many ways
        return f"the schema cannot be followed: {error}"


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _references(child)


def _at(value: Any, steps: list[str]) -> Iterator[Any]:
    """Each value that the steps lead to, and None wherever they lead nowhere."""
    if not steps:
        yield value
        return
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    members = value if isinstance(value, dict) else {}
    chosen = list(members.values()) if steps[0] == "*" else [members.get(steps[0])]
    for child in chosen or [None]:
        yield from _at(child, steps[1:])
