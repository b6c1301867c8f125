"""The digits example, from sealing to the bundle."""

import tempfile
import tomllib
from pathlib import Path

from heldout import shipped
from heldout.config.planfile import PlanFile
from heldout.formats.plan import Allowance
from heldout_app.evaluator import run_plan, sealing
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_images import images

_DIGITS = shipped.EXAMPLES / "digits"


def submit(home: Home, report: Reporter) -> int:
    plan = tomllib.loads((_DIGITS / "plan.toml").read_text())
    for role in ("model", "harness"):
        folder = _DIGITS / plan[role]["image"]
        plan[role]["image"] = str(images.cached_build(folder) if home.site.slurm else folder)
    with tempfile.TemporaryDirectory() as scratch:
        sealed = Path(scratch, plan["dataset"]["sealed"])
        # These digits are public, so their terms admit any laptop.
        allow: tuple[Allowance, ...] = ("swap", "core-dumps", "visible-processes")
        sealing.seal(home, _DIGITS / "data" / "heldout.csv", sealed, report, allow=allow)
        return run_plan.submit_typed(home, PlanFile.model_validate(plan), Path(scratch), report)
