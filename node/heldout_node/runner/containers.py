"""Starts and drives a run's containers: the probe, then model, relay and harness."""

import json
import resource
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.node import Counts
from heldout.formats.observed import Probe
from heldout.formats.offer import Start
from heldout.formats.plan import Model, Plan, Relay
from heldout.verdict.conditions import CONTROL_PROBE
from heldout_node.runner import cgroups, gpus
from heldout_node.runner.container import Container
from heldout_node.runner.memory import Memory
from heldout_node.runner.network import Network
from heldout_node.runner.results import log_limit
from heldout_node.runner.sandbox import Runtime, Sandbox
from heldout_node.runner.watchdog import Watch

if TYPE_CHECKING:
    from heldout_node.proxy import Proxy

_OWN_SECONDS = 60  # for a container of ours to start or to answer
_SLURM_ROUNDING = 1 << 20  # it takes a job's memory in whole MiB
_PROBE_KINDS = {"address": "tcp", "resolver": "dns", "name": "name", CONTROL_PROBE: "tcp"}


def _listener() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=4096)


def _answers(control: socket.socket) -> bool:
    try:
        with socket.create_connection(control.getsockname(), timeout=5) as caller:
            with control.accept()[0] as accepted:
                accepted.sendall(b"!")
            return caller.recv(1) == b"!"
    except OSError as error:
        raise ReasonError("probe-failed", f"is the node's loopback up? {error}") from None


def _counts_memory_files(plan: Plan) -> bool:
    """Whether memfd_create's files could not take the run past its limit on memory.

    The runner sees them in what the node has left, but only a cgroup can charge them to the job.
    """
    if not layout.RULES[plan.version].memory_files:
        return False
    asked, enforced = plan.resources.memory, cgroups.memory_limit()
    return asked is None or (enforced is not None and enforced <= asked + _SLURM_ROUNDING)


