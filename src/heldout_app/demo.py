"""The digits example, from sealing to the bundle."""

import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from heldout import shipped
from heldout.config.planfile import PlanFile
from heldout.formats.plan import Allowance
from heldout_app.evaluator import run_plan, sealing
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_images import images

_DIGITS = shipped.EXAMPLES / "digits"
# These digits are public, so their terms can admit any laptop.
ANY_HOST: tuple[Allowance, ...] = ("swap", "core-dumps", "visible-processes")


def prepare(home: Home, folder: Path, report: Reporter, allow: Sequence[Allowance]) -> PlanFile:
    """Seal the digits into `folder`, and return a plan whose paths start there."""
    plan = tomllib.loads((_DIGITS / "plan.toml").read_text())
    for role in ("model", "harness"):
        image = _DIGITS / plan[role]["image"]
        plan[role]["image"] = str(images.cached_build(image) if home.site.slurm else image)
    sealed = folder / plan["dataset"]["sealed"]
    sealing.seal(home, _DIGITS / "data" / "heldout.csv", sealed, report, allow=allow)
    return PlanFile.model_validate(plan)


def submit(home: Home, report: Reporter, allow: Sequence[Allowance] = ANY_HOST) -> int:
    """Seal the digits, submit their plan, and return the run's number."""
    with tempfile.TemporaryDirectory() as scratch:
        plan = prepare(home, Path(scratch), report, allow)
        return run_plan.submit_typed(home, plan, Path(scratch), report)
