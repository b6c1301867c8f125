#!/bin/sh
# Scores the quiz with each tool, in the lab and without heldout. `make example-llm` fills $1.
set -eu
here=$(cd "${0%/*}" && pwd)
work=$(mktemp -d "$(realpath "$1")/llm-XXXXXX")
cd "$work"
echo "Working in $work"
cp "$here"/*.toml .
cp -R "$here/task" task

export HELDOUT_HOME="$work/home"
heldout lab -- sh -ec '
    heldout seal task -o quiz.sealed
    for tool in lm-eval inspect; do heldout run $tool.toml --bundle $tool.zip; done'
for tool in lm-eval inspect; do
    heldout verify $tool.zip --trust home/trust.toml --json >$tool.json
done

OMP_NUM_THREADS=1 python "$here/direct.py" >direct.json
python - <<'PYTHON'
import json, sys

direct = json.load(open("direct.json"))
for tool, expected in direct.items():
    [attested] = json.load(open(f"{tool}.json"))["metrics"].values()
    print(f"{tool}: {attested} in the lab, {expected:.4f} without heldout")
    if attested != round(expected, 4):
        sys.exit("The scores differ.")
    if not 0 < attested < 1:
        sys.exit("A score of 0 or 1 could agree by accident.")
PYTHON
