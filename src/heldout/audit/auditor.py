"""Decides whether an export is the whole history of its datasets. No option skips a check."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from heldout.audit import forks
from heldout.audit.backlog import Alone, Backlog, Workers
from heldout.audit.checks import PASSED, Tally
from heldout.audit.examiner import Examiner
from heldout.audit.history import DatasetHistory, History, Place
from heldout.audit.reading import Reader
from heldout.audit.walk import Walk
from heldout.crypto.signed_note import Checkpoint
from heldout.errors import EvidenceError
from heldout.formats.trust import Trust
from heldout.verdict import ledger_proof
from heldout.verdict.result import Verdict
from heldout.verdict.verifier import Check, first_failed

_OF_THE_TREE = ("export", "checkpoint", "witnesses", "root", "no-fork", "held-checkpoints")
# These fail an audit, yet leave the runs that it found true.
_TRUE_SO_FAR = {"unrecorded-releases", "counted-shards", "required-max-releases"}


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What the auditor holds, by the name of its file, and what they require."""

    checkpoints: Mapping[str, bytes] = field(default_factory=dict)  # those in bundles too
    bundles: Mapping[str, Verdict] = field(default_factory=dict)
    dataset: str | None = None  # the ciphertext's digest
    max_releases: int | None = None

    def checks(self) -> list[str]:
        given = {
            "no-fork": bool(self.checkpoints),
            "held-checkpoints": bool(self.checkpoints),
            "bundles": bool(self.bundles),
            "counted-shards": any(verdict.shards for verdict in self.bundles.values()),
            "required-dataset": self.dataset is not None,
            "required-max-releases": self.max_releases is not None,
        }
        return [name for name in PASSED if given.get(name, True)]


def conflicts(checkpoints: Mapping[str, bytes], trust: Trust) -> list[Check]:
    """What checkpoints prove with no export. An empty list establishes nothing."""
    tally = Tally()
    forks.compare_pairs(forks.opened(checkpoints, trust, tally), tally)
    return _failures(tally, _OF_THE_TREE)


def examine(
    lines: Iterable[bytes], trust: Trust, asked: Asked, workers: Workers | None = None
) -> History:
    tally, reader = Tally(), Reader(lines)
    held = forks.opened(asked.checkpoints, trust, tally)
    forks.compare_pairs(held, tally)
    try:
        found = _walk(reader, trust, asked.dataset, held, tally, workers or Alone())
    except EvidenceError as error:
        tally.fail("export", f"line {reader.line}: {error}")
        found = None
    if found is None:  # what unproven events say is no finding
        return History(verified=False, checks=_failures(tally, _OF_THE_TREE))
    log, datasets = found
    places = list(_places(asked.bundles, datasets, tally))
    _demands(asked, datasets, tally)
    checks = [tally.check(name) for name in asked.checks()]
    if tally.failed - _TRUE_SO_FAR:
        return History(verified=False, checks=checks)
    return History(
        verified=not tally.failed,
        checks=checks,
        origin=log.tree.origin,
        size=log.tree.size,
        witnesses=log.witnesses,
        datasets=datasets,
        bundles=places,
        not_established=list(_not_established(log, trust, held, datasets)),
    )


def _walk(
    reader: Reader,
    trust: Trust,
    only: str | None,
    held: Mapping[str, Checkpoint],
    tally: Tally,
    workers: Workers,
) -> tuple[ledger_proof.Log, list[DatasetHistory]] | None:
    """None unless the events lie under a trusted checkpoint."""
    header = reader.header()
    if (log := _log(header.checkpoint.encode(errors="replace"), trust, tally)) is None:
        return None
    forks.compare_with_checkpoint(held, log.tree, tally)
    tree = forks.Tree(checkpoint.size for checkpoint in (log.tree, *held.values()))
    # Each record's verdict would only repeat that witnesses are lacking.
    backlog = Backlog(Examiner(trust.for_one_record(), log), workers)
    walk = Walk(header.datasets, only, backlog, tally)
    try:
        for leaf in reader.leaves(header, log.tree.size):
            tree.append(walk.add(leaf))
    except EvidenceError:
        backlog.finish()  # whether a step is taken must not depend on the number of workers
        raise
    backlog.finish()
    fault = "the leaves do not give the checkpoint's root: an event was changed, moved or replaced"
    if not tally.require("root", tree.roots[log.tree.size] == log.tree.root, fault):
        return None
    forks.compare_with_tree(held, log.tree, tree, tally)
    return log, walk.close()


def _failures(tally: Tally, among: Iterable[str]) -> list[Check]:
    return [tally.check(name) for name in among if name in tally.failed]