class Parts:
    def __init__(
        self, plan: Plan, memory: Memory, runtime: Runtime, watch: Watch, given: list[gpus.Found]
    ) -> None:
        """`given` are the GPUs for the container under test."""
        self._gpus = given
        self._plan, self._memory, self._runtime, self._watch = plan, memory, runtime, watch
        self._specs = layout.containers(plan)
        self.containers: dict[str, Container] = {}
        self.calls_log = memory.path / "calls.log"
        self.closed = {name: Network(isolated=True) for name in layout.closed_networks(plan)}
        self._node_network = Network(isolated=False)
        self._relaying = False
        self.proxy: Proxy | None = None

    @property
    def running(self) -> dict[str, Container]:
        """The containers that stand while the data is open.

        Without a model, the relay's image ran only as the probe.
        """
        return {role: self.containers[role] for role in self._plan.running}

    @property
    def in_the_open(self) -> dict[str, Container]:
        """Those of them whose processes the evaluator may learn of."""
        return {n: c for n, c in self.running.items() if not self._specs[n].part.sealed}

    def probe(
        self, targets: dict[str, str], inspect: Callable[[], None]
    ) -> tuple[list[Probe], bool]:
        """The results from within the namespace, and whether the control answered the node."""
        with _listener() as control:
            answered = _answers(control)
            targets = targets | {CONTROL_PROBE: f"127.0.0.1:{control.getsockname()[1]}"}
            probes = [
                {"id": name, "kind": _PROBE_KINDS[name], "host": host, "port": int(port)}
                for name, (host, port) in ((n, t.split(":")) for n, t in targets.items())
            ]
            probe = self._start("relay", {}, ["probe"])
            self._in_place("relay", probe)
            inspect()  # the runtime has been in the namespace since the last look
            results = self._exchange(probe, json.dumps({"probes": probes}), "probe-failed")[
                "results"
            ]
        self._watch.until(probe.process.poll, _OWN_SECONDS, "probe-failed")
        return [Probe(target=targets[result["id"]], **result) for result in results], answered

    def unseal(self, start: Start) -> None:
        """Give the offered model the command, working folder and variables that were sealed."""
        spec = self._specs[self._plan.tested.name]
        part = spec.part.model_copy(update=dict(start))
        self._specs[part.name] = replace(spec, part=part)

    def start(self) -> None:
        """Returns once the model is ready and the harness stands at its gate."""
        plan = self._plan
        env = {"HELDOUT_METRICS": json.dumps(list(plan.metrics))}
        if plan.harness.allow:
            from heldout_node import proxy  # few runs need it

            self.proxy = proxy.Proxy(self.closed["harness"].call(_listener), plan.harness.allow)
            env |= self.proxy.variables()
        if plan.model:
            self._start_three(plan.model, env)
        else:
            self._in_place("harness", self._start("harness", env))

    def _start_three(self, served: Model, env: dict[str, str]) -> None:
        plan = self._plan
        # The runner makes the socket and hands it over, so the relay needs no mount for it.
        path = self._memory.path / "harness" / "run" / Path(layout.RELAY_SOCKET).name
        caller = self._memory.user(self._specs["harness"])
        listeners = [self._runtime.connect(path, caller, self.closed["model"])]
        env = env | {"HELDOUT_RELAY_SOCKET": layout.RELAY_SOCKET}
        if network := self.closed.get("harness"):
            listeners.append(network.call(_listener))
            env["HELDOUT_MODEL_URL"] = f"http://127.0.0.1:{listeners[-1].getsockname()[1]}"
            if self.proxy:  # calls to the model must not go by it
                env |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        model = self._start("model", {"HELDOUT_PORT": str(served.port)})
        relay = self._start("relay", {}, ["relay"])
        harness = self._start("harness", env)
        settings = served.model_dump(include={"port", "routes", "ready"})
        settings |= plan.limits.model_dump(include={"calls", "body_bytes", "call_seconds"})
        if plan.limits.reply_bytes:  # an earlier relay refuses a setting that it does not know
            settings["reply_bytes"] = plan.limits.reply_bytes
        with self.calls_log.open("xb") as log:
            descriptors = [log.fileno(), *(listener.fileno() for listener in listeners)]
            socket.send_fds(relay.control, [json.dumps(settings).encode()], descriptors)
        for listener in listeners:
            listener.close()
        self._in_place("model", model)
        model.release()
        self._in_place("harness", harness)
        self._in_place("relay", relay)

        def ready() -> bytes | None:
            if model.ended:
                raise ReasonError("model-exited", f"status {model.process.returncode}")
            return relay.message()

        seconds = served.startup_seconds
        hint = f"$HELDOUT_PORT was {served.port}, and model.startup_seconds {seconds}"
        if not self._watch.until(ready, seconds, "model-never-listened", hint):
            raise self._broken(relay, "relay-failed")
        self._relaying = True

    def run_harness(self, meanwhile: Callable[[], None]) -> None:
        harness = self.containers["harness"]
        harness.release()

        def ended() -> int | None:
            meanwhile()
            return harness.process.poll()

        if status := self._watch.until(ended, self._plan.limits.seconds, "harness-timeout"):
            code = "harness-crashed"
            if model := self.containers.get("model"):
                with suppress(subprocess.TimeoutExpired):  # it outlasts its program a little
                    model.process.wait(0.5)
                    code = "model-crashed"
            raise ReasonError(code, f"the harness's exit status was {status}")

    def counts(self, *, final: bool) -> Counts | None:
        """The final ones stop the relay. None if it never served or has gone."""
        if not self._relaying:
            return None
        control = self.containers["relay"].control
        try:
            control.settimeout(10)
            control.send(b"stop" if final else b"count")
            counts = json.loads(control.recv(1 << 16))
        except (OSError, ValueError):
            self._relaying = False  # a late reply must not pass for the final counts
            return None
        return Counts(**{name: counts[name] for name in Counts.model_fields})

    def _start(
        self, name: str, env: dict[str, str], arguments: list[str] | None = None
    ) -> Container:
        spec, limits, memory = self._specs[name], self._plan.limits, self._memory
        part, ours = spec.part, isinstance(spec.part, Relay)
        ambient = {} if ours else self._plan.ambient
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        given = self._gpus if spec.gpus else []
        env = env | gpus.variables(given)
        if part.workdir:
            env["HELDOUT_WORKDIR"] = part.workdir
        sandbox = Sandbox(
            name=name,
            user=memory.user(spec),
            folder=memory.path / name,
            kind=part.image.kind,
            binds=[(memory.at(b.source), b.target, b.writable) for b in spec.binds],
            env={"PYTHONUNBUFFERED": "1", **ambient, **part.env, **env},
            command=part.command,
            arguments=arguments or [],
            limits={
                "core": 0,
                "msgqueue": 0,
                "nproc": 1024 if ours else limits.processes,
                "nofile": min(most_files, 1024 if ours else limits.open_files),
            },
            gpus=tuple(found.gpu for found in given),
            memory_files=not ours and _counts_memory_files(self._plan),
            fixed_addresses=spec.fixed_addresses,
            code_target=spec.code.target if spec.code else None,
        )
        network = self.closed[spec.network] if spec.network else self._node_network
        started = self._runtime.start(sandbox, network, log_limit(name, limits), held=not ours)
        self.containers[name] = started
        return started

    def _in_place(self, role: str, container: Container) -> None:
        late = (
            f"the {role}'s image was not mounted and started within {_OWN_SECONDS} seconds. "
            "Ask the centre whether FUSE mounts hang on this node"
        )
        if not self._watch.until(container.message, _OWN_SECONDS, "image-unusable", late):
            raise self._broken(container, "image-unusable", f"the {role}'s: ")

    def _exchange(self, container: Container, message: str, code: str) -> Any:
        container.control.send(message.encode())
        if reply := self._watch.until(container.message, _OWN_SECONDS, code):
            return json.loads(reply)
        raise self._broken(container, code)

    @staticmethod
    def _broken(container: Container, code: str, prefix: str = "") -> ReasonError:
        return ReasonError(code, prefix + container.log.whole()[-500:].decode(errors="replace"))
