# Part of play.sh: four more runs, in which something goes wrong. Nothing may leak after any of them.
fails() { as evaluator heldout "$@" 2>&1 || [ $? = 3 ]; }
variant() { { echo "seed = $1" && cat "$here/plan.toml" && echo "$2"; } | as evaluator tee "plan-$1.toml" >/dev/null; }
# A broker from a backup refuses its keys until its owner has said how often they went out.
restore() {
    as "$1" sh -ec 'heldout backup -o home.backup && mv .heldout old
        heldout restore home.backup --storage-key old/keys/storage.key'
}

step "The model prints its weights and an item, and crashes"
variant 1 ""
# This harness counts a missing answer as wrong, so the run itself succeeds, with a score of 0.
as evaluator heldout run plan-1.toml
aftermath 2

step "The model prints them and hangs, until the plan's time is up"
variant 2 "$(printf '[limits]\nseconds = 3')"
fails run plan-2.toml
aftermath 3

step "The provider's broker gives its key, and the evaluator's refuses"
as evaluator heldout submit plan.toml
restore evaluator
fails wait 4
aftermath 4
as evaluator heldout resume digits.sealed --releases 3

step "The provider's broker refuses, so the evaluator's is never asked"
kill "$broker" && wait "$broker"
restore provider
start_broker
fails run plan.toml
aftermath 5

step "To show that the search works, root leaks the provider's log, and takes it back"
base64 "$homes/provider/run-1.log" >/run/lab/spool/leak
if search 2>&1; then exit 1; fi
rm /run/lab/spool/leak
