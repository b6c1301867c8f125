"""Starts and drives a run's containers: the probes, then models, relays and harness."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.node import Counts
from heldout.formats.observed import Probe
from heldout.formats.offer import Start
from heldout.formats.plan import SANDBOX, Plan, Relay, Served, Service
from heldout.verdict.conditions import CONTROL_PROBE
from heldout_node.runner import gpus, launcher, probing
from heldout_node.runner.container import Container
from heldout_node.runner.memory import Memory
from heldout_node.runner.network import Network, loopback_listener
from heldout_node.runner.processes import kill_below
from heldout_node.runner.results import log_limit
from heldout_node.runner.sandbox import Runtime
from heldout_node.runner.watchdog import Watch

if TYPE_CHECKING:
    from heldout_node.proxy import Proxy
    from heldout_node.runner.microvm import Host
    from heldout_node.runner.tools.server import Sandboxes


def _relay_of(served: Served) -> str:
    return served.relay if isinstance(served, Service) else "relay"


class Parts:
    def __init__(
        self,
        plan: Plan,
        memory: Memory,
        runtime: Runtime,
        watch: Watch,
        given: list[gpus.Found],
        microvm: "Host | None" = None,
    ) -> None:
        """`given` are the GPUs of the whole run, and `microvm` is for the program under test."""
        self._microvm = microvm
        self._all_gpus, self._gpus = given, layout.gpu_shares(plan, given)
        self._plan, self._memory, self._runtime, self._watch = plan, memory, runtime, watch
        self._specs = layout.containers(plan)
        self.containers: dict[str, Container] = {}
        self.closed = {name: Network(isolated=True) for name in layout.closed_networks(plan)}
        self._node_network = Network(isolated=False)
        self._starting: set[str] = set()  # the containers that are not yet known to be in place
        self._relaying: set[str] = set()  # the models whose relays serve
        self.proxy: Proxy | None = None
        self.sandboxes: Sandboxes | None = None

    @property
    def running(self) -> dict[str, Container]:
        """The containers that stand while the data is open, with the first sandbox.

        Without a model, the relay's image ran only as the probe.
        """
        first = {SANDBOX: self.sandboxes.first} if self.sandboxes else {}
        return {name: (self.containers | first)[name] for name in self._plan.running}

    @property
    def in_the_open(self) -> dict[str, Container]:
        """Those of them whose processes the evaluator may learn of."""
        return {n: c for n, c in self.running.items() if not self._specs[n].part.sealed}

    @property
    def call_logs(self) -> dict[str, Path]:
        """Where each relay lists its calls, by the name of what it serves."""
        names = {"model": "calls.log"} | {
            s.name: f"calls-{s.name}.log" for s in self._plan.services
        }
        return {served: self._memory.path / name for served, name in names.items()}

    def probe(
        self, targets: dict[str, str], inspect: Callable[[], None]
    ) -> tuple[dict[str, list[Probe]], bool]:
        """The results by network namespace, and whether the control answered the node."""
        networks = {n: s.network for n, s in self._specs.items() if isinstance(s.part, Relay)}
        with probing.control() as (address, answered):
            for name in networks:
                self._start(name, {}, ["probe"])
            self._in_place(*networks)
            inspect()  # the runtime has been in the namespaces since the last look
            targets = targets | {CONTROL_PROBE: address}
            found = {
                str(network): probing.results(self.containers[name], targets, self._watch)
                for name, network in networks.items()
            }
        return found, answered

    def unseal(self, name: str, start: Start) -> None:
        """Give the offered model the command, working folder and variables that were sealed."""
        spec = self._specs[name]
        self._specs[name] = replace(spec, part=spec.part.model_copy(update=dict(start)))

    def start(self) -> None:
        """Returns once each model is ready and the harness stands at its gate."""
        plan = self._plan
        env = {"HELDOUT_METRICS": json.dumps(list(plan.metrics))}
        if shard := plan.shard:
            env |= {"HELDOUT_SHARD": str(shard.number), "HELDOUT_SHARDS": str(shard.total)}
        if plan.harness.allow:
            from heldout_node import proxy  # few runs need it

            self.proxy = proxy.Proxy(
                self.closed["harness"].call(loopback_listener), plan.harness.allow
            )
            env |= self.proxy.variables()
            if plan.model:  # calls to the model must not go by it
                env |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        for served in plan.served:
            env |= self._start_served(served)
        if plan.sandbox:
            from heldout_node.runner.tools import server  # few runs need it

            network = self.closed[SANDBOX]
            listener = self._socket_for_harness(layout.SANDBOX_SOCKET, self._node_network)
            self.sandboxes = server.Sandboxes(plan, self._memory, self._runtime, listener, network)
            env["HELDOUT_SANDBOX_SOCKET"] = layout.SANDBOX_SOCKET
            env["HELDOUT_SANDBOXES_AT_ONCE"] = str(plan.sandbox.limits.at_once)
        self._start("harness", env)
        if self._microvm:
            self._in_place(plan.tested.name)
            self._microvm.wait_until_up(self.containers[plan.tested.name], self._watch)
        for served in plan.served:
            self._in_place(served.name)
            self.containers[served.name].release()
        self._in_place(*self.containers)
        if self.sandboxes:
            launcher.wait_in_place(SANDBOX, self.sandboxes.first, self._watch)
        self._wait_until_ready()

    def _socket_for_harness(self, target: str, network: Network) -> socket.socket:
        path = self._memory.path / "harness" / "run" / Path(target).name
        return self._runtime.connect(path, self._memory.user(self._specs["harness"]), network)

    def _start_served(self, served: Served) -> dict[str, str]:
        """Start a model and its relay. Returns the variables that lead the harness to it."""
        limits, target = self._plan.limits, layout.RELAY_SOCKET
        to_socket, to_url = "HELDOUT_RELAY_SOCKET", "HELDOUT_MODEL_URL"
        if isinstance(served, Service):
            target = str(Path(target).with_name(f"{served.name}.sock"))
            to_socket, to_url = f"{served.variable}_SOCKET", f"{served.variable}_URL"
        # The runner makes the socket and hands it over, so the relay needs no mount for it.
        listeners = [self._socket_for_harness(target, self.closed[served.name])]
        env = {to_socket: target}
        if network := self.closed.get("harness"):
            listeners.append(network.call(loopback_listener))
            env[to_url] = f"http://127.0.0.1:{listeners[-1].getsockname()[1]}"
        self._start(served.name, {"HELDOUT_PORT": str(served.port)})
        relay = self._start(_relay_of(served), {}, ["relay"])
        settings = served.model_dump(include={"port", "routes", "ready"})
        settings |= limits.model_dump(include={"calls", "body_bytes", "call_seconds"})
        if limits.reply_bytes:  # an earlier relay refuses a setting that it does not know
            settings["reply_bytes"] = limits.reply_bytes
        with self.call_logs[served.name].open("xb") as log:
            descriptors = [log.fileno(), *(listener.fileno() for listener in listeners)]
            socket.send_fds(relay.control, [json.dumps(settings).encode()], descriptors)
        for listener in listeners:
            listener.close()
        return env

    def _wait_until_ready(self) -> None:
        """They load side by side, so each one's time counts from now."""
        began = time.monotonic()
        for served in sorted(self._plan.served, key=lambda part: part.startup_seconds):
            relay = self.containers[_relay_of(served)]
            left = served.startup_seconds - (time.monotonic() - began)
            code = "model-never-listened"
            hint = f"$HELDOUT_PORT was {served.port}, and model.startup_seconds "
            if isinstance(served, Service):
                code = "service-failed"
                hint = (
                    f"the {served.name} did not listen on port {served.port}; startup_seconds is "
                )
            hint += str(served.startup_seconds)
            if not self._watch.until(partial(self._ready, relay), left, code, hint):
                raise launcher.broken(relay, "relay-failed")
            self._relaying.add(served.name)

    def _ready(self, relay: Container) -> bytes | None:
        for served in self._plan.served:
            if (model := self.containers[served.name]).ended:
                status = f"status {model.process.returncode}"
                if isinstance(served, Service):
                    raise ReasonError("service-failed", f"the {served.name} exited with {status}")
                raise ReasonError("model-exited", status)
        return relay.message()

    def run_harness(self, meanwhile: Callable[[], None]) -> None:
        harness = self.containers["harness"]
        harness.release()

        def ended() -> int | None:
            meanwhile()
            self._check_further_containers()
            return harness.process.poll()

        try:
            status = self._watch.until(ended, self._plan.limits.seconds, "harness-timeout")
        except ReasonError as error:
            if error.code == "harness-timeout":
                # Before its relays stop, or it would record the calls left as the model's failures.
                kill_below(harness.process.pid)
            raise
        for service in self._plan.services:
            # A harness may have scored its last failed calls, and a container outlasts its program.
            if status or not (counts := self.counts(service.name, final=False)) or counts.failed:
                with suppress(subprocess.TimeoutExpired):
                    self.containers[service.name].process.wait(2)
        self.stop_sandboxes()
        self._check_further_containers()
        if status:
            code = "harness-crashed"
            if model := self.containers.get("model"):
                with suppress(subprocess.TimeoutExpired):  # it outlasts its program a little
                    model.process.wait(0.5)
                    code = "model-crashed"
            raise ReasonError(code, f"the harness's exit status was {status}")

    def _check_further_containers(self) -> None:
        """Without a service or a sound sandbox, a score would say nothing of the model."""
        for service in self._plan.services:
            if self.containers[service.name].ended or self.containers[service.relay].ended:
                raise ReasonError("service-failed", service.name)
        if self.sandboxes and self.sandboxes.fault:
            raise self.sandboxes.fault

    def stop_sandboxes(self) -> None:
        if self.sandboxes:
            self.sandboxes.close()

    def counts(self, name: str, *, final: bool) -> Counts | None:
        """The final ones stop the model's relay. None if that never served, or has gone."""
        if name not in self._relaying:
            return None
        [served] = (part for part in self._plan.served if part.name == name)
        control = self.containers[_relay_of(served)].control
        try:
            control.settimeout(10)
            control.send(b"stop" if final else b"count")
            counts = json.loads(control.recv(1 << 16))
        except (OSError, ValueError):
            self._relaying.remove(name)  # a late reply must not pass for the final counts
            return None
        return Counts(**{name: counts[name] for name in Counts.model_fields})

    def _start(self, name: str, env: dict[str, str], arguments: Sequence[str] = ()) -> Container:
        spec, given = self._specs[name], self._gpus[name]
        sandbox = launcher.describe(spec, self._plan, self._memory, env, arguments, given)
        network = self.closed[spec.network] if spec.network else self._node_network
        log_bytes, held = log_limit(name, self._plan.limits), not isinstance(spec.part, Relay)
        if self._microvm and name == self._plan.tested.name:
            # The guest boots at once, and it is the program in the guest that waits.
            sandbox, held = self._microvm.around(sandbox, env.get("http_proxy")), False
        shared = 0 < len(given) < len(self._all_gpus)
        with gpus.only(given, self._memory.path / "dev") if shared else nullcontext():
            self.containers[name] = self._runtime.start(sandbox, network, log_bytes, held=held)
            self._starting.add(name)
            if shared:
                self._in_place(name)
        return self.containers[name]

    def _in_place(self, *names: str) -> None:
        for name in names:
            if name in self._starting:
                launcher.wait_in_place(name, self.containers[name], self._watch)
                self._starting.remove(name)
