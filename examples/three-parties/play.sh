#!/bin/sh
# Runs inside the lab. $1 holds the images. $2 and $3 are empty without --ssh and --mishaps.
set -eu
files=$1 form=$2 mishaps=$3 homes=/run/lab/home url=https://127.0.0.1:8443
here=$(dirname "$0") && digits=$here/../digits
step() { printf '\n== %s\n' "$*"; }
as() { /run/lab/bin/as "$@"; }
give() { user=$1 && shift && install -o "$user" -m 600 "$@" "$homes/$user/"; }
invite() { as operator heldout invite "$1" --role "$2" --json | sed -E 's/.*"code": "([^"]*)".*/\1/'; }
join() { as "$1" heldout join "$url" --ca service.pem --code "$(invite "lab-$1" "$2")" ${3:+--site-key "$3"}; }
/run/lab/bin/parties

# The centre publishes its key. The other parties must not take it from the operator.
site_key=$(sed -n 's/^key = "\(.*\)"/\1/p' /run/lab/site-trust.toml)

step "The operator starts the control plane, with TLS"
as operator heldout init
as operator cp "/run/lab/site${form:+-ssh}.toml" .heldout/site.toml
as operator sh -c 'cat /run/lab/site-trust.toml >>.heldout/trust.toml'
as operator openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
    -subj /CN=heldout -addext subjectAltName=IP:127.0.0.1 -keyout service.key -out service.pem 2>/dev/null
as operator heldout serve --port 8443 --tls-cert service.pem --tls-key service.key 2>"$files/serve.log" &
until [ -s "$files/serve.log" ]; do sleep 0.1; done
head -n 1 "$files/serve.log"

if [ -n "$form" ]; then
    step "The courier runs beside it, and reaches the centre through ssh"
    as operator heldout courier 2>"$files/courier.log" &
else
    step "The courier runs on the login node, and pulls its work"
    give heldout-job "$homes/operator/service.pem"
    join heldout-job courier
    as heldout-job heldout courier 2>"$files/courier.log" &
fi

# A canary is a random row, which exists nowhere but in its owner's home.
canary() { shuf -r -n 64 -i "$1" | tr '\n' , && echo 0; }

step "The evaluator seals the digits, and keeps the key"
give evaluator "$homes/operator/service.pem" "$files/harness.sif" "$here/plan.toml"
sed "1a $(canary 10-16)" "$digits/data/heldout.csv" | as evaluator tee heldout.csv >/dev/null
join evaluator evaluator "$site_key"
# The lab has its host's swap and core dump settings, and these digits are public.
as evaluator heldout seal heldout.csv -o digits.sealed --key-holder evaluator --max-runs 5 \
    --allow swap --allow core-dumps --allow visible-processes
[ -z "$form" ] || as evaluator heldout send digits.sealed --to centre
evaluator_key=$(as evaluator heldout trust show | grep -o 'ssh-ed25519 .*')

step "The provider offers the model to that evaluator, keeps the key, and starts a broker"
give provider "$homes/operator/service.pem" "$files"/*.sif "$digits/model/serve.py"
as provider sh -c 'mkdir weights && mv serve.py weights'
{ canary 100-999 && cat "$digits/model/weights.csv"; } | as provider tee weights/weights.csv >/dev/null
sed "s|EVALUATOR|$evaluator_key|" "$here/offer.toml" | as provider tee offer.toml >/dev/null
join provider provider "$site_key"
as provider heldout offer offer.toml -o digits.offer ${form:+--no-send}
[ -z "$form" ] || as provider heldout send digits.offer --to centre
give evaluator "$homes/provider/digits.offer"
start_broker() {
    /run/lab/bin/as provider heldout broker --poll-seconds 0.5 >>"$files/broker.log" 2>&1 &
    broker=$!
}
start_broker

search() { "$(dirname "$(command -v heldout)")/python" "$here/search.py" "$files"; }
# Each party takes all that they can get of run $1 into their home. Then root searches the lab.
aftermath() {
    as provider sh -c "heldout logs $1 >run-$1.log 2>&1" &
    reading=$!
    # A run that got no data has no results to open.
    as evaluator sh -c "heldout open run-$1.zip -o run-$1 >run-$1.log 2>&1 || [ $1 -gt 3 ]" &
    opening=$!
    give auditor "$homes/evaluator/run-$1.zip" "$homes/evaluator/.heldout/trust.toml"
    as auditor sh -c "heldout verify run-$1.zip --trust trust.toml >run-$1.txt" || [ $? = 3 ]
    as auditor head -n 9 "run-$1.txt"
    wait "$reading"
    wait "$opening"
    search
}

step "The evaluator runs a plan on the offer, and the auditor verifies its bundle"
as evaluator heldout run plan.toml
aftermath 1
[ -z "$mishaps" ] || . "$here/mishaps.sh"

step "The provider checks the run, and the offer's whole history"
as provider cut -c 1-70 run-1.log
as provider heldout fetch 1
as provider heldout ledger -o history.jsonl
as provider heldout audit history.jsonl --bundle run-1.zip --trust .heldout/trust.toml
