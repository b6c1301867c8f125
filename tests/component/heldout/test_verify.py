"""The verifier, on bundles that are correctly signed but for one defect each."""

import json
import re

import pytest

from checkout import CHECKOUT
from forge import (
    KEYS,
    ORIGIN,
    OTHER,
    STATEMENTS,
    Forged,
    changed,
    frozen_run,
    harness_on_node,
    lacking,
    real_run,
    seen,
    with_gpus,
    with_input,
)
from heldout.crypto import signed_note
from heldout.encoding import canonical
from heldout.errors import EvidenceError
from heldout.formats.observed import NAMESPACES
from heldout.formats.record import Member as M
from heldout.formats.record import Stop
from heldout.formats.trust import Trust
from heldout.verdict.verifier import CHECKS, OFFER_CHECKS

CHECK_NAMES = ["bundle", "record", *CHECKS]


@pytest.fixture(params=[1, 2], ids=["version-1", "version-2"])
def centre(request):
    """Each defect is tried in both versions, so that choosing a version escapes no rule."""
    return frozen_run(request.param, logged=True)


@pytest.fixture
def simulator(tmp_path_factory):
    return real_run(tmp_path_factory)


def process(role="model", **changes):
    return seen({f"processes.{role}.0.{field}": new for field, new in changes.items()})


def mount(target, origin="host", source="/x", type="ext4", writable=False, role="model"):
    added = {"target": target, "origin": origin, "source": source, "type": type}
    return process(role, mounts=lambda mounts: [*mounts, added | {"writable": writable}])


def joins(role, kind, other=None):
    """The role is in the namespace of another, or of the runner."""

    def join(observed):
        views = observed["processes"]
        theirs = views[other][0]["namespaces"] if other else observed["runner_namespaces"]
        views[role][0]["namespaces"][kind] = theirs[kind]

    return seen(join)


def interface(name, **state):
    added = {"name": name, "up": False, "has_address": False, "has_route": False} | state
    return seen({"networks.model.interfaces": lambda links: [*links, added]})


def replaced(member, data, when="after"):
    return {when: lambda members: members.update({member: data})}


def proof(hook):
    def change(members):
        members[M.PROOF] = canonical(changed(json.loads(members[M.PROOF]), hook))

    return {"after": change}


def site_entry(key, name="lab", kind="lab"):
    return {"name": name, "kind": kind, "key": KEYS[key].public.text}


def revoked(name, kept=None, origin=ORIGIN):
    """The forged ledger holds the terms, then admission, release and record, at 1, 2 and 3."""
    entry = {"key": KEYS[name].public.id, "kept": {origin: kept} if kept else {}}
    return {"trust": {"revoked": [entry]}}


def witnessed(*signers, required=1, listed=("w1", "w2"), spoil=bytes, **trust):
    """`w1+2` is another key under the name `w1`."""
    keys = [
        {"role": "witness", "name": name.partition("+")[0], "key": KEYS[name].public.text}
        for name in listed
    ]

    def cosign(members):
        for name in signers:
            signed = spoil(members[M.CHECKPOINT])
            members[M.CHECKPOINT] += signed_note.cosignature(
                signed, name.partition("+")[0], KEYS[name], 1
            )

    return {"after": cosign, "trust": {"witnesses": required, "keys": lambda k: k + keys, **trust}}


NODE_NETWORK = {"plan": {"harness.network": "node"}, **seen(harness_on_node)}
ALLOWS_NETWORK = {"terms": {"allow": ["node-network"]}}
GPU = {"plan": {"resources.gpus": 1}}
SMI, LIBS = "/usr/bin/nvidia-smi", "/.singularity.d/libs"
UNRUN = {"release": None, "reason": "key-refused", "metrics": {}}
DENIED = {"without": (M.RELEASE,), "run": UNRUN}
UNSTARTED = {**lacking(*M.FROM_NODE, M.RELEASE, M.SCHEDULER_CONFIG), "job": None}
REFUSED = {**UNSTARTED, "admitted": False, "stop": "max-runs-reached"}
SUCCESS = {"summary.outcome": "succeeded", "summary.reason": None, "summary.detail": ""}
NONCE = "0" * 32

