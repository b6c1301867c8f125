#!/bin/sh
# compare_items.sh BUILT NAME...: runs each NAME.toml in the lab, and its task without heldout.
# `make example-choice` and `make example-inspect` fill the folder BUILT.
set -eu
here=$(cd "${0%/*}" && pwd)
work=$(mktemp -d "$(realpath "$1")/llm-XXXXXX")
shift
cd "$work"
echo "Working in $work"
cp "$here"/*.toml .
cp -R "$here/task" task

export HELDOUT_HOME="$work/home"
heldout lab -- sh -ec '
    heldout seal task -o quiz.sealed
    for name; do heldout run $name.toml --bundle $name.zip; done' sh "$@"
for name; do
    heldout verify "$name.zip" --trust home/trust.toml --json >"$name.json"
    heldout open "$name.zip" -o "$name.opened"
    # The model's commands must reach no network here either.
    unshare --net python "$here/direct_items.py" "$name"
done
