#!/bin/sh
# Scores the table $2 in the lab, with the model offered and then unsealed.
# `make example-sst2-offered` fills $1.
set -eu
here=$(cd "${0%/*}" && pwd)
data=$(realpath "$2")
work=$(mktemp -d "$(realpath "$1")/sst2-offered-XXXXXX")
cd "$work"
echo "Working in $work"
cp "$here"/*.toml .

export HELDOUT_HOME="$work/home"
heldout lab -- sh -ec '
    heldout offer offer.toml -o distilbert.offer
    heldout seal "$0" -o sst2.sealed
    heldout run offered-plan.toml --bundle offered.zip
    heldout run plan.toml --bundle unsealed.zip' "$data"
for run in offered unsealed; do
    heldout verify $run.zip --trust home/trust.toml --json >$run.json
    heldout open $run.zip -o $run
done

python - <<'PYTHON'
import json, sys

for run in ("offered", "unsealed"):
    verdict = json.load(open(f"{run}.json"))
    rows = len(open(f"{run}/out/items.jsonl").readlines())
    right = round(verdict["metrics"]["accuracy"] * rows)
    print(f"{run}: {right} of {rows}, at level {verdict['level']}")
    if bool(verdict["offer"]) != (run == "offered"):
        sys.exit("Only the first run should be of an offer.")
    if (right, rows) != (790, 872):
        sys.exit("SST-2's validation set gives 790 of 872. Is this another table?")
PYTHON
