#!/bin/sh
# Scores the table $2 in the lab and without heldout. `make example-sst2` fills $1.
set -eu
here=$(cd "${0%/*}" && pwd)
data=$(realpath "$2")
work=$(mktemp -d "$(realpath "$1")/sst2-XXXXXX")
cd "$work"
echo "Working in $work"
cp "$here/plan.toml" .

export HELDOUT_HOME="$work/home"
heldout lab -- sh -ec '
    heldout seal "$0" -o sst2.sealed
    heldout run plan.toml --bundle sst2.zip' "$data"
heldout verify sst2.zip --trust home/trust.toml --json >verdict.json

export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
../transformers-serve.venv/bin/python "$here/direct.py" ../sst2.weights "$data" >direct.txt
python - <<'PYTHON'
import json, sys

right, rows = map(int, open("direct.txt").read().split())
accuracy = json.load(open("verdict.json"))["metrics"]["accuracy"]
print(f"{round(accuracy * rows)} of {rows} in the lab ({accuracy}), {right} without heldout")
if accuracy != round(right / rows, 4):
    sys.exit("The scores differ.")
if (right, rows) != (790, 872):
    sys.exit("SST-2's validation set gives 790 of 872. Is this another table?")
PYTHON
