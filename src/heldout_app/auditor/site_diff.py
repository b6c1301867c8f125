"""What changed at a site between two runs, from the evidence in their verified bundles."""

import tomllib
from pathlib import Path
from typing import Any

from heldout.errors import InputError
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout_app.auditor import bundle_checks

_NODE = ("kernel", "code", "swap", "core_dumps", "processes_hidden", "kernel_log_hidden")


def differences(first: Path, second: Path, trust: Trust) -> dict[str, tuple[Any, Any]]:
    """By setting. None stands for one that a run lacks."""
    before, after = _settings(first, trust), _settings(second, trust)
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _settings(path: Path, trust: Trust) -> dict[str, Any]:
    verdict, e = bundle_checks.verified(path, trust)
    if not (verdict.site and e.certificate and e.prolog and e.policy):
        raise InputError(f"run {verdict.run} in {path} reached no node. Choose a run that did.")
    found = _flat("site", vars(verdict.site)) | {"node.name": e.certificate.body.node}
    found |= _flat("node", e.prolog.body.model_dump(include={*_NODE, "memory_noswap"}))
    found |= _flat("runtime", e.observed.runtime.model_dump() if e.observed else {})
    found["policy.sha256"] = e.prolog.body.policy
    found |= _flat("policy", tomllib.loads(e.content[Member.POLICY].decode()))
    for line in e.content.get(Member.SCHEDULER_CONFIG, b"").decode(errors="replace").splitlines():
        name, _, value = line.partition("=")
        found[f"scheduler.{name.strip()}"] = value.strip()
    return found


def _flat(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}.{name}"
        flat |= _flat(key, value) if isinstance(value, dict) else {key: value}
    return flat
