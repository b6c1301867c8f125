"""Signs the statements of a real run afresh, under test keys, with a hook at every step.

The links between statements, the record and the ledger are all made anew, so a bundle has only
the defect that its hook gave it. A hook is a function that changes a value in place, or a table
of dotted paths and new values, in which a function stands for what it makes of the old value.

Hooks see a statement of any version laid out as in version 1, so that one table of defects serves
every version. Version 2's own fields, such as `label` and `manifest`, are there too.
"""

import copy
import io
import tarfile
import tempfile
import time
import tomllib
import warnings
import zipfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tomli_w

from checkout import CHECKOUT
from heldout import bundle
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import read_json, sha256
from heldout.formats.node import Certificate, Denial, KeyRequest, Prolog, Receipt, Release
from heldout.formats.node import RunStatement as Run
from heldout.formats.plan import Plan, Terms
from heldout.formats.record import Job, Member, Record, Stop
from heldout.formats.trust import Trust
from heldout.formats.v1.convert import downgraded
from heldout.verdict import chain, result
from heldout.verdict.summary import summarise
from heldout_control.ledger import export
from heldout_control.ledger.cosignatures import Cosignatures
from heldout_control.ledger.log import Ledger
from rig import ECHO_MODEL, Desk, flat

KEYS = defaultdict(PrivateKey.generate)
ORIGIN = "test/ledger"
OTHER = sha256(b"something else")
MANIFEST = sha256(b"a manifest")  # of each folder that a hook adds, unless it gives one
BASE = sha256(b"a base image")
CGROUP = sha256(b"the job's cgroup")
ROLES = ("model", "relay", "harness")
# By hook: the member, its format and its rightful signer.
STATEMENTS = {
    "terms": (Member.TERMS, Terms, "evaluator"),
    "plan": (Member.PLAN, Plan, "evaluator"),
    "certificate": (Member.CERTIFICATE, Certificate, "site"),
    "prolog": (Member.PROLOG, Prolog, "node"),
    "request": (Member.REQUEST, KeyRequest, "job"),
    "release": (Member.RELEASE, Release, "broker"),
    "denial": (Member.DENIAL, Denial, "broker"),
    "run": (Member.RUN, Run, "job"),
    "receipt": (Member.RECEIPT, Receipt, "node"),
    "record": (Member.RECORD, Record, "operator"),
}
# So that the forged runs are the same on any host.
_SOUND_NODE = {
    "swap": False,
    "core_dumps": False,
    "processes_hidden": True,
    "kernel_log_hidden": True,
}


@dataclass(frozen=True)
class RealRun:
    desk: Desk | None  # None for the frozen run
    bundle: Path | None
    members: dict[str, bytes]
    version: int = 2

    def says(self, member):
        return flat(read_json(dsse.split(self.members[member])[0])["predicate"])


def _listed(body):
    """A statement that `flat` laid out, as version 2 writes it."""
    body = copy.deepcopy(body)
    if "relay" in body and "nonce" in body:
        sealed = {"name": "data", "extent": body.pop("data")}
        sealed |= {name: body.pop(name) for name in ("terms", "ciphertext")}
        parts = {role: body.pop(role) for role in ROLES}
        containers = [{"name": role, "role": role} | part for role, part in parts.items() if part]
        if service := body.pop("service", None):
            containers += [service, containers[1] | {"name": "relay-judge"}]
        if sandbox := body.pop("sandbox", None):
            containers.append(sandbox)
        for part in containers:
            for blob in (part["image"], *part["inputs"].values()):
                blob.setdefault("manifest", MANIFEST if blob["kind"] == "folder" else None)
        return {"sealed": [sealed], "containers": containers} | body
    if observed := body.get("observed"):
        ciphertext = observed.pop("ciphertext")
        observed.setdefault("ciphertexts", {"data": ciphertext} if ciphertext else {})
    return body


def _observe_as_version_2(observed):
    """Add what a runner sees only for a plan of version 2 to what the frozen run's saw."""
    observed["cgroups"] = {"job": CGROUP, "runner": CGROUP}
    mount = {"origin": "node-memory", "type": "tmpfs", "writable": False}
    for role, views in observed["processes"].items():
        for view in views:
            view["cgroup"] = CGROUP
            for name, target in (("sys", "/sys"), ("hosts", "/etc/hosts")):
                view["mounts"].append(mount | {"source": f"/{role}/{name}", "target": target})


