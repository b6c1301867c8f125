#!/bin/sh
# Builds the harness, and scores the problems in the lab. `make example-pass-at-k` fills $1.
set -eu
here=$(cd "${0%/*}" && pwd)
cd "$(mktemp -d "$(realpath "$1")/pass-at-k-XXXXXX")"
echo "Working in $PWD"
cp -R "$here/harness" "$here/plan.toml" "$here/problems.jsonl" .
cp "$here/../../containers/heldout_sandbox.py" harness

export HELDOUT_HOME="$PWD/home"
heldout build harness -o harness.sif
heldout lab -- sh -ec '
    heldout seal problems.jsonl -o problems.sealed
    heldout run plan.toml --bundle run.zip'
heldout verify run.zip --trust home/trust.toml
