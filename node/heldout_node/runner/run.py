"""One run on the node, from the plan to the signed run statement."""

import errno
import gc
import json
import os
import resource
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from heldout import archive, layout, shards, statements
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import Statement, printable
from heldout.formats.exchange import DATA_KEY, MODEL_KEY
from heldout.formats.node import Counts, KeyRequest, Prolog, RunStatement
from heldout.formats.observed import Cgroups, Observed
from heldout.formats.plan import MODEL, SANDBOX, Plan, Served
from heldout.formats.policy import Policy
from heldout.formats.record import Member
from heldout.verdict import conditions
from heldout_node import linux, node_policy, procfs
from heldout_node.root.epilog import UNSENT_RUN, USED_GPUS
from heldout_node.runner import (
    cgroups,
    expectations,
    gpus,
    item_root,
    observe,
    offered,
    outputs,
    results,
    sysfs,
)
from heldout_node.runner.containers import Parts
from heldout_node.runner.execution import Execution
from heldout_node.runner.hardware import Hardware
from heldout_node.runner.key_request import Asking
from heldout_node.runner.memory import Memory
from heldout_node.runner.sandbox import Runtime
from heldout_node.runner.traffic import Ticker
from heldout_node.runner.watchdog import Watch
from heldout_node.settings import Accounts, JobFolder, read_policy
from heldout_node.spool_pipe import NotStored, SpoolPipe

if TYPE_CHECKING:
    from heldout_node.runner.microvm import Host

# These details come from what the runner saw of the containers, which a key request shows anyway.
_OBSERVED = ("sandbox-mismatch", "network-not-isolated")


def run(
    job: JobFolder,
    config: Path,
    accounts: Accounts,
    runtime: Runtime,
    replies: IO[bytes],
    requests: IO[bytes],
    job_cgroup: str,
) -> int:
    """Returns the job's exit status. The caller has made us uid 0 of a user namespace.

    `job_cgroup` is that of the job's batch script, as `cgroups.of` gives it.
    """
    gc.freeze()  # or our exit, which the job waits for, would go through every import
    os.environ.clear()
    os.chdir("/")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.prctl(linux.SET_CHILD_SUBREAPER, 1)
    linux.private_mounts()
    policy = Policy.parse(read_policy(config)[1])
    state = _Run(
        job, _claim(job), Memory(job.memory, accounts), runtime, SpoolPipe(replies, requests)
    )
    try:
        return state.finish(state.attempt(policy, config, job_cgroup))
    except Exception:
        # Our standard error is the job's output, and an error's text may quote the data.
        raise InputError("the runner could not send its statement") from None


def _claim(job: JobFolder) -> PrivateKey:
    """Take the job's key, which works once."""
    try:
        with job.run_digest.open("xb") as file:
            file.write(bytes(64))  # room for the digest, even if node memory fills up
    except FileExistsError:
        raise InputError(f"the runner has already run for job {job.id}") from None
    return PrivateKey.from_pem(job.key.read_bytes())