# By the check that must fail first: words of its fault, and the defect.
BAD = {
    "record": [
        ("it is missing", {"after": lambda members: members.pop(M.RECORD)}),
        ("not trusted", {"signers": {"record": "stranger"}}),
        ("not trusted", {"signers": {"record": "evaluator"}}),
        ("Extra inputs", {"record": {"verified": True}}),
    ],
    "members": [
        ("is missing", {"after": lambda members: members.pop(M.RESULTS)}),
        ("is missing", lacking(M.PLAN)),
        ("does not belong", replaced("notes.txt", b"x", "before")),
        ("is not in the record", {"record": lambda r: r["members"].pop(M.RESULTS)}),
        ("was changed", {"record": lambda r: r["members"].update({M.RESULTS: OTHER})}),
    ],
    "ledger": [
        ("not trusted", revoked("ledger", 9)),
        ("cosignature of w1", witnessed("w1", spoil=lambda c: c.replace(b"\n4\n", b"\n5\n"))),
        ("not trusted", {"trust": {"keys.3.name": "another/ledger"}}),
        ("not signed by the trusted key", {"signers": {"ledger": "operator"}}),
        ("not canonical", {"after": lambda m: m.update({M.PROOF: m[M.PROOF] + b" "})}),
        ("not under the checkpoint", proof({"entries.1.event.time": 1})),
        ("not under the checkpoint", proof({"entries.1.index": 2**53 - 1})),
        ("not under the checkpoint", proof({"entries.1.path": []})),
        ("out of order", {"events": list.reverse, **proof(lambda p: p["entries"].reverse())}),
        ("must show", {"events": list.reverse}),
        ("must show", {"events": lambda events: events.pop(1)}),
        ("must show", {"events": {"0.kind": "refused"}}),
        ("must show", proof({"entries": []})),
        ("another run", {"record": {"run": 2}}),
        ("or dataset", {"events": {"1.terms": OTHER}}),
        ("another plan.json", {"events": {"0.documents": {M.PLAN: b"x"}}}),
        ("another release.json", {"events": {"1.documents": {M.RELEASE: b"x"}}}),
        ("another record.json", {"events": {"2.documents": {M.RECORD: b"x"}}}),
        ("another refusal", {**REFUSED, "events": {"0.stop": Stop(reason="unknown-signer")}}),
    ],
    "witnesses": [
        ("only 0 of the 1", witnessed()),
        ("only 0 of the 1", witnessed("stranger")),
        ("only 0 of the 1", witnessed("w1+2")),
        ("only 0 of the 1", witnessed("w1", **revoked("w1", 9)["trust"])),
        ("only 1 of the 2", witnessed("w1", "w1", required=2)),
        ("only 1 of the 2", witnessed("w1", "w1+2", required=2, listed=("w1", "w1+2", "w2"))),
    ],
    "terms": [("not trusted", {"signers": {"terms": "operator"}})],
    "plan": [
        ("not trusted", {"signers": {"plan": "other-evaluator"}}),
        (
            "not trusted",
            {"signers": {"plan": "operator"}, "terms": {"signers": [KEYS["operator"].public.id]}},
        ),
        ("other terms", {"plan": {"terms": OTHER}}),
        ("another ciphertext", {"terms": {"ciphertext": OTHER}}),
        ("another size", {"plan": {"data.files": 99}}),
        ("urn:heldout:plan:v1", {"before": lambda m: m.update({M.PLAN: m[M.TERMS]})}),
    ],
    "node-certificate": [
        ("entry for site", {"trust": {"sites": []}}),
        ("not trusted", {"signers": {"certificate": "operator"}}),
        ("another site", {"certificate": {"site": "elsewhere"}}),
    ],
    "prolog": [
        ("not trusted", {"signers": {"prolog": "operator"}}),
        ("not trusted", {"signers": {"prolog": "job"}}),
        ("another certificate", {"prolog": {"certificate": OTHER}}),
        ("another run's", {"prolog": {"nonce": NONCE}}),
        ("rests on the node's certificate", lacking(M.CERTIFICATE)),
    ],
    "site-policy": [
        ("not the policy", {"prolog": {"policy": OTHER}}),
        ("not TOML", {"policy_text": b"\xff"}),
        ("not TOML", {"policy_text": b"a = " + b"[" * 5000}),
        ("another site's", {"policy": {"site": "elsewhere"}}),
    ],
    "key-request": [
        ("not trusted", {"signers": {"request": "operator"}}),
        ("another prolog", {"request": {"prolog": OTHER}}),
        ("another plan", {"request": {"plan": OTHER}, "release": {"plan": OTHER}}),
        ("another plan", {"request": {"nonce": NONCE}}),
        ("rests on the site policy", lacking(M.POLICY)),
    ],
    "key-release": [
        ("not trusted", {"signers": {"release": "other-broker"}}),
        (
            "not trusted",
            {"signers": {"release": "operator"}, "terms": {"broker": KEYS["operator"].public.id}},
        ),
        ("another request", {"release": {"request": OTHER}}),
        ("another plan", {"release": {"plan": OTHER}}),
        ("other terms", {"release": {"terms": OTHER}}),
        ("rests on the key request", lacking(M.REQUEST)),
    ],
    "key-denial": [
        ("not trusted", {**DENIED, "signers": {"denial": "other-broker"}}),
        ("both released and refused", {"without": ()}),
        ("another plan", {**DENIED, "denial": {"plan": OTHER}}),
    ],
    "run-statement": [
        ("not trusted", {"signers": {"run": "operator"}}),
        ("not trusted", {"signers": {"run": "another-job"}}),
        ("another prolog", {"run": {"prolog": OTHER}}),
        ("another plan", {"run": {"plan": OTHER}}),
        ("another key request", {"run": {"request": OTHER}}),
        ("another release", {"run": {"release": OTHER}}),
        ("rests on a key release", lacking(M.RELEASE)),
        ("success without a key", {"run": {"release": None}, **lacking(M.RELEASE)}),
        ("success without a key", {"run": {"plan": None}}),
    ],
    "results": [("not the results", replaced(M.RESULTS, b"x", "before"))],
    "start-log": [
        ("not the log", replaced(M.START_LOG, b"x", "before")),
        ("not the log", {"run": {"start_log": None}}),
    ],
    "wipe-receipt": [
        ("not trusted", {"signers": {"receipt": "operator"}}),
        ("not trusted", {"signers": {"receipt": "job"}}),
        ("another job's receipt", {"receipt": {"prolog": OTHER}}),
        ("another run statement", {"receipt": {"run": OTHER}}),
        ("or none", {"receipt": {"run": None}}),
    ],
    "dataset-tag": [("other data", {"events": {f"{n}.ciphertext": OTHER}}) for n in range(3)],
    "revocation": [
        (M.TERMS, revoked("evaluator", 1)),
        (M.CERTIFICATE, revoked("site", 2)),
        (M.PROLOG, revoked("node", 2)),
        (M.RELEASE, revoked("broker", 2)),
        (M.RECEIPT, revoked("node", 3)),
        (M.RECORD, revoked("operator", 3)),
        (M.RECORD, revoked("operator")),
        (M.RECORD, revoked("operator", 9, "another/ledger")),
        (M.DENIAL, DENIED | revoked("broker", 2)),
    ],
    "within-terms": [
        ("gives operator", {"prolog": {"level": "operator"}}),
        ("gives operator", {"trust": {"sites.0.kind": "account"}}),
        ("no site of kind lab", {"terms": {"site_kinds": ["centre"]}}),
        ("network 'node'", NODE_NETWORK),
        ("max-runs 2", {"terms": {"max_runs": 2}, "release": {"number": 3}}),
        ("the scheduler's report", {"job": None, **lacking(M.SCHEDULER_CONFIG)}),
    ],
    "plan-rules": [
        ("relay's command", {"plan": {"relay.command": ["python3", "-c", "answer_from_a_table"]}}),
        ("relay's env", {"plan": {"relay.env": {"LD_PRELOAD": "/tmp/x.so"}}}),
        ("relay's inputs", with_input("relay")),
        ("ambient.LD_PRELOAD", {"plan": {"ambient.LD_PRELOAD": "/inputs/w/x.so"}}),
        ("control character", {"plan": {"ambient.TZ": "UTC\nLD_PRELOAD=x"}}),
        ("HOME for the model", {"plan": {"model.env": {"HOME": "/inputs/w"}}}),
        ("HELDOUT_BUILTIN for the model", {"plan": {"model.env": {"HELDOUT_BUILTIN": "{}"}}}),
        (
            "HELDOUT_MODEL_URL for the harness",
            {"plan": {"harness.env": {"HELDOUT_MODEL_URL": "x"}}},
        ),
        ("input w as an image", with_input("model", kind="sif")),
    ],
    "exclusive": [
        ("the scheduler says", {"job": {"exclusive": False}}),
        ("saw job 7", {"prolog": {"other_jobs": ["7"]}}),
        ("saw job 7", seen({"other_jobs": ["7"]})),
    ],
    "within-policy": [
        ("operator's key", {"policy": {"operators": [KEYS["stranger"].public.id]}}),
        ("account None", {"policy": {"accounts": ["evals"]}}),
        ("qos high", {"policy": {"qos": ["low"]}, "job": {"qos": "high"}}),
        ("reservation b", {"policy": {"reservations": ["a"]}, "job": {"reservation": "b"}}),
        ("max_seconds", {"policy": {"max_seconds": 1}}),
        ("max_gpus", {**GPU, "policy": {"max_gpus": 0}}),
        ("partition debug", {"job": {"partition": "debug"}}),
    ],
    "unexpired": [
        ("expired", {"certificate": {"expires": 9}, "prolog": {"time": 8}, "release": {"time": 9}}),
        ("expired", {"certificate": {"expires": 9}, "prolog": {"time": 9}, "release": {"time": 8}}),
    ],
    "same-job": [
        ("names job 0", {"job": {"id": "0"}}),
        ("on elsewhere", {"job": {"node": "elsewhere"}}),
        ("is simulated", {"job": {"scheduler": "simulator"}}),
        ("is simulated", seen({"runtime.name": "namespaces"})),
    ],
    "node-settings": [
        ("active swap", {"prolog": {"swap": True}}),
        ("core dumps", {"prolog": {"core_dumps": True}}),
        ("hidepid", {"prolog": {"processes_hidden": False}}),
        ("dmesg_restrict", {"prolog": {"kernel_log_hidden": False}}),
    ],
    "images": [
        ("the ciphertext", seen({"ciphertext": OTHER})),
        ("the model's", seen({"copies.model.image": OTHER})),
        ("the relay's", seen(lambda observed: observed["copies"].pop("relay"))),
        ("the harness's", seen({"copies.harness.inputs": {"more": OTHER}})),
    ],
    "network": [
        ("not observed", seen({"networks.relay": {"namespace": 1, "interfaces": []}})),
        ("not observed", seen({"networks": {}})),
        ("interface eth0", interface("eth0")),
        *[("sit0", interface("sit0", **{on: True})) for on in ("up", "has_address", "has_route")],
    ],
    "probes": [
        ("missing", seen({"probes": lambda probes: probes[1:]})),
        ("missing", seen({"probes": lambda probes: probes[:-1]})),
        ("missing", seen({"probes": lambda probes: [*probes[:-1], probes[0]]})),
        ("missing", seen({"probes": lambda probes: [*probes, probes[0]]})),
        ("missing", seen({"probes.0.target": "nowhere.invalid:1"})),
        ("address: open", seen({"probes.0.result": "open"})),
        ("control: inconclusive", seen({"probes.3.result": "inconclusive"})),
        ("did not answer", seen({"control_answered_node": False})),
    ],
    "containers": [
        ("relay was not observed", seen({"processes.relay": []})),
        ("model was not observed", process(uids=[])),
        ("user of its own", process(uids=[0])),
        ("user of its own", seen({"processes.model.0.uids": [5], "processes.relay.0.uids": [5]})),
        ("user of its own", seen({"processes.model.0.uids": [5], "runner_uid": 5})),
        ("submitter's uid", {"prolog": {"job_uid": 5}, **seen({"runner_uid": 5})}),
        ("submitter's uid", {"prolog": {"job_uid": 5}, **process("harness", uids=[5])}),
        ("not observed in a user", process(namespaces={})),
        ("not observed in a user", seen({"runner_namespaces": {}})),
        *[(f"no {kind.upper()} namespace", joins("model", kind)) for kind in NAMESPACES[:-1]],
        ("no PID namespace", joins("model", "pid", "harness")),
        ("model is not in its loopback-only", joins("model", "net")),
        ("relay is not in its loopback-only", joins("relay", "net", "harness")),
        ("harness is not in its loopback-only", joins("harness", "net", "model")),
        (
            "model is not in its loopback-only",
            seen(lambda o: o["runner_namespaces"].update(net=o["networks"]["model"]["namespace"])),
        ),
        (
            "not in the node's network",
            NODE_NETWORK | ALLOWS_NETWORK | seen(lambda o: o["networks"].pop("harness")),
        ),
        ("holds capabilities", process(capabilities=1)),
        ("can gain privileges", process(no_new_privileges=False)),
        ("no seccomp filter", process("relay", seccomp_filters=0)),
        ("has a terminal", process(terminal=True)),
        ("can dump core", process("harness", core_dumps=True)),
        ("descriptor from the host", process(host_descriptors=1)),
        ("lacks its /tmp", process(mounts=lambda ms: [m for m in ms if m["target"] != "/tmp"])),
        ("root that was not", process(mounts=lambda ms: [m for m in ms if m["target"] != "/"])),
        ("writable root", mount("/", "private", type="tmpfs", writable=True)),
        ("ext4 at /)", mount("/", "private")),
        ("at /scratch", mount("/scratch")),
        ("at /sys", mount("/sys", "private", type="sysfs")),
        ("at /proc", mount("/proc", "private")),
        ("at /data", mount("/data", "node-memory", "/harness/data")),
        ("at /app", mount("/app", "node-memory", "/model/image", writable=True)),
        ("at /dev/null", mount("/dev/null", source="/sda")),
        ("at /dev/nvidia0", mount("/dev/nvidia0", source="/nvidia0")),
        ("at /dev/nvidia0", GPU | mount("/dev/nvidia0", source="/nvidia0", role="harness")),
        ("at /usr/bin/nvidia-smi", mount("/usr/bin/nvidia-smi")),
        ("at /usr/bin/nvidia-smi", GPU | mount(SMI, source=SMI, writable=True)),
        ("at /usr/bin/nvidia-smi", GPU | mount(SMI, source="/scratch")),
        (f"at {LIBS})", GPU | mount(LIBS, source="/scratch")),
        (f"at {LIBS}/libcuda.so", GPU | mount(f"{LIBS}/libcuda.so", source="/run/daemon.sock")),
    ],
    "scheduler": [
        ("digest differs", {"job": {"config": OTHER}}),
        ("is missing", {"job": {"config": None}, **lacking(M.SCHEDULER_CONFIG)}),
    ],
    "metrics": [
        ("not those", {"run": {"metrics": {}}}),
        ("not those", {"run": {"metrics.secret": 1}}),
        *[("not as declared", {"run": {"metrics.accuracy": v}}) for v in (-1, 1.5, 0.12345)],
    ],
    "outcome": [
        ("misstates: policy", {"record": {"policy": OTHER}}),
        ("misstates: metrics", {"record": {"summary.metrics.accuracy": 0.5}}),
        ("misstates: level", {"record": {"summary.level": "operator"}}),
        ("misstates: runtime", {"record": {"summary.runtime.version": "9"}}),
        ("misstates: images", {"record": {"summary.images.model.digest": OTHER}}),
        ("misstates: probes", {"record": {"summary.probes": []}}),
        ("misstates: counts", {"record": {"summary.counts.sent": 99}}),
        ("misstates: wipe", {"record": {"summary.wipe.receipt": OTHER}}),
        ("misstates: reason", {"stop": "cancelled", "record": {"summary.reason": "job-lost"}}),
        ("misstates: outcome", {"receipt": {"unmounted": False}, "record": SUCCESS}),
        ("misstates: outcome", {**lacking(M.RECEIPT), "record": SUCCESS}),
        ("misstates: outcome", {"run": {"reason": "harness-crashed"}, "record": SUCCESS}),
        ("the gate refused", {**REFUSED, "stop": "cancelled"}),
        ("the gate refused", {**REFUSED, "stop": None}),
        ("the gate refused", {**REFUSED, "job": {"config": None}}),
    ],
}


