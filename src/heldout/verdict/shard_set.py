"""Decides whether some bundles are all the shards of one evaluation, and gives its one verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from heldout import shards
from heldout.formats.base import LEVELS, printable
from heldout.formats.plan import Plan
from heldout.formats.shard import Share
from heldout.verdict.cautions import ONE_SHARD, Caution
from heldout.verdict.claims import judge
from heldout.verdict.result import Verdict
from heldout.verdict.stamped import Stamp
from heldout.verdict.verifier import Check, Findings, first_failed

T = TypeVar("T")
_SHOWN = 5  # faults, in one check
_ONLY_AN_AUDIT = (
    "That no other attempt at a shard was scored and then hidden: the evaluator numbers the "
    "attempts, and only an audit shows them all (see `heldout audit --bundle FOLDER`)."
)


@dataclass(frozen=True)
class Checked:
    """What a set needs of one bundle. It is small, since a set may have a thousand."""

    verdict: Verdict
    plan: Plan | None = None
    evaluator: str | None = None  # the key that signed the plan

    @classmethod
    def of(cls, verdict: Verdict, findings: Findings | None) -> "Checked":
        signed = findings.plan if findings else None
        return cls(verdict, signed.body, signed.signer.id) if signed else cls(verdict)


def combine(bundles: Mapping[str, Checked]) -> Verdict:
    """One verdict on bundles that are given by their files' names. Each was checked alone."""
    checks = []
    for name, (passed, find_faults) in _CHECKS.items():
        if faults := find_faults(bundles):
            more = [f"and {len(faults) - _SHOWN} more"] if faults[_SHOWN:] else []
            checks.append(Check(name, "failed", printable("; ".join(faults[:_SHOWN] + more))))
            return Verdict(verified=False, checks=checks)
        checks.append(Check(name, "passed", passed))
    ordered = sorted(bundles.values(), key=lambda each: each.verdict.shards[0].number)
    assert ordered[0].plan
    return _whole(ordered[0].plan, [each.verdict for each in ordered], checks)


def _unverified(bundles: Mapping[str, Checked]) -> list[str]:
    failed = {name: first_failed(each.verdict.checks) for name, each in bundles.items()}
    faults = [f"{name}: {check.id}: {check.detail}" for name, check in failed.items() if check]
    return faults if bundles else ["the folder holds no bundle"]


def _foreign(bundles: Mapping[str, Checked]) -> list[str]:
    if others := [name for name, each in bundles.items() if not each.verdict.shards]:
        return [f"{name} is no shard; to verify ordinary runs, name the files" for name in others]
    sets = {name: (each.verdict.shards[0].set, each.evaluator) for name, each in bundles.items()}
    [(most, _)] = Counter(sets.values()).most_common(1)
    like = next(name for name, found in sets.items() if found == most)
    return [f"{name} is of another evaluation than {like}" for name in sets if sets[name] != most]


def _not_once(bundles: Mapping[str, Checked]) -> list[str]:
    names = defaultdict(list)
    for name, each in bundles.items():
        names[each.verdict.shards[0].number].append(name)
    total, faults = next(iter(bundles.values())).verdict.shards[0].total, []
    for number in range(1, total + 1):
        if not (found := names[number]):
            faults.append(f"shard {number} of {total} is missing")
        elif found[1:]:
            faults.append(f"shard {number} is repeated, in {' and '.join(found)}")
        elif reason := bundles[found[0]].verdict.reason:
            faults.append(f"shard {number} has no score, since {found[0]} ended with {reason}")
    return faults


_CHECKS = {
    "shard-bundles": (
        "each bundle passes every check, and meets all that you require",
        _unverified,
    ),
    "one-set": ("one evaluator signed them all, as shards of one plan", _foreign),
    "each-shard-once": ("each shard is there once, and succeeded", _not_once),
}


def _whole(plan: Plan, parts: Sequence[Verdict], checks: list[Check]) -> Verdict:
    """What the plan decides is the first shard's. What a node decides must hold for all."""
    first, used = parts[0], [part.shards[0] for part in parts]
    counts = ({name: Share(**share) for name, share in use.shares.items()} for use in used)
    metrics = shards.metrics_of(counts, plan.metrics)
    cautions = [c for c in _united(p.cautions for p in parts) if c.id != ONE_SHARD]
    if repeated := [f"{use.number} (attempt {use.attempt})" for use in used if use.attempt > 1]:
        said = f"some shards were run more than once: {', '.join(repeated)}. An earlier attempt "
        said += "may have been ended because it was going badly."
        cautions.append(Caution("repeated-shards", "some shards were repeated", said))
    weakest = min(parts, key=lambda part: LEVELS.index(part.level or LEVELS[0]))
    releases = [part.offer.release or 0 for part in parts if part.offer]
    return Verdict(
        verified=True,
        version=first.version,
        name=first.name,
        dataset=first.dataset,
        evaluator=first.evaluator,
        time=min(part.time or 0 for part in parts),
        stamps=_stamps(parts),
        public=first.public,
        outcome="succeeded",
        level=weakest.level,
        properties=_common([part.properties for part in parts]),
        site=weakest.site,
        key_holder=first.key_holder,
        release=max(part.release or 0 for part in parts),
        offer=weakest.offer and replace(weakest.offer, release=max(releases)),
        shards=used,
        digests=dict(_common([list(part.digests.items()) for part in parts])),
        manifests=first.manifests,
        programs=first.programs,
        gpus=_united(part.gpus for part in parts),
        witnesses=_common([part.witnesses for part in parts]),
        metrics=metrics,
        cautions=cautions,
        settings=dict(_common([list(part.settings.items()) for part in parts])),
        claims=judge(plan.claims, metrics),
        layers=first.layers,
        calls=_summed(part.calls or {} for part in parts) if first.calls else None,
        service_calls={
            name: _summed(part.service_calls.get(name, {}) for part in parts)
            for name in first.service_calls
        },
        checks=checks,
        not_established=[_ONLY_AN_AUDIT, *_united(part.not_established for part in parts)],
        operators_word=_united(part.operators_word for part in parts),
    )


def _stamps(parts: Sequence[Verdict]) -> list[Stamp]:
    """For each authority that stamped every shard, its latest stamp."""
    every = [stamp for part in parts for stamp in part.stamps]
    common = _common([[stamp.authority for stamp in part.stamps] for part in parts])
    return sorted(max(stamp for stamp in every if stamp.authority == name) for name in common)


def _united(lists: Iterable[list[T]]) -> list[T]:
    return list({repr(item): item for each in lists for item in each}.values())


def _common(lists: Sequence[list[T]]) -> list[T]:
    return [item for item in lists[0] if all(item in each for each in lists)]


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)
