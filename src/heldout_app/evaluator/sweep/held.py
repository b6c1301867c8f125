"""Whether a ranking held: every variant has the same place in two sets of verified runs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout.errors import InputError
from heldout.formats.trust import Trust
from heldout.verdict import cautions
from heldout_app.auditor import comparison
from heldout_app.evaluator.sweep import folder
from heldout_app.evaluator.sweep.grid import chosen_metric
from heldout_app.evaluator.sweep.ranking import Better, Standing, method

Groups = dict[str, list[comparison.Run]]


@dataclass(frozen=True)
class Held:
    held: bool
    metric: str
    better: Better
    method: str
    rankings: list[list[Standing]]
    moved: list[str]  # or that lack a place in either
    differences: dict[str, dict[str, list[str]]]  # by variant and layer
    trusted: list[list[str]]  # for each side, its levels and trust files
    cautions: dict[str, str]  # by variant, the labels of its runs' cautions

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def of_sweeps(
    paths: Sequence[Path], trusts: Mapping[str, Trust], metric: str | None, better: Better | None
) -> Held:
    lists = [folder.listing(path) for path in paths]
    first, second = (
        folder.by_variant(listed, folder.runs(path, listed, trusts))
        for path, listed in zip(paths, lists, strict=True)
    )
    if odd := sorted(first.keys() ^ second.keys()):
        raise InputError(f"only one of the sweeps has {', '.join(odd)}. Sweep the same variants.")
    return _held(first, second, metric or lists[0].metric, better or lists[0].better)


def of_bundles(
    paths: Sequence[Path], trusts: Mapping[str, Trust], metric: str | None, better: Better | None
) -> Held:
    """The second half of `paths` repeats the first, in the same order."""
    runs, half = [comparison.opened(path, trusts) for path in paths], len(paths) // 2
    labels = [f"{a} / {b}" for a, b in zip(paths[:half], paths[half:], strict=True)]
    _check_distinct(runs)
    first, second = (
        {label: [run] for label, run in zip(labels, side, strict=True)}
        for side in (runs[:half], runs[half:])
    )
    return _held(first, second, metric, better or "higher")


def _check_distinct(runs: Sequence[comparison.Run]) -> None:
    seen: dict[str, comparison.Run] = {}
    for run in runs:
        if (other := seen.setdefault(run.plan.nonce, run)) is not run:
            raise InputError(
                f"{other.path} and {run.path} are the same run, which cannot confirm itself. "
                "Make another, with `heldout replay` or `heldout sweep`."
            )


def _held(first: Groups, second: Groups, metric: str | None, better: Better) -> Held:
    sides = [[run for group in side.values() for run in group] for side in (first, second)]
    runs = sides[0] + sides[1]
    comparison.check_one_dataset(runs)
    _check_distinct(runs)
    if len(first) < 2:
        raise InputError("a ranking needs two variants or more. Compare two bundles instead.")
    shared = [name for name in runs[0].plan.metrics if all(name in r.plan.metrics for r in runs)]
    if not shared:
        raise InputError("no metric is declared in all of these runs. Check the files named.")
    metric = chosen_metric(metric, shared, "--metric")
    rankings = [folder.standings(side, metric, better) for side in (first, second)]
    before, after = ({s.variant: s.rank for s in ranking} for ranking in rankings)
    moved = [name for name, rank in before.items() if rank is None or rank != after[name]]
    return Held(
        held=not moved,
        metric=metric,
        better=better,
        method=method(rankings[0] + rankings[1]),
        rankings=rankings,
        moved=moved,
        differences={name: comparison.differences(first[name], second[name]) for name in first},
        trusted=[sorted({run.trusted for run in side}) for side in sides],
        cautions={name: said for name in first if (said := _cautions(first[name] + second[name]))},
    )


def _cautions(runs: Sequence[comparison.Run]) -> str:
    return cautions.labels(caution for run in runs for caution in run.verdict.cautions)
