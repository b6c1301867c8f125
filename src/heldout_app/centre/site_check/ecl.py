"""Judges Apptainer's execution control list, which applies with --userns as it does with setuid."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from heldout import bounded_toml
from heldout_app.centre.site_check.findings import CLUSTER, Condition, Facts, Finding

_SIGN = (
    "Sign the install's base.sif with `apptainer sign`, and give it to `site render` as "
    "--base-image. Evaluators must sign each model's and harness's SIF before they run its plan."
)
_ECL = Condition(
    "apptainer-ecl",
    "activated, in ecl.toml",
    "Apptainer then starts only SIFs that are signed as the list demands.",
    _SIGN,
    CLUSTER,
)


def judge(facts: Facts) -> Iterator[Finding]:
    """Check that the list is off, or that a run's images can satisfy it."""
    if facts.get("apptainer.version"):
        yield _finding(facts)


def _rules(facts: Facts) -> dict[str, Any]:
    try:
        return bounded_toml.loads(facts.get("ecl") or "")
    except ValueError:
        return {}  # Apptainer ignores a list that it cannot read


def _finding(facts: Facts) -> Finding:
    rules = _rules(facts)
    if rules.get("activated") is not True:
        return _ECL.passed("the list is not activated")
    groups = rules.get("execgroup")
    groups = [g for g in groups if isinstance(g, dict)] if isinstance(groups, list) else []
    # A run's images lie in a folder that is named after its job, so no dirpath can match.
    if not (group := next((g for g in groups if not g.get("dirpath")), None)):
        fix = f'Add an [[execgroup]] with dirpath = "" to ecl.toml. {_SIGN}'
        return replace(_ECL, fix=fix).failed("every execgroup has a dirpath, which no run matches")
    demand = f"mode {group.get('mode')} with keys {group.get('keyfp')}"
    objects = facts.get("base.objects")
    if objects and not re.search(r"\|\s*Signature", objects):
        return _ECL.failed(f"{facts.get('base')} is not signed, and the list has {demand}")
    advice = replace(_ECL, fix="Tell evaluators to sign each SIF before they run its plan.")
    return (advice if objects else _ECL).advice(f"each image must be signed, for {demand}")