class _Run:
    def __init__(
        self, job: JobFolder, key: PrivateKey, memory: Memory, runtime: Runtime, pipe: SpoolPipe
    ) -> None:
        self._job, self._key, self._memory = job, key, memory
        self._runtime, self._pipe = runtime, pipe
        self._watch = Watch(job.memory)
        self._started = time.monotonic()
        self._prolog = job.prolog.read_bytes()
        self._level = statements.unverified(Prolog, self._prolog).level
        self._plan: Plan | None = None
        self._parts: Parts | None = None
        self._seen: dict[str, Any] = {}
        self._digests: dict[str, str] = {}
        self._model, self._data = Asking(MODEL_KEY), Asking(DATA_KEY)
        self._hardware = Hardware()
        self._start_log = b""
        self._items = item_root.Rooted(None, {})
        self._shares: shards.Shares = {}
        self._cgroups: Cgroups | None = None
        self._gpus: list[gpus.Found] = []
        self._execution = Execution()
        self._microvm: Host | None = None

    def attempt(self, policy: Policy, config: Path, job_cgroup: str) -> ReasonError | None:
        try:
            plan = self._read_plan()
            node_policy.check_plan(switches := node_policy.read(config), plan)
            if plan.tested.microvm:
                from heldout_node.runner import microvm  # few runs need it

                # QEMU loads a snapshot before any broker is asked.
                conditions.check_plan(plan)
                self._microvm = microvm.Host(plan, switches, self._memory)
            if plan.version > 1:
                self._hardware = Hardware.of(self._job, config)
            self._cgroups = Cgroups(job=job_cgroup, runner=cgroups.of("self"))
            conditions.check_cgroups(self._cgroups)
            self._fill_memory(plan)
            parts = self._start(plan, policy)
            self._memory.open_data(self._ask_for(self._data, plan), plan)
            self._evaluate(plan, parts)
        except Exception as error:
            return self._as_reason(error)
        return None

    def _evaluate(self, plan: Plan, parts: Parts) -> None:
        ticker = Ticker(self._pipe, lambda: parts.counts("model", final=False))

        def meanwhile() -> None:
            if not (plan.offered and plan.offered.results == "metrics"):  # a harness can move it
                ticker.tick()
            self._execution.look(parts.in_the_open)

        if parts.sandboxes:
            parts.sandboxes.open(Observed(**self._seen), self._level)
        self._execution.begin()
        try:
            with self._execution.checking("harness"):
                parts.run_harness(meanwhile)
        finally:
            self._execution.end(parts.in_the_open, self._memory.path)

    def _as_reason(self, error: Exception) -> ReasonError:
        if not isinstance(error, ReasonError):
            full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            code = "node-memory-full" if full else "runner-error"
            error = ReasonError(code, traceback.format_exc()[-1000:])
        return self._watch.blame(error)

    def _read_plan(self) -> Plan:
        """Nothing here trusts the plan: the broker checks its digest against the admitted one."""
        data = self._pipe.message(Member.PLAN) or b""
        try:
            plan = statements.unverified(Plan, data)
        except EvidenceError as error:
            raise ReasonError("spool-error", f"the plan: {error}") from None
        if plan.nonce != statements.unverified(Prolog, self._prolog).nonce:
            raise ReasonError("spool-error", "the plan is another job's")
        self._plan, self._digests["plan"] = plan, sha256(data)
        self._watch.memory_limit = plan.resources.memory
        return plan

    def _fill_memory(self, plan: Plan) -> None:
        memory, seen, specs = self._memory, self._seen, layout.containers(plan)
        users = memory.users(plan)
        base = any(spec.code for spec in specs.values())
        seen["runtime"] = self._runtime.prepare(memory.path, users, base=base)
        seen["cpu"] = observe.cpu()
        seen["runner_uid"] = procfs.outer_uid(os.getuid())
        seen["runner_namespaces"] = observe.namespaces("self")
        if plan.resources.gpus:  # before the weights are copied, which takes long
            self._gpus = gpus.choose(plan.resources.gpus, users[plan.tested.name])
            (memory.path / USED_GPUS).write_text(str(plan.version))
            gpus.hide_others(self._gpus, memory.path / "dev", self._hardware.devices)
            if not layout.RULES[plan.version].gpu_files:
                gpus.hide_data_files()
        seen["ciphertexts"] = memory.copy_ciphertexts(self._pipe, plan)
        copies = {name: memory.copy_part(self._pipe, spec) for name, spec in specs.items()}
        seen["copies"] = copies
        if plan.offered_part:
            seen["ciphertexts"][MODEL] = copies[plan.offered_part.name].image
        conditions.check_copies(plan, seen["ciphertexts"], copies)
        conditions.check_manifests(plan, copies)
        plain, shares = sysfs.View(), layout.gpu_shares(plan, self._gpus)
        for name, spec in specs.items():
            memory.describe_host(spec, sysfs.View(shares[name]) if spec.gpus else plain)
            if spec.part.sealed:
                continue
            if spec.part.image.kind == "sif":
                self._execution.note_image(name, memory.path / name / "image")
            memory.load_image(self._runtime, spec)
            self._watch.check()

    def _start(self, plan: Plan, policy: Policy) -> Parts:
        seen = self._seen
        parts = Parts(plan, self._memory, self._runtime, self._watch, self._gpus, self._microvm)
        self._parts = parts
        self._inspect_networks(parts)  # before any probe is sent

        def inspect_probe() -> None:
            self._inspect_networks(parts)
            if plan.offer:  # it shows the provider how this node confines a container
                seen["processes"] = self._runtime.observe(parts.containers)

        probes, answered = parts.probe(conditions.probe_targets(policy), inspect_probe)
        seen |= {"probes": probes.pop(plan.tested.name), "control_answered_node": answered}
        seen["service_probes"] = probes
        if plan.offered_part:
            self._open_model(plan, plan.offered_part, parts)
        parts.start()
        self._observe_containers(plan, parts)
        self._inspect_networks(parts)  # again, now that the runtime has been in them
        seen["other_jobs"] = self._job.other_jobs()
        if plan.offered_part:
            offered.check_confinement(plan, Observed(**seen), self._level)
            self._start_log = parts.containers[plan.offered_part.name].log.take()
        elif plan.model:
            self._start_log = parts.containers["model"].log.so_far()
        return parts

    def _open_model(self, plan: Plan, part: Served, parts: Parts) -> None:
        self._seen |= {"cgroups": self._cgroups, "other_jobs": self._job.other_jobs()}
        spec = layout.containers(plan)[part.name]
        parts.unseal(part.name, self._memory.open_model(self._ask_for(self._model, plan), spec))
        self._memory.load_image(self._runtime, spec)

    def _observe_containers(self, plan: Plan, parts: Parts) -> None:
        processes = self._runtime.observe(parts.running)
        if self._microvm:
            self._seen["microvm"] = self._microvm.observe(parts.containers[plan.tested.name])
        if parts.sandboxes:
            processes[SANDBOX] = parts.sandboxes.observe_first()
        if plan.version > 1:
            mounted = {m.target for views in processes.values() for v in views for m in v.mounts}
            self._seen["gpus"] = [found.gpu for found in self._gpus if found.gpu.device in mounted]
            self._seen |= {"processes": processes, "cgroups": self._cgroups}
            return
        # Version 1 cannot record a cgroup, so the broker cannot be left to refuse.
        self._seen["processes"] = {
            name: [view.model_copy(update={"cgroup": None}) for view in views]
            for name, views in processes.items()
        }
        for name, views in processes.items():
            if any(view.cgroup != cgroups.of("self") for view in views):
                raise ReasonError("sandbox-mismatch", f"the {name} has left the job's cgroup")

    def _inspect_networks(self, parts: Parts) -> None:
        self._seen["networks"] = {role: network.view() for role, network in parts.closed.items()}
        for view in self._seen["networks"].values():
            conditions.check_network(view)

    def _ask_for(self, asking: Asking, plan: Plan) -> str:
        def request(recipient: str) -> bytes:
            return self._sign(
                KeyRequest(
                    version=plan.version,
                    input=asking.exchange.input,
                    plan=self._digests["plan"],
                    prolog=sha256(self._prolog),
                    nonce=plan.nonce,
                    recipient=recipient,
                    observed=Observed(**self._seen),
                    attestation=self._hardware.attestation,
                    event_log=self._hardware.event_log,
                )
            )

        return asking.key(request, self._pipe, self._watch, self._hardware)

    def finish(self, error: ReasonError | None) -> int:
        counts, metrics = dict[str, Counts](), dict[str, float]()
        try:
            if self._plan and self._parts:
                self._parts.stop_sandboxes()
                for served in self._plan.served:
                    if final := self._parts.counts(served.name, final=True):
                        counts[served.name] = final
                    else:
                        error = error or ReasonError("relay-failed")
            self._runtime.stop()
            if self._plan:
                metrics, error = self._send_outputs(self._plan, error)
        except Exception as found:
            error = error or self._as_reason(found)
        statement = self._sign(self._statement(error, metrics, counts))
        with self._job.run_digest.open("r+b") as file:
            file.write(sha256(statement).encode())
        self._send_statement(statement)
        return 3 if error else 0

    def _send_statement(self, statement: bytes) -> None:
        """If it cannot leave now, the epilog finds it in node memory and sends it on."""
        unsent = self._job.memory / UNSENT_RUN
        try:
            unsent.write_bytes(statement)
        except OSError:  # node memory is full
            self._put(Member.RUN, statement)
            return
        with suppress(NotStored):
            self._put(Member.RUN, statement)
            unsent.unlink()

    def _put(self, name: str, data: bytes) -> None:
        self._watch.stored(partial(self._pipe.put, name, data))

    def _send_outputs(
        self, plan: Plan, error: ReasonError | None
    ) -> tuple[dict[str, float], ReasonError | None]:
        out, metrics = [], {}
        try:
            if self._data.release:
                with self._execution.checking("out"):
                    folder = self._runtime.collect(self._memory.path / plan.harness.name)
                    out = outputs.collect(folder, plan.limits)
            if error is None:
                metrics = self._validated(plan, out)
        except ReasonError as found:
            error = error or self._watch.blame(found)
        started = self._parts.containers.items() if self._parts else ()
        logs: dict[str, bytes] = {role: part.log.whole() for role, part in started}
        logs["runner"] = f"{error or 'succeeded'}\n".encode(errors="replace")
        if not self._data.request:
            self._start_log += logs.get(
                plan.offered_part.name if plan.offered_part else "model", b""
            )
        start_log = self._start_log[-(1 << 19) :]
        if plan.offered_part:
            start_log, logs = offered.shared_out(
                plan.offered_part,
                start_log,
                logs,
                opened=self._model.release is not None,
                asked_for_data=self._data.request is not None,
            )
        if start_log:
            self._put(Member.START_LOG, start_log)
            self._digests["start_log"] = sha256(start_log)
        self._items = item_root.build(plan, out, metrics)
        notes = results.logs(plan, logs) | self._execution.notes(plan, out) | self._items.notes
        if self._parts and (proxy := self._parts.proxy):
            record = json.dumps(proxy.close(), separators=(",", ":")).encode()
            notes["network.json"] = record, proxy.RECORD_BYTES
        calls = list(self._parts.call_logs.values()) if self._parts else []
        if plan.offered and plan.offered.results == "metrics":
            out, notes, calls = [], {}, []
        send = partial(results.send, self._pipe, plan, out, notes, calls)
        self._digests["results"] = self._watch.stored(send)
        return metrics, error

    def _validated(self, plan: Plan, out: list[archive.Entry]) -> dict[str, float]:
        with self._execution.checking("metrics"):
            printed = self._parts.containers["harness"].log.end() if self._parts else b""
            if plan.shard:
                self._shares = outputs.read_shares(out, plan)
                metrics = shards.metrics_of([self._shares], plan.metrics)
            else:
                metrics = outputs.read_metrics(out, plan.metrics, printed)
        outcomes = expectations.outcomes(plan.validation, out, metrics)
        self._execution.checks |= outcomes
        if faults := [f"{name}: {fault}" for name, fault in outcomes.items() if fault]:
            raise ReasonError("validation-failed", "; ".join(faults))
        return metrics

    def _statement(
        self, error: ReasonError | None, metrics: dict[str, float], counts: dict[str, Counts]
    ) -> RunStatement:
        digests, model, data = self._digests, self._model, self._data
        # Until a key is asked for or given, nothing on the node has seen a secret.
        quiet = data.request or (model.release and error and error.code not in _OBSERVED)
        if error and self._plan and error.detail in (s.name for s in self._plan.services):
            quiet = False  # one of the plan's own few words
        carried = data.request or model.request
        return RunStatement(
            version=self._plan.version if self._plan else 1,  # which every reader knows
            prolog=sha256(self._prolog),
            plan=digests.get("plan"),
            request=data.request,
            release=data.release,
            model_request=model.request,
            model_release=model.release,
            observed=Observed(**self._seen) if self._seen and not carried else None,
            reason=error.code if error else None,
            detail=printable(error.detail) if error and not quiet else "",
            metrics=metrics,
            shares=dict(self._shares) if metrics else {},
            items=self._items.root if metrics else None,
            counts=counts.get("model"),
            service_counts={name: found for name, found in counts.items() if name != "model"},
            minutes=int(time.monotonic() - self._started) // 60,
            results=digests.get("results"),
            start_log=digests.get("start_log"),
            tpm_answers=[asking.tpm_answer for asking in (model, data) if asking.tpm_answer],
        )

    def _sign(self, body: Statement) -> bytes:
        return statements.sign(self._key, body)
