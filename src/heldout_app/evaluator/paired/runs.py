"""Pairs the items of verified runs, for `heldout compare --paired` and for a sweep's ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from heldout import scores
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.trust import Trust
from heldout_app.auditor import comparison
from heldout_app.evaluator.paired import items, significance
from heldout_app.evaluator.paired.items import Guess, Items
from heldout_app.evaluator.paired.significance import Difference, Paired
from heldout_app.home.home import Home


def opened(first: Path, second: Path, trusts: Mapping[str, Trust]) -> list[comparison.Run]:
    """Verify two bundles, and raise InputError unless both have a score on one dataset."""
    runs = [comparison.opened(path, trusts) for path in (first, second)]
    comparison.check_one_dataset(runs)
    for run in runs:
        if run.verdict.outcome != "succeeded":
            raise InputError(
                f"{run.path} has no score, since its outcome is {run.verdict.outcome} "
                f"({run.verdict.reason}). Name two runs that succeeded."
            )
    return runs


def compare(home: Home, runs: Sequence[comparison.Run], metric: str | None) -> Paired:
    """Test whether two runs differ on their items, or raise InputError with the reason why not."""
    metric = _chosen(runs, metric)
    first, second = (items.read(home, run, metric) for run in runs)
    return Paired(
        metric=metric,
        **asdict(difference([first], [second])),
        items=len(first.labels),
        runs=[run.verdict.run for run in runs],
        cautions=[run.verdict.cautions for run in runs],
    )


def difference(first: Sequence[Items], second: Sequence[Items]) -> Difference:
    """Each side is one run, or one run for each seed. An item then counts once, by its mean."""
    for other in (*first[1:], *second):
        _check_same(first[0], other)
    names = sorted(first[0].labels)
    if len(names) < 2:
        raise InputError("a paired test needs two items or more, and these runs have one.")
    if first[0].guesses:
        return significance.by_resampling(
            _mean_f1,
            *([tuple(r.guesses[n] for r in side) for n in names] for side in (first, second)),
        )
    return significance.of_means(
        *([fmean(run.scores[n] for run in side) for n in names] for side in (first, second))
    )


def _mean_f1(rows: Sequence[tuple[Guess, ...]]) -> float:
    return fmean(map(items.macro_f1, zip(*rows, strict=True)))


def _chosen(runs: Sequence[comparison.Run], given: str | None) -> str:
    first, second = (scores.in_words(run.verdict.metrics) for run in runs)
    shared = [name for name in first if name in second]
    if not shared:
        raise InputError("the two runs have no metric in common. Declare the same one in both.")
    if given is None:
        return "accuracy" if "accuracy" in shared else shared[0]
    if given not in shared:
        raise InputError(
            f"{given!r} is not a score of both runs. With --metric, name one of "
            f"{printable(', '.join(shared), 300)}."
        )
    return given


def _check_same(a: Items, b: Items) -> None:
    if bool(a.guesses) != bool(b.guesses):
        fault = "only one of them used the built-in harness"
    elif odd := a.labels.keys() ^ b.labels.keys():
        fault = f"they have {len(a.labels)} and {len(b.labels)}, and {len(odd)} are in only one"
    elif changed := sum(label != b.labels[name] for name, label in a.labels.items()):
        fault = f"{changed} of them have another label"
    elif any(truth != b.guesses[name][0] for name, (truth, _) in a.guesses.items()):
        fault = "their labels fall into other classes"
    else:
        return
    raise InputError(
        f"{a.run.path} and {b.run.path} did not score the same items: {fault}. Run both models "
        "with the same harness, files and labels."
    )