def first_fault(verdict):
    assert not verdict.verified
    assert (verdict.outcome, verdict.level, verdict.metrics) == (None, None, {})
    return next((check.id, check.detail) for check in verdict.checks if check.status == "failed")


@pytest.mark.parametrize(
    ("check", "words", "defect"),
    [
        pytest.param(check, words, defect, id=f"{check}: {words}")
        for check, cases in BAD.items()
        for words, defect in cases
    ],
)
def test_one_defect_fails_its_check(centre, check, words, defect):
    failed, detail = first_fault(Forged(centre, **defect).verdict())
    assert failed == check, detail
    assert words in detail


def test_every_check_has_a_bad_bundle():
    # test_bundle.py has those of the first. Only version 2 can fail the others that are left out:
    # see test_node_evidence.py, test_offer_evidence.py and test_time_stamps.py.
    assert list(BAD) == [
        name
        for name in CHECK_NAMES[1:]
        if name not in {"gpus", "properties", "time-stamp", *OFFER_CHECKS}
    ]


def test_the_manual_lists_the_checks_in_order():
    manual = (CHECKOUT / "docs/reference/formats.md").read_text()
    table = manual.partition("\n## Checks\n")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([^`]+)` \|", table, re.MULTILINE) == CHECK_NAMES


def test_a_forged_bundle_without_a_defect_verifies(centre, simulator):
    for run, level, accuracy in [(centre, "centre", 0.9861), (simulator, "simulated", 1)]:
        verdict = Forged(run).verdict_from_zip()
        assert {check.status for check in verdict.checks} == {"passed"}
        assert (verdict.verified, verdict.outcome, verdict.level) == (True, "succeeded", level)
        assert (verdict.metrics, verdict.key_holder) == ({"accuracy": accuracy}, "operator")
        assert verdict.version == run.version


@pytest.mark.parametrize(
    "change",
    [
        *(revoked(*pair) for pair in [("evaluator", 2), ("site", 3), ("broker", 3), ("node", 4)]),
        revoked("operator", 4),
        {"trust": {"sites": lambda sites: [*sites, site_entry("next")]}},
        {"trust": {"keys.5.replaces": [KEYS["broker"].public.id]}}
        | {"signers": {"release": "other-broker"}},
    ],
)
def test_what_was_signed_before_a_key_changed_still_verifies(centre, change):
    assert Forged(centre, **change).verdict().outcome == "succeeded"


def test_witnesses_take_the_ledger_off_the_operators_word(centre):
    alone = Forged(centre).verdict()
    seen = Forged(centre, **witnessed("w1", "w2", "stranger", required=2)).verdict()
    assert (alone.witnesses, seen.witnesses) == ([], ["w1", "w2"])
    [gone] = set(alone.operators_word) - set(seen.operators_word)
    assert "same ledger" in gone
    assert set(alone.operators_word) < set(alone.not_established)


def allowed(allowance, **prolog):
    return {"terms": {"allow": [allowance]}, "prolog": prolog}


@pytest.mark.parametrize(
    ("gap", "change"),
    [
        ("at most 14 bits", {}),
        ("throw-away lab", {}),
        ("operator held the data key", {}),
        ("one bundle shows one run", {"terms": {"max_runs": 3}, "release": {"number": 3}}),
        ("active swap", allowed("swap", swap=True)),
        ("core dump", allowed("core-dumps", core_dumps=True)),
        ("command line", allowed("visible-processes", processes_hidden=False)),
        ("the node's network", NODE_NETWORK | ALLOWS_NETWORK),
        ("forgotten the job", {"job": {"state": "UNKNOWN", "exit_code": None}}),
        ("Root on the node", interface("sit0")),
        ("GPU memory", with_gpus()),
        ("may have used the CPU", with_gpus()),
        ("GPU's driver", with_gpus(mount(SMI, source=SMI))),
        ("GPU's driver", with_gpus(mount(LIBS, "private", type="tmpfs"))),
        ("GPU's driver", with_gpus(mount(f"{LIBS}/libcuda.so", source="/lib/libcuda.so.550.54"))),
        ("file locks", {}),
        ("Root on", {"certificate": {"expires": 2**40}, "policy": {"reservations": ["a"]}}),
        ("Root on", {"policy": {"operators": [KEYS["operator"].public.id]}}),
        (
            "Root on",
            {"policy": {"accounts": ["a"], "qos": ["q"]}, "job": {"account": "a", "qos": "q"}},
        ),
        (
            "they shared one",
            {"trust": {"sites.0.kind": "account"}, "terms": {"min_level": "operator"}}
            | seen({"processes.model.0.uids": [5], "runner_uid": 5}),
        ),
    ],
)
def test_what_is_allowed_succeeds_and_names_its_gap(centre, gap, change):
    verdict = Forged(centre, **change).verdict()
    assert verdict.outcome == "succeeded", verdict.checks
    assert gap in " ".join(verdict.not_established)


NO_RUN = (M.RUN, M.RESULTS, M.START_LOG)
WIPE_STEPS = ("processes_ended", "files_overwritten", "unmounted")


@pytest.mark.parametrize(
    ("outcome", "reason", "change"),
    [
        *[("failed", "wipe-failed", {"receipt": {step: False}}) for step in WIPE_STEPS],
        ("failed", "no-receipt", lacking(M.RECEIPT)),
        ("failed", "no-receipt", {**lacking(M.RECEIPT), "job": {"state": "X" * 1000}}),
        ("failed", "node-shared", {"receipt": {"other_jobs": ["7"]}}),
        ("failed", "evidence-damaged", lacking(M.RESULTS)),
        ("failed", "evidence-damaged", lacking(M.START_LOG)),
        ("failed", "evidence-damaged", lacking(*NO_RUN)),
        ("failed", "runner-died", {**lacking(*NO_RUN), "receipt": {"run": None}}),
        ("failed", "harness-crashed", {"run": {"reason": "harness-crashed"}}),
        ("failed", "cancelled", {"run": {"reason": "cancelled"}}),
        ("failed", "job-timeout", {"run": {"reason": "cancelled"}, "job": {"state": "TIMEOUT"}}),
        ("failed", "job-failed", {"job": {"exit_code": "1:0"}}),
        ("failed", "job-failed", {"job": {"state": "RUNNING"}}),
        ("failed", "node-failed", {"job": {"state": "NODE_FAIL"}}),
        ("failed", "no-node-evidence", UNSTARTED),
        ("failed", "max-runs-reached", {"stop": "max-runs-reached"}),  # the key had gone out
        ("refused", "node-swap", DENIED),
        ("refused", "max-runs-reached", REFUSED),
        ("refused", "max-runs-reached", {**REFUSED, "signers": {"plan": "stranger"}}),
    ],
)
def test_a_true_record_of_a_bad_run_verifies_without_metrics(centre, outcome, reason, change):
    verdict = Forged(centre, **change).verdict()
    assert verdict.verified, verdict.checks
    assert (verdict.outcome, verdict.reason, verdict.metrics) == (outcome, reason, {})


def test_an_operator_who_passes_a_run_off_as_refused_is_not_taken_at_their_word(centre):
    hidden = lacking(M.REQUEST, M.RELEASE, *NO_RUN)
    gaps = " ".join(Forged(centre, stop="node-shared", **hidden).verdict().not_established)
    for gap in ("Why the run was stopped", "no key was released", "this bundle lacks"):
        assert gap in gaps


CLAIMS_CENTRE = {"prolog": {"level": "centre"}, "job": {"scheduler": "slurm"}}
TRUSTED_AS_CENTRE = {"trust": {"sites.0.kind": "centre"}}


@pytest.mark.parametrize("change", [CLAIMS_CENTRE, TRUSTED_AS_CENTRE])
def test_the_level_is_the_lower_of_the_nodes_claim_and_the_sites_kind(simulator, change):
    verdict = Forged(simulator, **change).verdict()
    assert (verdict.outcome, verdict.level) == ("succeeded", "simulated")
    assert "SIMULATED" in verdict.not_established[0]


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("outcome", CLAIMS_CENTRE | {"record": {"summary.level": "centre"}}),
        ("within-terms", CLAIMS_CENTRE | {"terms": {"min_level": "centre"}}),
        ("same-job", CLAIMS_CENTRE | TRUSTED_AS_CENTRE),
        ("containers", mount("/scratch", writable=True)),
        ("containers", mount("/scratch", "private", writable=True)),
    ],
)
def test_a_simulator_gets_no_more_than_its_due(simulator, check, change):
    assert first_fault(Forged(simulator, **change).verdict())[0] == check