def _log(signed: bytes, trust: Trust, tally: Tally) -> ledger_proof.Log | None:
    try:
        tree = ledger_proof.trusted_checkpoint(signed, trust)
    except EvidenceError as error:
        tally.fail("checkpoint", str(error))
        return None
    log = ledger_proof.Log(tree, [], ())
    try:
        log = ledger_proof.under(tree, signed, trust, ())
        ledger_proof.check_witnessed(log.witnesses, trust)
    except EvidenceError as error:
        tally.fail("witnesses", str(error))
    return log


def _places(
    bundles: Mapping[str, Verdict], datasets: list[DatasetHistory], tally: Tally
) -> Iterator[Place]:
    runs = {(d.terms, r.run): (d, r) for d in datasets for r in d.runs} if bundles else {}
    for name, verdict in bundles.items():
        if failed := first_failed(verdict.checks):
            tally.fail("bundles", f"{name} does not verify: {failed.id}: {failed.detail}")
        elif found := [
            runs[key]
            for guard in ("terms", "offer")
            if (key := (verdict.digests.get(guard, ""), verdict.run or 0)) in runs
        ]:
            for dataset, run in found:
                where = {"position": run.position, "of": len(dataset.runs)}
                yield Place(bundle=name, terms=dataset.terms, run=run.run, **where)
                if verdict.shards and verdict.metrics:
                    counted = any(run.run in each.counted for each in dataset.shard_sets)
                    fault = f"{name} is run {run.run}, but an earlier run scored that shard"
                    tally.require("counted-shards", counted, fault)
        else:
            fault = f"{name} is run {verdict.run} on {verdict.dataset}, which this audit lacks"
            tally.fail("bundles", fault)
            pinned = verdict.digests["dataset"], verdict.digests["terms"]
            twice = any(d.ciphertext == pinned[0] and d.terms != pinned[1] for d in datasets)
            tally.require("one-terms", not twice, f"{name} has the same ciphertext on other terms")


def _demands(asked: Asked, datasets: list[DatasetHistory], tally: Tally) -> None:
    if asked.dataset is not None:
        tally.require("required-dataset", datasets, f"it shows no dataset {asked.dataset}")
    if (most := asked.max_releases) is not None:
        for d in datasets:
            fault = f"{d.name} had {d.releases} releases, more than {most}"
            tally.require("required-max-releases", d.releases <= most, fault)
            fault = f"{d.name} was restored and not resumed, so its releases are not known"
            tally.require("required-max-releases", d.standing != "frozen", fault)


def _not_established(
    log: ledger_proof.Log,
    trust: Trust,
    held: Mapping[str, Checkpoint],
    datasets: list[DatasetHistory],
) -> Iterator[str]:
    yield (
        f"That there were no runs after this checkpoint, of {log.tree.size} events. An old export "
        "passes unless you hold a later checkpoint or bundle."
    )
    yield "That the same data was not sealed again, or used on another ledger or with no ledger."
    if any(d.key_holder == "operator" for d in datasets):
        yield "That the operator, who held a data key, did not use it outside the ledger."
    if any(d.key_holder == "evaluator" for d in datasets):
        yield "That the evaluator, who held a data key, used it only as the ledger shows."
    if any(d.offer for d in datasets):
        yield "That a provider, who holds an offer's key, used it only as the ledger shows."
    if not log.witnesses:
        also = "" if held else ", and you gave no checkpoint or bundle to compare"
        yield f"That everybody is shown this same ledger: no trusted witness cosigned it{also}."
    if trust.require_time_stamp:
        yield "That the runs have time stamps: only their bundles carry those, and no export does."
    used = {run.site for d in datasets for run in d.runs if run.site}
    for name in sorted(used & {site.name for site in trust.sites if site.unconfirmed}):
        yield f"That the key of site {name} is the site's: the trust file has it from the operator."
    levels = {run.level for d in datasets for run in d.runs}
    if "simulated" in levels:
        yield "Any result at level `simulated`: whoever ran it could read the data and sign it."
    if "operator" in levels:
        yield (
            "Any result at level `operator`: the submitting account holds the site's key, could "
            "read the data, and could have signed any result."
        )
    if any(run.site_kind == "lab" for d in datasets for run in d.runs):
        yield "That a site of kind `lab` is a centre: it is a throw-away cluster on one host."
    if any(run.release and not run.builtin_relay for d in datasets for run in d.runs):
        yield (
            "That a run's relay passed its calls to the model: the relay's image was the "
            "evaluator's choice. Check a run's bundle with `heldout verify --relay`."
        )
    yield (
        "More of any one run than its bundle does (see `heldout verify`). The sealed results are "
        "not in an export, and its times are the operator's word."
    )
