"""Offers of a small model, made in a desk's own home."""

import json
import secrets

import tomli_w

from rig import SERVE

# It answers with its sealed variable, and holds a canary in its weights.
MODEL = """
import os
weights = open("/inputs/weights/w.txt").read()
print("loaded", weights, flush=True)
def reply(body):
    print("saw", body.decode(), weights, flush=True)
    return b'{"label": "%b"}' % os.environ["ANSWER"].encode()
"""
BUILTIN = {"input": "text", "label": "label", "request": {"text": "{input}"}, "answer": "label"}
ANY_HOST = ["swap", "core-dumps", "visible-processes"]


class Offered:
    """An offer, a dataset of two items, and plans that name both."""

    def __init__(self, desk, program=MODEL + SERVE, model=(), seal=(), **terms):
        self.desk, self.weights_canary = desk, f"weights-{secrets.token_hex(8)}"
        self.data_canary = f"item-{secrets.token_hex(8)}"
        self.folder = desk.folder / f"offer-{secrets.token_hex(4)}"
        (self.folder / "weights").mkdir(parents=True)
        (self.folder / "weights/w.txt").write_text(self.weights_canary)
        served = {"image": str(desk.image(program)), "routes": ["POST /predict"]}
        served |= {"inputs": {"weights": "weights"}, "env": {"ANSWER": "pos"}} | dict(model)
        terms = {"harnesses": ["builtin"], "min_level": desk.level, "allow": ANY_HOST} | terms
        self.typed, self.file = self.folder / "offer.toml", self.folder / "vendor.offer"
        self.typed.write_text(tomli_w.dumps({"name": "vendor", "model": served, "terms": terms}))
        self.made = desk.heldout("offer", self.typed, "-o", self.file)
        table, self.sealed = self.folder / "data.jsonl", self.folder / "data.sealed"
        rows = [{"text": self.data_canary, "label": "pos"}, {"text": "other", "label": "neg"}]
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
        allowed = [word for name in ANY_HOST for word in ("--allow", name)]
        done = desk.heldout("seal", table, "-o", self.sealed, *allowed, *seal)
        assert done.returncode == 0, done.stderr

    def plan(self, **tables):
        plan = {
            "name": "blind",
            "dataset": {"sealed": str(self.sealed)},
            "model": {"offer": str(self.file)},
            "harness": {"builtin": BUILTIN},
            "metrics": {"accuracy": {}},
        } | tables
        path = self.folder / f"plan-{secrets.token_hex(4)}.toml"
        path.write_text(tomli_w.dumps(plan))
        return path