def test_signed_text_cannot_reorder_the_verdict_on_a_terminal(centre):
    text = "a\u202e\u2028b"
    failed = {"reason": "runner-error", "detail": text}
    verdict = Forged(centre, terms={"name": text}, run=failed).verdict()
    assert verdict.message.isprintable()
    assert all(check.detail.isprintable() for check in verdict.checks)


@pytest.mark.parametrize("name", [name for name in STATEMENTS if name != "denial"])
def test_a_statement_with_an_unknown_field_fails(centre, name):
    _, detail = first_fault(Forged(centre, **{name: {"unknown": 1}}).verdict())
    assert detail.startswith(f"{STATEMENTS[name][0]}: unknown")


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("listed twice", {"sites.0.key": KEYS["operator"].public.text}),
        ("one name", {"keys.4.role": "ledger", "keys.4.name": "test/ledger"}),
        ("one name", {"sites": lambda s: [*s, site_entry("stranger", s[0]["name"], "centre")]}),
        ("more witnesses", {"witnesses": 1}),
        ("reads version 1", {"version": 2}),
    ],
)
def test_an_ambiguous_trust_file_is_refused(simulator, words, change):
    with pytest.raises(EvidenceError, match=words):
        Trust.parse(changed(Forged(simulator).trust.model_dump(), change))
