"""JSON Schemas of what a verifier reads. `make schemas` writes them into docs/schemas."""

import json
import sys
from pathlib import Path

from heldout.formats import attestation, items, node, offer, plan, policy, record, trust
from heldout.formats.base import Format
from heldout.formats.v1 import convert, ledger

_CURRENT = (
    *(plan.Terms, plan.Plan, node.KeyRequest, node.Release, node.Denial),
    *(node.RunStatement, node.Receipt, offer.Offer, record.Record),
    *(attestation.Attestation, attestation.NodeTpm, attestation.RevokedNodes),
)
# By file name. Those of version 1 were written when it was released, and never change.
RELEASED: dict[str, type[Format]] = {
    **convert.STATEMENTS,
    "event": ledger.Event,
    "proof": ledger.Proof,
}
MODELS: dict[str, type[Format]] = {
    **{f"v2/{statement.KIND}": statement for statement in _CURRENT},
    "disclosure": items.Disclosure,
    "policy": policy.Policy,
    "trust": trust.Trust,
}


def schema_of(model: type[Format]) -> dict[str, object]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | model.model_json_schema()


def write(folder: Path) -> None:
    """Write the schemas that can still change."""
    (folder / "v2").mkdir(exist_ok=True)
    for name, model in MODELS.items():
        (folder / f"{name}.json").write_text(json.dumps(schema_of(model), indent=2) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
