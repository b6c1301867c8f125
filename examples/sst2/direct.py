"""Prints how many rows the model gets right with no heldout, and how many rows there are."""

import sys
from pathlib import Path

from transformers import pipeline

weights, data = sys.argv[1:]
classify = pipeline("text-classification", model=weights)
rows = [line.split("\t") for line in Path(data).read_text(encoding="utf-8").splitlines()]
names = {"0": "NEGATIVE", "1": "POSITIVE"}
print(sum(classify(text)[0]["label"] == names[label] for text, label in rows), len(rows))
