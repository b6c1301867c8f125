"""What `run` and `check` do with --shards."""

import signal
from dataclasses import asdict
from pathlib import Path

import click

from heldout import scores
from heldout.formats.shard import MOST_SHARDS
from heldout_app.evaluator import sharding
from heldout_app.home.home import Home
from heldout_app.progress import warn
from heldout_cli.output import progress, run_text, text

shards_option = click.option(
    "--shards",
    type=click.IntRange(1, MOST_SHARDS),
    metavar="N",
    help="Split the items over N jobs. Each spends a key release.",
)


def cost(sharded: sharding.Sharded) -> str:
    """Say what the shards that are still to run will spend."""
    return (
        f"shards to run: {len(sharded.lacking)}, each of which spends a key release. "
        f"The public counts of the whole set can carry {sharded.bits} bits."
    )


def run_shards(home: Home, plan: Path, total: int, folder: Path, as_json: bool) -> int:
    """Run the shards that have not succeeded, print the whole result, and return the status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress.shown() as report:
            sharded = sharding.Sharded(home, plan, total, folder, report)
        if sharded.lacking:
            warn(cost(sharded))
        with progress.shown() as report:
            done = sharded.run(report)
    except KeyboardInterrupt:
        warn("stopped. Shards that were queued go on. Give the same command again to collect them.")
        raise
    failed = [(attempt, result) for attempt, result in done.ran if result.reason]
    warnings = text.warnings(_warnings(done))
    if as_json:
        text.print_json(_as_json(done, folder))
        for line in warnings:
            click.echo(line, err=True)
    else:
        click.echo("\n".join([*_lines(done), *warnings, f"  bundles: {folder}"]))
        if done.verdict:
            click.echo(run_text.see_caveats(folder, home))
    for attempt, result in failed:
        click.echo(f"Shard {attempt.number}: {run_text.explain_failure(result)}", err=True)
    if failed:
        warn("give the same command again, and it runs only the shards that have no score.")
    return 3 if failed else 0


def _lines(done: sharding.SetResult) -> list[str]:
    rows = [
        f"  shard {a.number}: run {a.run}, attempt {a.attempt}, {result.outcome}"
        + (f" ({result.reason})" if result.reason else f", {scores.one_line(result.metrics, 60)}")
        for a, result in done.ran
    ]
    if not (whole := done.verdict):
        return [f"Not all {len(rows)} shards succeeded, so there is no score yet", *rows]
    headline = f"All {len(rows)} shards succeeded, at level {whole.level}"
    return [
        *text.run_scores(headline, whole.metrics),
        *text.cautions(whole.cautions),
        *text.claims(whole.claims),
        *([f"  {text.PUBLIC}"] if whole.public else []),
        *text.calls(whole.calls, _error_replies(done)),
        *rows,
    ]


def _warnings(done: sharding.SetResult) -> list[str]:
    """Each names its shards, since its counts are of one shard's items and not of all."""
    numbers: dict[str, list[str]] = {}
    for attempt, result in done.ran:
        for said in dict.fromkeys(result.warnings):
            numbers.setdefault(said, []).append(str(attempt.number))
    return [
        f"in {'each of shards' if where[1:] else 'shard'} {', '.join(where)}: {said}"
        for said, where in numbers.items()
    ]


def _error_replies(done: sharding.SetResult) -> dict[str, int] | None:
    total: dict[str, int] = {}
    for _, result in done.ran:
        if result.error_replies is None:
            return None
        total |= {status: total.get(status, 0) + n for status, n in result.error_replies.items()}
    return total


def _as_json(done: sharding.SetResult, folder: Path) -> dict[str, object]:
    """The keys of one run's result, for the whole set. Without a score, the first failure's."""
    results = [result for _, result in done.ran]
    like = next((result for result in results if result.reason), results[0]).to_json()
    like |= {"run": None, "bundle": str(folder), "unconfirmed_metrics": {}, "cautions": []}
    like |= {"calls": None, "error_replies": _error_replies(done)}
    like["warnings"] = _warnings(done)
    if done.verdict:
        like |= {key: value for key, value in done.verdict.to_json().items() if key in like}
    return like | {"shards": [result.to_json() | asdict(attempt) for attempt, result in done.ran]}
