"""Runs one target under atheris: run.py TARGET FOLDER [libFuzzer's options].

FOLDER keeps the corpus between runs, and the input behind a finding.
"""

import importlib
import sys
from pathlib import Path

import atheris


def main(name, folder, *options):
    with atheris.instrument_imports(include=["heldout", "heldout_node", "h11", "tarfile"]):
        target = importlib.import_module(f"{name}_target")
    corpus, words = Path(folder, "corpus"), Path(folder, "words")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (seed, _) in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    words.write_text("".join(f'"{word}"\n' for word in escaped))

    def check(data):
        target.check(data)  # libFuzzer would take the result for a verdict on the input

    fixed = [f"-max_len={target.MAX_INPUT}", f"-dict={words}", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(corpus), *fixed, *options], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
