"""Two runs side by side, and their paired test, as text. The JSON comes from the same objects."""

from collections.abc import Iterator, Sequence

from heldout import scores
from heldout.formats.base import printable
from heldout_app.auditor.comparison import Comparison, Run
from heldout_app.evaluator.paired.significance import Difference, Paired
from heldout_cli.output import text

REPLAY_LIMITS = "The kernel was the host's, not the image's. Reproduced does not mean correct."


def lines(found: Comparison) -> Iterator[str]:
    first, second = found.runs
    two_models = bool(found.differences["input"])
    if found.one_run:
        yield f"Both bundles are of ONE run, number {first}, so nothing was reproduced."
    elif two_models:
        same = ", and their scores agree" if found.agree else ", so their scores need not agree"
        yield f"Runs {first} and {second} are of different models{same}."
    else:
        yield f"Runs {first} and {second} {'agree' if found.agree else 'DO NOT agree'}."
    if found.public:
        yield f"  {text.PUBLIC}"
    for run, outcome, trusted in zip(found.runs, found.outcomes, found.trusted, strict=True):
        yield f"  Run {run} verified {trusted}."
        if outcome != "succeeded":
            yield f"  Run {run} has no metrics: its outcome is {outcome}."
    yield from _scores(found, two_models)
    for run, cautions in zip(found.runs, found.cautions, strict=True):
        if cautions:
            yield from (f"The cautions for run {run}:", *text.cautions(cautions))
    for run, claims in zip(found.runs, found.claims, strict=True):
        if claims:
            yield from (f"The claims that run {run} signed:", *text.claims(claims))
    yield "What differed:"
    for layer, names in found.differences.items():
        yield f"  {layer}: {printable(', '.join(names)) or 'nothing that the bundles record'}"
    paired = "To test whether one model is better, the evaluator adds --paired."
    limits = "Reproduced does not mean correct." if "kernel" in found.differences else REPLAY_LIMITS
    yield paired if two_models else limits


def _scores(found: Comparison, two_models: bool) -> Iterator[str]:
    by_name = {score.name: score for score in found.metrics}
    a = scores.in_words({s.name: s.first for s in found.metrics if s.first is not None})
    b = scores.in_words({s.name: s.second for s in found.metrics if s.second is not None})
    names = list(a | b)
    if not two_models and all(by_name[name].agrees for name in names):
        # Then an interval's end is all that disagrees, and rounding could hide it.
        names += [score.name for score in found.metrics if not score.agrees]
    cpu = "another CPU" if "CPU" in found.differences["environment"] else "the same kind of CPU"
    for name in names:
        score = by_name[name]
        values = " and ".join(
            "none" if value is None else shown.get(name, scores.number(value))
            for shown, value in ((a, score.first), (b, score.second))
        )
        words = "within" if score.agrees else f"outside, on {cpu}"
        words = "missing" if None in (score.first, score.second) else words
        judged = "" if two_models else f", tolerance {score.tolerance:g}: {words}"
        yield f"  {printable(name)}: {values}{judged}"


def paired_lines(found: Paired, runs: Sequence[Run]) -> Iterator[str]:
    metric, side = printable(found.metric), "higher" if found.difference > 0 else "lower"
    if found.significant:
        yield f"B's {metric} is {side} than A's on these {found.items} items, beyond chance."
    else:
        yield f"These {found.items} items do not show a difference in {metric} between A and B."
    for letter, run in zip("AB", runs, strict=True):
        model = run.verdict.programs.get("model")
        label = f" ({printable(model.label)})" if model and model.label else ""
        score = scores.in_words(run.verdict.metrics)[found.metric]
        yield f"  {letter}: {score} in run {run.verdict.run}{label}, level {run.verdict.level}"
        yield from text.cautions(run.verdict.cautions)
    yield f"  B minus A: {difference(found)}"
    yield f"  method: {found.method}"
    if runs[0].verdict.public:
        yield f"  {text.PUBLIC}"
    if runs[0].plan == runs[1].plan:
        yield "  Both bundles are of ONE run."


def difference(test: Difference) -> str:
    short = float(f"{test.difference:.4g}")
    ends = min(test.low, short), max(test.high, short)
    p = "p < 1e-300" if test.p < 1e-300 else f"p = {test.p:.3g}"
    return f"{scores.with_interval(short, ends)}, {p}"
