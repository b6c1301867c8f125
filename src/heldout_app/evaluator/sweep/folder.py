"""A sweep's folder: `sweep.json`, which lists its runs beforehand, and a bundle for each.

Nobody signs the list. But each plan's signed name holds the sweep's id, the run's place and the
number of runs, and its variant and seed, so a list from which a run was cut no longer fits.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from heldout.config import config_files
from heldout.config.planfile import Seed
from heldout.encoding import canonical, read_json, sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import Count, Digest, Format, Label, Version
from heldout.formats.plan import MetricName, Plan
from heldout.formats.trust import Trust
from heldout.formats.v1 import convert
from heldout.scores import interval
from heldout_app.auditor import comparison
from heldout_app.evaluator.sweep import ranking
from heldout_app.evaluator.sweep.grid import MOST_RUNS

LIST = "sweep.json"


class Cell(Format):
    variant: Label
    seed: Seed
    plan: Digest  # see `pin`


class Listing(Format):
    version: Version = 1
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]
    name: Label
    after: Count  # the home's last run before the sweep began
    metric: MetricName
    better: ranking.Better
    cells: list[Cell] = Field(min_length=1, max_length=MOST_RUNS)

    def plan_name(self, index: int) -> str:
        cell, place = self.cells[index], f"{index + 1}/{len(self.cells)}"
        return f"{self.name[:40]}: {cell.variant}, seed {cell.seed} (sweep {self.id} {place})"

    def bundle(self, folder: Path, index: int) -> Path:
        return folder / f"{index + 1:0{len(str(len(self.cells)))}}.zip"


def pin(plan: Plan) -> str:
    """A digest of all that decides what a run does, in the fields of the plan's own version."""
    parts = [part.model_copy(update={"label": None}) for part in plan.containers]
    bare = plan.model_copy(update={"name": "", "nonce": "", "sequence": 1, "containers": parts})
    if plan.version == 1:
        return sha256(canonical(convert.downgraded(bare)))
    # Without the defaults, so that a later field leaves the digest as it is.
    return sha256(canonical(bare.model_dump(exclude_defaults=True)))


def listing(folder: Path) -> Listing:
    path = folder / LIST
    if not path.is_file():
        raise InputError(f"{folder} has no {LIST}. Name a folder that `heldout sweep` wrote.")
    try:
        table = read_json(config_files.read_text(path, "list of runs").encode())
    except EvidenceError as error:
        raise InputError(f"{path} is damaged: {error}. Put the original back.") from None
    return config_files.validate(Listing, table, str(path))


def run_of(
    folder: Path, listed: Listing, index: int, trusts: Mapping[str, Trust]
) -> comparison.Run:
    path, cell = listed.bundle(folder, index), listed.cells[index]
    if not path.exists():
        raise InputError(f"{path} is missing. Give the `heldout sweep` command again to get it.")
    run = comparison.opened(path, trusts)
    if (run.plan.name, pin(run.plan)) != (listed.plan_name(index), cell.plan):
        raise EvidenceError(
            f"{path} is not the run of '{cell.variant}' with seed {cell.seed} that {LIST} lists. "
            "One of the two files was changed or replaced."
        )
    return run


def runs(folder: Path, listed: Listing, trusts: Mapping[str, Trust]) -> list[comparison.Run]:
    found = [run_of(folder, listed, index, trusts) for index in range(len(listed.cells))]
    comparison.check_one_dataset(found)
    return found


def by_variant(listed: Listing, found: Sequence[comparison.Run]) -> dict[str, list[comparison.Run]]:
    groups: dict[str, list[comparison.Run]] = {}
    for cell, run in zip(listed.cells, found, strict=True):
        groups.setdefault(cell.variant, []).append(run)
    return groups


def standings(
    groups: Mapping[str, Sequence[comparison.Run]], metric: str, better: ranking.Better
) -> list[ranking.Standing]:
    scores = {
        name: [r.verdict.metrics.get(metric) for r in group] for name, group in groups.items()
    }
    intervals = {
        name: [interval(r.verdict.metrics, metric) for r in group if r.verdict.metrics]
        for name, group in groups.items()
    }
    return ranking.rank(scores, better, intervals)
