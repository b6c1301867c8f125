"""JSON Schemas of what a verifier reads. `make schemas` writes them into docs/schemas."""

import json
import sys
from pathlib import Path

from heldout.formats import ledger, node, plan, policy, record, trust
from heldout.formats.base import Format

_STATEMENTS = (
    *(plan.Terms, plan.Plan, node.Certificate, node.Prolog, node.KeyRequest, node.Release),
    *(node.Denial, node.RunStatement, node.Receipt, record.Record, plan.Resumption),
)
MODELS: dict[str, type[Format]] = {
    **{statement.KIND: statement for statement in _STATEMENTS},
    "event": ledger.Event,
    "proof": ledger.Proof,
    "policy": policy.Policy,
    "trust": trust.Trust,
}


def write(folder: Path) -> None:
    for name, model in MODELS.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        text = json.dumps(schema | model.model_json_schema(), indent=2)
        (folder / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
