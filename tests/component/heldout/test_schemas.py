"""The published JSON Schemas are current, and real documents fit them."""

import json
import subprocess
import tomllib

import jsonschema_rs
import pytest

from checkout import CHECKOUT, RELEASE
from forge import STATEMENTS, Forged, real_run
from heldout import schemas
from heldout.crypto import dsse
from heldout.formats.record import Member
from schema_rules import rules

PUBLISHED = CHECKOUT / "docs/schemas"


def texts(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*.json")}


def test_the_schemas_are_current(tmp_path):
    schemas.write(tmp_path)
    released = {f"{name}.json" for name in schemas.RELEASED}
    published = {name: text for name, text in texts(PUBLISHED).items() if name not in released}
    assert texts(tmp_path) == published, "run `make schemas`"


@pytest.mark.parametrize("name", schemas.RELEASED)
def test_version_1_is_as_it_was_released(name):
    path = f"docs/schemas/{name}.json"
    released = subprocess.check_output(["git", "-C", CHECKOUT, "show", f"{RELEASE}:{path}"])
    assert (CHECKOUT / path).read_bytes() == released
    assert rules(schemas.schema_of(schemas.RELEASED[name])) == rules(json.loads(released))


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    real = real_run(tmp_path_factory)
    members = Forged(real, without=()).members | real.members  # a success has no denial
    proof = json.loads(members[Member.PROOF])
    return {
        **{
            kind.KIND: json.loads(dsse.split(members[member])[0])["predicate"]
            for member, kind, _ in STATEMENTS.values()
        },
        "proof": proof,
        "event": proof["entries"][0]["event"],
        "policy": tomllib.loads(members[Member.POLICY].decode()),
        "trust": tomllib.loads(real.desk.trust.read_text()),
    }


@pytest.mark.parametrize(
    "name", ["trust", "proof", "event", "policy", *(k.KIND for _, k, _ in STATEMENTS.values())]
)
def test_a_real_document_fits_and_a_changed_one_does_not(documents, name):
    folder = PUBLISHED / "v2" if f"v2/{name}" in schemas.MODELS else PUBLISHED
    schema = jsonschema_rs.validator_for(json.loads((folder / f"{name}.json").read_text()))
    schema.validate(documents[name])
    assert not schema.is_valid(documents[name] | {"unknown": 1})
    for field in documents[name]:
        assert not schema.is_valid(documents[name] | {field: [[0.5]]}), field
