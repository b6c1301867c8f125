#!/bin/sh
# Converts llama.cpp's Docker archive, and scores the quiz in the lab and without heldout.
# `make example-llama.cpp` fills $1, and $2 is the server that the archive holds.
set -eu
here=$(cd "${0%/*}" && pwd)
server=$(realpath "$2")
work=$(mktemp -d "$(realpath "$1")/llama.cpp-XXXXXX")
cd "$work"
echo "Working in $work"
cp "$here/../../containers/llama.cpp/plan.toml" "$here/../llm/task/quiz.jsonl" .
ln ../smollm2.gguf model.gguf

export HELDOUT_HOME="$work/home"
heldout build ../llama.cpp.tar -o llama.cpp.sif
heldout lab -- sh -ec '
    heldout seal quiz.jsonl -o quiz.sealed
    heldout run plan.toml --bundle run.zip'
heldout verify run.zip --trust home/trust.toml --json >verdict.json
heldout open run.zip -o opened

python "$here/direct.py" "$server" >direct.json
python - <<'PYTHON'
import json, sys

direct = json.load(open("direct.json"))
expected = sum(answer.lower() == label.lower() for answer, label in direct) / len(direct)
attested = json.load(open("verdict.json"))["metrics"]["accuracy"]
print(f"llama.cpp: {attested} in the lab, {expected:.4f} without heldout")
if attested != round(expected, 4):
    sys.exit("The scores differ.")
if not 0 < attested < 1:
    sys.exit("A score of 0 or 1 could agree by accident.")
answers = [json.loads(line)["answer"].strip() for line in open("opened/out/items.jsonl")]
if answers != [answer.lower() for answer, _ in direct]:
    sys.exit("The scores agree, but the answers differ.")
print(f"All {len(answers)} answers are the same.")
PYTHON