_MADE = {}


def real_run(tmp_path_factory, lab=None):
    """A run that succeeded, made once a session. Its model logs, so that it has that member."""
    if lab not in _MADE:
        _MADE[lab] = _run(Desk(tmp_path_factory.mktemp("real-run"), lab))
    return _MADE[lab]


@cache
def frozen_run(version=1, logged=False):
    """The lab's run of the digits in the frozen sample, to be signed afresh in this version.

    With `logged`, it has a start-up log, as `real_run` does.
    """
    with tarfile.open(CHECKOUT / "tests/frozen/v1.tar.xz") as sample:
        data = sample.extractfile("./lab.zip").read()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members |= {Member.START_LOG: b"loading\n"} if logged else {}
    return RealRun(None, None, members, version)


def _run(desk):
    ran = desk.run(desk.plan("print('loading', flush=True)\n" + ECHO_MODEL))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    with zipfile.ZipFile(ran.bundle) as archive:
        return RealRun(desk, ran.bundle, {n: archive.read(n) for n in archive.namelist()})


def zipped(pairs, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w", compression) as out:
        for name, data in pairs:
            out.writestr(name, data)
    return file.getvalue()


def lacking(*members):
    return {"without": (Member.DENIAL, *members)}


def seen(changes):
    """A change in what the runner observed."""
    return {"request": {"observed": lambda observed: changed(observed, changes)}}


def harness_on_node(observed):
    del observed["networks"]["harness"]
    for view in observed["processes"]["harness"]:
        view["namespaces"]["net"] = observed["runner_namespaces"]["net"]


def on_base(*roles, base=BASE):
    """The runner saw these folder images at /app, on the site's base image."""

    def observe(observed):
        observed["runtime"]["base_image"] = base
        mount = {"origin": "node-memory", "type": "tmpfs", "writable": False, "target": "/app"}
        for role in roles:
            for view in observed["processes"][role]:
                view["mounts"].append(mount | {"source": f"/{role}/image"})

    return observe


def with_gpus(then=None, count=1, role="model"):
    """The plan asks for NVIDIA GPUs, and the runner saw them. `then` is a further `seen`."""

    def observe(observed):
        devices = [f"/dev/nvidia{number}" for number in range(count)]
        if "cgroups" in observed:  # as from version 2
            gpu = {"vendor": "nvidia", "model": "NVIDIA H100", "driver": "570.86.15"}
            observed["gpus"] = [gpu | {"device": device} for device in devices]
        sources = {path: path[4:] for path in (*devices, "/dev/nvidiactl", "/dev/nvidia-uvm")}
        sources["/.singularity.d/libs/libcuda.so.1"] = "/usr/lib/libcuda.so.570.86.15"
        for view in observed["processes"][role]:
            for target, source in sources.items():
                mount = {"origin": "host", "type": "tmpfs", "writable": target.startswith("/dev")}
                view["mounts"].append(mount | {"source": source, "target": target})
        if then:
            observed.update(then["request"]["observed"](observed))

    return {"plan": {"resources.gpus": count}, **seen(observe)}


def with_input(role, **blob):
    """The plan gives the role an input named `w`, and the runner saw it in place."""

    def observe(observed):
        observed["copies"][role]["inputs"] = {"w": OTHER}
        mount = {"origin": "node-memory", "type": "tmpfs", "writable": False}
        for view in observed["processes"][role]:
            view["mounts"].append(mount | {"source": f"/{role}/inputs", "target": "/inputs"})

    pinned = {"kind": "folder", "digest": OTHER, "size": 10240, "files": 1} | blob
    return {"plan": {f"{role}.inputs": {"w": pinned}}, **seen(observe)}


def changed(value, hook):
    value = copy.deepcopy(value)
    if callable(hook):
        hook(value)
        return value
    for path, new in hook.items():
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
        holder = value
        for step in steps:
            holder = holder[step]
        holder[last] = new(holder[last]) if callable(new) else new
    return value


class Forged:
    """One bundle and its trust file.

    Hooks: each name in STATEMENTS, and `attestation`, `policy`, `job`, `trust`, `before` (the
    members that the operator is about to record), `events` (the ledger's) and `after` (the
    finished members). A statement's hook sees it as `flat` lays it out. The same name with
    `_as_signed` sees it as it is about to be signed, once the forger has read what it needs.
    `versions` maps a statement's hook to another version than the run's.
    `signers` maps a hook's name, or `ledger`, to another key's name. The members in `without` are
    signed and linked to, but left out. `stop` and `admitted` go into the record.
    """

    def __init__(
        self,
        real,
        *,
        signers=(),
        versions=(),
        without=(Member.DENIAL,),
        stop=None,
        admitted=True,
        **hooks,
    ):
        self._real, self._signers, self._hooks = real, dict(signers), hooks
        self._versions, self._containers = dict(versions), []
        self._stop, self._admitted = stop and Stop(reason=stop), admitted
        self.members = dict(real.members)
        self.trust = self._trust()
        self._sign_statements()
        for name in (*without, *Member.UNLISTED):
            self.members.pop(name, None)
        self.members = self._hooked("before", self.members)
        self._sign_record()
        self._log()
        self.members = self._hooked("after", self.members)
        assert not self._hooks, "no such hook"

    def verdict(self, demands=result.NO_DEMANDS):
        digests = {name: sha256(data) for name, data in self.members.items()}
        return result.verify(self.members, digests, self.trust, demands)

    def verdict_from_zip(self):
        read = bundle.read_from(io.BytesIO(zipped(self.members.items())))
        return result.verify(read.content, read.digests, self.trust)

    def _hooked(self, name, value):
        return changed(value, self._hooks.pop(name, {}))

    def _trust(self):
        site = self._real.says(Member.PLAN)["site"]
        kind = "simulator" if self._real.says(Member.PROLOG)["level"] == "simulated" else "lab"
        # Trusted in their roles, but not named by the terms.
        spare = {"other-evaluator": "evaluator", "other-broker": "broker"}
        roles = {role: role for role in ("operator", "evaluator", "broker", "ledger")} | spare
        keys = [
            {"role": role, "name": ORIGIN if role == "ledger" else n, "key": KEYS[n].public.text}
            for n, role in roles.items()
        ]
        sites = [{"name": site, "kind": kind, "key": KEYS["site"].public.text}]
        return Trust.parse(self._hooked("trust", {"version": 1, "keys": keys, "sites": sites}))

    def _sign(self, name, **fields):
        member, kind, signer = STATEMENTS[name]
        said = self._real.says(member) if member in self._real.members else {}
        version = self._version_of(name)
        if kind is KeyRequest and version > 1 and self._real.desk is None:
            _observe_as_version_2(said["observed"])
        body = self._hooked(name, said | fields)
        if kind is Terms:
            self._ciphertext = body["ciphertext"]
        if version > 1:
            body = self._in_version_2(kind, body)
        if kind is Plan:
            listed = {s["name"]: s["ciphertext"] for s in body.get("sealed", ())}
            subjects = listed if version > 1 else {"ciphertext": body["ciphertext"]}
        elif kind is Record:
            subjects = body["members"]
        elif kind is Certificate:
            subjects = {"key": sha256(PublicKey.from_text(body["key"]).raw)}
        else:
            subjects = {kind.SUBJECT: body[kind.SUBJECT]}
        body = self._hooked(f"{name}_as_signed", body)
        key = KEYS[self._signers.get(name, signer)]
        self.members[member] = dsse.sign(key, dsse.statement(kind.KIND, subjects, body, version))
        return sha256(self.members[member])

    def _version_of(self, name):
        latest = 1 if name == "terms" else max(STATEMENTS[name][1].VERSIONS)
        return self._versions.get(name, min(self._real.version, latest))

    def _in_version_2(self, kind, body):
        """The runner found the manifests that the forger itself put into the plan."""
        body = _listed(body)
        if kind is Plan:
            self._containers = body["containers"]
        for part in self._containers if kind is KeyRequest else ():
            blobs = {f"inputs/{n}": b for n, b in part["inputs"].items()} | {"image": part["image"]}
            added = {path: MANIFEST for path, b in blobs.items() if b["manifest"] == MANIFEST}
            if copies := body["observed"]["copies"].get(part["name"]):
                copies["manifests"] = added | copies.get("manifests", {})
        return body

    def _sign_statements(self):
        sign, evaluator, broker = self._sign, KEYS["evaluator"].public, KEYS["broker"].public
        policy = self._hooked("policy", tomllib.loads(self.members[Member.POLICY].decode()))
        text = self._hooks.pop("policy_text", tomli_w.dumps(policy).encode())
        self.members[Member.POLICY] = text
        now = int(time.time())
        terms = sign("terms", signers=[evaluator.id], broker=broker.id, allow=[])
        plan = sign("plan", terms=terms)
        certificate = sign("certificate", key=KEYS["node"].public.text)
        links = {"certificate": certificate, "policy": sha256(text), "time": now}
        prolog = sign("prolog", job_key=KEYS["job"].public.text, **links, **_SOUND_NODE)
        request = sign("request", plan=plan, prolog=prolog, **self._attested(prolog))
        release = sign("release", request=request, plan=plan, terms=terms, time=now)
        sign("denial", request=request, plan=plan, reason="node-swap", detail="")
        log = sha256(self.members[Member.START_LOG]) if Member.START_LOG in self.members else None
        run = sign("run", prolog=prolog, plan=plan, request=request, release=release, start_log=log)
        sign("receipt", prolog=prolog, run=run)

    def _attested(self, prolog):
        """The fields of a key request that carry the prolog's second statement."""
        if self._version_of("request") == 1:
            return {}
        said = self._hooked("attestation", {"prolog": prolog, "clears_freed_memory": False})
        key = KEYS[self._signers.get("attestation", "node")]
        statement = dsse.statement("attestation", {"prolog": said["prolog"]}, said, 2)
        return {"attestation": dsse.sign(key, statement).decode()}

    def _sign_record(self):
        digests = {name: sha256(data) for name, data in self.members.items()}
        job = self._hooks.pop("job", {})
        job = None if job is None else changed(self._real.says(Member.RECORD)["job"], job)
        evidence = chain.Evidence(self.trust, self.members, digests)
        chain.follow_all(evidence)
        summary = summarise(evidence, job and Job.parse(job), self._stop)
        self._sign(
            "record",
            run=1,
            admitted=self._admitted,
            policy=evidence.prolog.body.policy if evidence.prolog else OTHER,
            stop=self._stop and self._stop.model_dump(),
            job=job,
            summary=summary.model_dump() if self._version_of("record") > 1 else downgraded(summary),
            members=digests,
        )

    def export(self):
        """The lines of a ledger that holds this run alone, with all of its events."""
        terms, members = sha256(self.members[Member.TERMS]), self.members
        recorded = [
            n for n in members if n not in (Member.RESULTS, Member.CHECKPOINT, Member.PROOF)
        ]
        steps = {
            "registered": [Member.TERMS],
            "admitted": [Member.PLAN],
            "requested": [Member.REQUEST],
            "released": [Member.RELEASE],
            "recorded": recorded,
        }
        with self._ledger() as ledger, ledger.db.transaction():
            for kind, names in steps.items():
                run, documents = None if kind == "registered" else 1, {n: members[n] for n in names}
                ledger.append(kind, terms, run, documents, ciphertext=self._ciphertext)
            pieces = export.pieces(ledger, Cosignatures(ledger, lambda: self.trust), [terms])
            return b"".join(pieces).splitlines(keepends=True)

    @contextmanager
    def _ledger(self):
        with tempfile.TemporaryDirectory() as folder:
            yield Ledger(
                Path(folder, "ledger"), ORIGIN, KEYS[self._signers.get("ledger", "ledger")]
            )

    def _log(self):
        terms = sha256(self.members.get(Member.TERMS, b""))

        def event(kind, member, **more):
            documents = {member: self.members.get(member, b"")}
            return {"kind": kind, "terms": terms, "run": 1, "documents": documents, **more}

        refusal = event("refused", Member.PLAN, stop=self._stop)
        events = [event("admitted", Member.PLAN) if self._admitted else refusal]
        if Member.RELEASE in self.members:
            events.append(event("released", Member.RELEASE))
        events.append(event("recorded", Member.RECORD))
        with self._ledger() as ledger:
            with ledger.db.transaction():
                ledger.append("registered", terms, None, ciphertext=OTHER)
                for fields in self._hooked("events", events):
                    ledger.append(**{"ciphertext": self._ciphertext} | fields)
            proven = ledger.prove(1, ("admitted", "refused", "released", "recorded"))
        self.members[Member.CHECKPOINT], self.members[Member.PROOF] = proven
