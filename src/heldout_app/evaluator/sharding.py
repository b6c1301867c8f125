"""Runs a plan as a set of shards, and repeats only those that have no score yet.

The folder holds a bundle for each shard that succeeded, `failed/` with the other attempts, and
`shards.json`, which lets the same command find the set again. No verdict rests on that file.
"""

import re
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from heldout import files, shards, statements
from heldout.config import config_files, planfile
from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import Count, Digest, Format, Nonce, Version
from heldout.formats.plan import Plan
from heldout.formats.shard import Shard
from heldout.verdict.metric_bits import metric_bits
from heldout.verdict.result import Verdict
from heldout.verdict.verifier import first_failed
from heldout_app import output_paths
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import (
    artifacts,
    named_offer,
    outbox,
    pin_plan,
    plan_version,
    run_plan,
    waiting,
)
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.progress import Reporter

_LIST = "shards.json"
# These lie between 0 and 1 too, but are not the share of items that were right.
_NO_SHARE = re.compile(
    r"(?<![a-z])(f1|mcc|mae|r?mse|auc|auroc|bleu|rouge[12l]?|stderr|std|var|precision)(?![a-z])"
)


class _Listing(Format):
    version: Version = 1
    set: Nonce
    plan: Digest  # see `shards.set_digest`
    after: Count  # the home's last run before the set began


@dataclass(frozen=True)
class Attempt:
    number: int  # the shard's
    attempt: int
    run: int


@dataclass(frozen=True)
class SetResult:
    ran: list[tuple[Attempt, run_plan.RunResult]]  # the latest attempt at each shard
    verdict: Verdict | None  # once every shard has succeeded


class Sharded:
    """Making one checks all that can be known beforehand, and signs and writes nothing."""

    def __init__(
        self, home: Home, path: Path, total: int, folder: Path | None, report: Reporter
    ) -> None:
        earlier = _listing(folder) if folder else None
        self._home, self._folder, self._total = home, folder, total
        self.resolved = pin_plan.resolve(home, planfile.read(path), path.parent, report, total)
        self._set = earlier.set if earlier else secrets.token_hex(16)
        plan = self._plan(1, 1)
        _check_combinable(home, plan)
        after = earlier.after if earlier else max(outbox.submitted(home), default=0)
        self._listed = _Listing(set=self._set, plan=shards.set_digest(plan), after=after)
        if earlier and earlier != self._listed:
            raise InputError(
                f"{folder} holds another evaluation: the plan, its files, the home or the number "
                "of shards has changed. Put them back, or name a new folder with --bundle."
            )
        self.bits = metric_bits(plan)
        self.lacking = self._lacking(self._latest())
        self._check_releases(len(self.lacking))

    def run(self, report: Reporter) -> SetResult:
        """Make one new attempt at each shard that needs one, and collect all the bundles."""
        home, folder = self._home, self._folder
        assert folder
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if _listing(folder) not in (None, self._listed):
                raise InputError(f"another evaluation has just taken {folder}. Name a new folder.")
            files.write(folder / _LIST, self._listed.encode())
            latest = self._latest()
            lacking = self._lacking(latest)
            begun = latest.keys() - set(lacking)
            self._attempt(lacking, latest, report)
            # An attempt that an earlier command left open may have been dead all along.
            self._attempt([n for n in self._lacking(latest) if n in begun], latest, report)
            ran = [(latest[n], self._fetch(latest[n], report)) for n in sorted(latest)]
            if any(result.reason for _, result in ran):
                return SetResult(ran, None)
            verdict = bundle_checks.verify(folder, home.trust)
        if failed := first_failed(verdict.checks):
            raise EvidenceError(
                f"{folder} does not verify ({failed.id}: {failed.detail}). Move any other bundle "
                "out of it, and give the same command again."
            )
        return SetResult(ran, verdict)

    def _plan(self, number: int, attempt: int) -> Plan:
        shard = Shard(set=self._set, number=number, total=self._total, attempt=attempt)
        return self.resolved.plan.model_copy(update={"shard": shard})

    def _latest(self) -> dict[int, Attempt]:
        """By shard. The outbox notes a run before it lets go of its plan, so none is missed."""
        latest = {}
        for run in outbox.submitted(self._home):
            if run > self._listed.after:
                shard = statements.unverified(Plan, self._home.view.plan(run)).shard
                if shard and shard.set == self._set:
                    latest[shard.number] = Attempt(shard.number, shard.attempt, run)
        return latest

    def _lacking(self, latest: dict[int, Attempt]) -> list[int]:
        """The shards that have neither succeeded nor are under way."""
        return [
            number
            for number in range(1, self._total + 1)
            if number not in latest
            or waiting.status(self._home, latest[number].run).outcome in ("failed", "refused")
        ]

    def _check_releases(self, needed: int) -> None:
        resolved = replace(self.resolved, plan=self._plan(1, 1))
        owners = [(resolved.terms, resolved.releases)]
        if resolved.offer:
            owners.append((resolved.offer.offer, resolved.offer.registered.releases))
        for terms, used in owners:
            if terms.max_runs is not None and needed > (left := max(0, terms.max_runs - used)):
                raise InputError(
                    f"{needed} shards need {needed} key releases, and the terms of {terms.name} "
                    f"leave {left} of {terms.max_runs}. Nothing was spent. Use fewer shards."
                )
        if needed:
            run_plan.check_gate(self._home, resolved, resolved.releases)

    def _attempt(self, numbers: list[int], latest: dict[int, Attempt], report: Reporter) -> None:
        """Submit these shards, and wait until every shard's latest attempt has its record."""
        home = self._home
        if numbers:
            if self.resolved.offer:
                named_offer.adopt_keys(home, self.resolved.offer)
            artifacts.stage(home, self.resolved.sources, report)
        for number in numbers:
            if number in latest:
                self._fetch(latest[number], report)
            attempt = latest[number].attempt + 1 if number in latest else 1
            run = outbox.admit(home, self._plan(number, attempt))
            latest[number] = Attempt(number, attempt, run)
        waiting.until_all_recorded(home, [attempt.run for attempt in latest.values()], report)

    def _fetch(self, attempt: Attempt, report: Reporter) -> run_plan.RunResult:
        assert self._folder
        stem = f"shard-{attempt.number:0{len(str(self._total))}}"
        path = self._folder / f"{stem}.zip"
        if waiting.status(self._home, attempt.run).outcome != "succeeded":
            path = self._folder / "failed" / f"{stem}-attempt-{attempt.attempt}.zip"
            path.parent.mkdir(exist_ok=True)
        return run_plan.collect(self._home, attempt.run, path, report)


def _listing(folder: Path) -> _Listing | None:
    """None for a folder that is new or empty. Raises InputError for anybody else's."""
    path = folder / _LIST
    if not path.is_file():
        output_paths.check_folder_output(folder, "--bundle")
        return None
    try:
        table = read_json(config_files.read_text(path, "list of shards").encode())
    except EvidenceError as error:
        raise InputError(f"{path} is damaged: {error}. Put the original back.") from None
    return config_files.validate(_Listing, table, str(path))


def _check_combinable(home: Home, plan: Plan) -> None:
    plan_version.check_readable(home, plan)
    named = (name for name in plan.metrics if _NO_SHARE.search(name.partition("/")[0].lower()))
    faults = [f"{name} cannot be combined across shards: it is no share of items" for name in named]
    if fault := next(iter([*faults, *shards.plan_faults(plan)]), None):
        raise InputError(f"{fault}. Remove it, or run without --shards. Nothing was spent.")
