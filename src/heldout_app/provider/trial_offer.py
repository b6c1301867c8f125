"""Makes a real offer from an OFFER.toml in a rehearsal's throw-away home."""

from dataclasses import dataclass
from pathlib import Path

from heldout import statements
from heldout.config import offerfile, planfile
from heldout.errors import InputError
from heldout.formats.offer import Offer
from heldout.verdict.metric_bits import metric_bits
from heldout_app.evaluator import named_offer, pin_plan, plaintext_guard, run_plan
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_app.provider import approval, offering

_ANY_HOST = ["swap", "core-dumps", "visible-processes"]


@dataclass(frozen=True)
class Trial:
    typed: offerfile.OfferFile
    folder: Path

    def make(self, stage: Home, output: Path, report: Reporter) -> None:
        """Offer it to `stage` itself, with every log shared. What it asks of a plan is kept."""
        terms = self.typed.terms
        here = {"evaluators": [], "sites": [], "site_kinds": [], "min_level": "simulated"}
        shown = {"results": "items", "share_log": True, "allow": [*terms.allow, *_ANY_HOST]}
        typed = self.typed.model_copy(update={"terms": terms.model_copy(update=here | shown)})
        offering.make(stage, typed, self.folder, output, report)

    def check(self, stage: Home, plan: planfile.PlanFile, folder: Path, report: Reporter) -> None:
        """Raises InputError if the real offer would refuse the plan."""
        resolved, terms = pin_plan.resolve(stage, plan, folder, report), self.typed.terms
        run_plan.check_gate(stage, resolved, 0)
        # The gate did not count them, since this offer gives more than metrics.
        bits = metric_bits(resolved.plan)
        if terms.results == "metrics" and bits > terms.max_metric_bits:
            raise InputError(
                f"the plan's metrics can carry {bits} bits, and terms.max_metric_bits is "
                f"{terms.max_metric_bits}. Raise it, or declare fewer metrics or decimals."
            )

    def approve(self, stage: Home, run: int) -> None:
        if self.typed.terms.approve:
            approval.answer(stage, approval.request(stage, run), approved=True)


def read(home: Path, path: Path) -> Trial:
    """Raises InputError unless `path` is an OFFER.toml whose files hold no secret of `home`."""
    if signed := _signed(path):
        raise InputError(
            f"{path} is a signed offer, whose model is sealed and cannot be rehearsed. To try your "
            f"harness, give [model] an image of your own that answers "
            f"{', '.join(signed.model.routes)}. `heldout check` compares the plan with the offer's "
            "terms. If you are the provider, name your OFFER.toml as model.offer."
        )
    typed = offerfile.read(path)
    for name in (typed.model.image, *typed.model.inputs.values()):
        plaintext_guard.keep_out(home, path.parent / name)
    return Trial(typed, path.parent)


def _signed(path: Path) -> Offer | None:
    try:
        return statements.unverified(Offer, named_offer.envelope_of(path))
    except InputError:
        if path.suffix == ".offer":  # a damaged one, which is no TOML to correct
            raise
        return None
