"""From facts to one report, which gives both the text and the JSON."""

import textwrap
from dataclasses import asdict, dataclass, replace
from typing import Any

from heldout.formats.base import LEVELS, Level, printable
from heldout_app.centre.site_check import centre, cluster, ecl, kernel, proof, software
from heldout_app.centre.site_check.cluster import COMPUTE_NODE, SLURM, Cluster, Visit
from heldout_app.centre.site_check.findings import Facts, Finding

_PROOF = {
    "simulated": "Try `heldout demo`.",
    "operator": "Use --job after `heldout site account`.",
    "centre": "Use --job.",
}


@dataclass(frozen=True)
class Report:
    """Every finding for one host and partition, and the level that they come to."""

    host: str
    partition: str | None
    findings: list[Finding]

    def _highest(self, *bars: str) -> Level | None:
        barring = [f for f in self.findings if f.status in bars and not f.allow]
        clear = [level for level in LEVELS if not any(level in f.blocks for f in barring)]
        return clear[-1] if clear else None

    @property
    def level(self) -> Level | None:
        """The highest level that nothing blocks, given terms that allow all in `allow`."""
        return self._highest("failed", "unknown")

    @property
    def at_best(self) -> Level | None:
        """The level that would be reached if every unknown condition held."""
        return self._highest("failed")

    @property
    def proven(self) -> bool:
        """Whether a trial run succeeded at `level`. Otherwise that level is only expected."""
        return any(f.status == "passed" for f in self._run_findings())

    def _run_findings(self) -> list[Finding]:
        return [f for f in self.findings if f.id == proof.run_id(self.level)]

    @property
    def allow(self) -> list[str]:
        """What a dataset's terms must allow, for a run at `level`."""
        return self.allow_at(self.level)

    def allow_at(self, level: Level | None) -> list[str]:
        """Return what a dataset's terms must allow, for a run at this level."""
        return sorted({f.allow for f in self.findings if f.allow and level in f.blocks})

    def with_trial(self, outcomes: list[proof.Outcome]) -> "Report":
        """Return the report as it stands after the trial run."""
        return replace(self, findings=list(proof.judge(self.findings, outcomes)))

    def json(self) -> dict[str, Any]:
        """Return the report as --json prints it."""
        return {
            "level": self.level,
            "proven": self.proven,
            "allow": self.allow,
            "at_best": self.at_best,
            "host": self.host,
            "partition": self.partition,
            "checks": [asdict(finding) for finding in self.findings],
        }

    def text(self) -> str:
        """Return the report for a terminal, with the findings grouped by how much they matter."""
        where = f"{self.host}, partition {self.partition}" if self.partition else self.host
        lines = [f"Level: {self.level or 'none'} ({where})"]
        if self.proven:
            lines += [f"Proven: {f.detail}." for f in self._run_findings()]
        elif self.level:
            lines.append(f"This level is only expected: no run has proven it. {_PROOF[self.level]}")
        if self.allow:
            lines.append(f"Only for data sealed with --allow {' --allow '.join(self.allow)}.")
        if self.at_best != self.level:
            lines.append(f"It may reach {self.at_best}: see what is unknown.")
        failed = [f for f in self.findings if f.status == "failed"]
        groups = {
            "Missing, and no terms can allow it": [f for f in failed if f.blocks and not f.allow],
            "Missing, but a dataset's terms can allow it": [f for f in failed if f.allow],
            "Unknown": [f for f in self.findings if f.status == "unknown"],
            "Advice": [f for f in failed if not f.blocks],
        }
        for title, findings in groups.items():
            if findings:
                lines += [f"\n{title}:", *map(_paragraph, findings)]
        passed = ", ".join(f.id for f in self.findings if f.status == "passed")
        return "\n".join(
            [*lines, "", textwrap.fill(f"Passed: {passed}", 100, break_on_hyphens=False)]
        )


def _paragraph(f: Finding) -> str:
    blocks = f", needed for {', '.join(f.blocks)}" if f.blocks else ""
    otherwise = f" Or seal with --allow {f.allow}." if f.allow else ""
    head = f"  {f.id} ({f.setting}){blocks}"
    return f"{head}\n    Found: {f.detail}\n    Why:   {f.why}\n    Fix:   {f.fix}{otherwise}"


def judge(here: Facts, slurm: Cluster | str, visit: Visit, on_node: bool) -> Report:
    """Check every condition, on a compute node's facts if there are any.

    `slurm` is the cluster, or why there is none. `on_node` says that this host is in the partition.
    """
    facts = visit.facts or here
    host = printable(facts.get("host") or "")
    partition = None if isinstance(slurm, str) else slurm.partition.name
    found = [*kernel.judge(facts), *software.judge(facts), *ecl.judge(facts)]
    found += centre.judge(facts, partition)
    if isinstance(slurm, str):
        return Report(host, None, [*found, SLURM.failed(slurm)])
    if seen := bool(visit.facts or (on_node and not visit.fault)):
        node = COMPUTE_NODE.passed(f"these are the facts of {host}, and of no other node")
    else:
        node = COMPUTE_NODE.unknown(visit.fault or f"{host} is not a node of {partition}")
        found = [_from_elsewhere(finding) for finding in found]
    return Report(host, partition, [node, *found, *cluster.judge(slurm, facts, visit, seen)])


def _from_elsewhere(found: Finding) -> Finding:
    """A login node's settings decide its own simulator, and say nothing of a compute node."""
    if "simulated" in found.levels:
        blocks: tuple[Level, ...] = ("simulated",) if found.blocks else ()
        return replace(found, levels=("simulated",), blocks=blocks)
    seen = "passed" if found.status == "passed" else found.detail
    detail = f"not seen on a compute node (here: {seen})"
    unseen = replace(found, status="unknown", blocks=found.levels, allow=None)
    return replace(unseen, detail=detail, fix="See compute-node.")
