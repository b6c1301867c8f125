"""Decides which trial run the facts of a compute node call for, and makes it."""

import os
from dataclasses import dataclass
from typing import get_args

from heldout.formats.base import PLAN_VERSIONS, Level
from heldout.formats.plan import Allowance
from heldout.formats.policy import Policy
from heldout.formats.trust import Trust
from heldout_app.centre.site_check import centre
from heldout_app.centre.site_check.cluster import Visit
from heldout_app.centre.site_check.findings import Facts
from heldout_app.centre.site_check.proof import Outcome
from heldout_app.centre.site_check.report import Report
from heldout_app.centre.site_check.trial import Trial
from heldout_app.progress import Reporter
from heldout_control.site import Site, SlurmSettings
from heldout_control.transport.base import Transport


@dataclass(frozen=True)
class Caller:
    """What the caller's home says of this cluster, if they have a home."""

    site: Site | None = None  # with an absolute spool
    account_policy: Policy | None = None  # if that site is a plain account
    trust: Trust | None = None


@dataclass(frozen=True)
class Prover:
    """Makes the trial run, on the node whose facts were gathered."""

    transport: Transport
    settings: SlurmSettings
    caller: Caller
    gpus: int
    seconds: int
    report: Reporter

    def prove(self, expected: Report, visit: Visit) -> list[Outcome]:
        """Return an outcome for each level that the facts promise and that a run could prove."""
        if not (visit.facts and visit.job):
            return []  # `compute-node` says why, and blocks both levels
        facts, node = visit.facts, visit.job.node
        site, policy = self.caller.site, self.caller.account_policy
        if site and policy:
            outcomes = [Outcome("centre", "unknown", "this home's site is a plain account")]
            outcomes = outcomes if expected.at_best == "centre" else []
            if expected.at_best in ("operator", "centre"):
                outcomes.append(self._run(site, policy, expected, node))
            return outcomes
        return [self._at_centre(expected, facts, node)] if expected.at_best == "centre" else []

    def _at_centre(self, expected: Report, facts: Facts, node: str | None) -> Outcome:
        if not (policy := centre.policy_of(facts)):
            return Outcome("centre", "unknown", "no run was tried without the node's policy.toml")
        if (user := facts.get("user")) not in policy.users:
            users = " or ".join(policy.users)
            return Outcome("centre", "unknown", f"no run was tried: {user} is not {users}")
        site = self.caller.site
        if not site or site.name != policy.site:
            versions = list(PLAN_VERSIONS) if facts.get("base") else [1]
            site = Site(
                version=1,
                name=policy.site,
                kind="centre",
                spool="",
                policy="",
                plan_versions=versions,
            )
        elif os.path.realpath(site.spool) != os.path.realpath(policy.spool):
            detail = f"site.toml names the spool {site.spool}, and the node uses {policy.spool}"
            return Outcome("centre", "failed", detail)
        return self._run(site, policy, expected, node)

    def _run(self, site: Site, policy: Policy, expected: Report, node: str | None) -> Outcome:
        options = [*self.settings.options, *([f"--nodelist={node}"] if node else [])]
        settings = self.settings.model_copy(update={"options": options})
        listed = self.caller.trust.live().sites if self.caller.trust else []
        level: Level = "operator" if site.kind == "account" else "centre"
        if (
            (trust := self.caller.trust)
            and trust.site(site.name)
            and not trust.live().site(site.name)
        ):
            return Outcome(
                level, "failed", f"this home's trust.toml revokes the key of {site.name}"
            )
        needed = expected.allow_at(level)
        return Trial(
            transport=self.transport,
            site=site.model_copy(update={"spool": policy.spool, "slurm": settings}),
            policy=policy,
            site_keys=[entry for entry in listed if entry.name == site.name],
            allow=[word for word in get_args(Allowance) if word in needed],
            gpus=self.gpus,
        ).run(self.seconds, self.report)
