"""The published JSON Schemas are current, and real documents fit them."""

import json
import tomllib

import jsonschema_rs
import pytest

from checkout import CHECKOUT
from forge import STATEMENTS, Forged, real_run
from heldout import schemas
from heldout.crypto import dsse
from heldout.formats.record import Member

PUBLISHED = CHECKOUT / "docs/schemas"


def texts(folder):
    return {path.name: path.read_text() for path in folder.glob("*.json")}


def test_the_schemas_are_current(tmp_path):
    schemas.write(tmp_path)
    assert texts(tmp_path) == texts(PUBLISHED), "run `make schemas`"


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
    schema = jsonschema_rs.validator_for(json.loads((PUBLISHED / f"{name}.json").read_text()))
    schema.validate(documents[name])
    assert not schema.is_valid(documents[name] | {"unknown": 1})
    for field in documents[name]:
        assert not schema.is_valid(documents[name] | {field: [[0.5]]}), field
