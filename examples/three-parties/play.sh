#!/bin/sh
# Runs inside the lab. $1 holds the evaluator's files; $2 is --ssh or empty.
set -eu
files=$1 form=$2 homes=/run/lab/home url=https://127.0.0.1:8443
step() { printf '\n== %s\n' "$*"; }
as() { /run/lab/bin/as "$@"; }
give() { user=$1 && shift && install -o "$user" -m 600 "$@" "$homes/$user/"; }
invite() { as operator heldout invite "$1" --role "$2" --json | sed -E 's/.*"code": "([^"]*)".*/\1/'; }
join() { as "$1" heldout join "$url" --ca service.pem --code "$(invite "lab-$1" "$2")" ${3:+--site-key "$3"}; }
/run/lab/bin/parties

# The centre publishes its key. Evaluator and auditor must not take it from the operator.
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

step "The evaluator seals the digits, keeps the key, and submits a plan"
give evaluator "$homes/operator/service.pem" "$files"/*.sif "$files/plan.toml" "$files/heldout.csv"
join evaluator evaluator "$site_key"
# The lab has its host's swap and core dump settings, and these digits are public.
as evaluator heldout seal heldout.csv -o digits.sealed --key-holder evaluator --max-runs 1 \
    --allow swap --allow core-dumps --allow visible-processes
[ -z "$form" ] || as evaluator heldout send digits.sealed --to centre
as evaluator heldout submit plan.toml
as evaluator heldout wait 1 --bundle digits.zip

step "The auditor verifies the bundle, with the evaluator's trust file"
give auditor "$homes/evaluator/digits.zip" "$homes/evaluator/.heldout/trust.toml"
as auditor heldout verify digits.zip --trust trust.toml

step "The operator's home holds neither data nor key"
"$(dirname "$(command -v heldout)")/python" "$(dirname "$0")/search.py" "$homes/evaluator" "$homes/operator"
