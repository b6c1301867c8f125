"""Shows a provider what a plan on their offer asks, and passes on their answer."""

from dataclasses import dataclass

from heldout import statements
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan
from heldout.verdict import offer_rules, plan_settings, programs
from heldout.verdict.metric_bits import metric_bits
from heldout_app.evaluator import dataset_checks
from heldout_app.home.home import Home


@dataclass(frozen=True)
class Request:
    run: int
    plan: str  # the digest that an approval covers
    asks: dict[str, str]  # in words that are safe to print


def request(home: Home, number: int) -> Request:
    """What a run's plan asks of this home's offer, read from its signed bytes."""
    try:
        signed = statements.verified(
            Plan, home.view.plan(number), home.trust.live().keys_of("evaluator")
        )
    except EvidenceError as error:
        raise InputError(f"the plan of run {number} is no trusted evaluator's: {error}.") from None
    plan = signed.body
    own = dataset_checks.own(home).get(plan.offer.ciphertext) if plan.offer else None
    if not (own and isinstance(own.body, Offer)):
        raise InputError(f"run {number} is not of a model that you offer. See `heldout list`.")
    if fault := next(offer_rules.faults(own.body, plan, signed.signer.id), None):
        raise InputError(f"your broker would refuse run {number} in any case: {fault}.")
    evaluator = next(key.name for key in home.trust.keys if key.public == signed.signer)
    asks = {"offer": own.body.name, "evaluator": f"{evaluator} ({signed.signer.id})"}
    asks |= {"plan": plan.name, "site": plan.site, **_containers(plan), **plan_settings.of(plan)}
    asks["metrics can carry"] = f"{metric_bits(plan)} bits"
    return Request(number, signed.digest, {k: printable(v, 1 << 20) for k, v in asks.items()})


def _containers(plan: Plan) -> dict[str, str]:
    """All that would stand beside the provider's model."""
    said: dict[str, str] = {}
    for part in plan.containers:
        if part.sealed or part.role == "relay":
            continue
        name = part.name
        ours = "heldout's own" if programs.is_builtin(plan, part) else "the evaluator's own code"
        said |= {
            name: f"{ours}, whole digest {programs.whole_digest(plan, part)}",
            f"{name} image": f"sha256 {part.image.manifest or part.image.digest}",
            f"{name} command": " ".join(part.command),
            f"{name} workdir": part.workdir or "",
            f"{name} variables": ", ".join(f"{n}={value}" for n, value in part.env.items()),
            f"{name} inputs": ", ".join(f"{n} {blob.manifest}" for n, blob in part.inputs.items()),
        }
    said["harness network"] = ", ".join(plan.harness.allow) or plan.harness.network
    return {name: text for name, text in said.items() if text}


def answer(home: Home, asked: Request, *, approved: bool) -> None:
    """The broker here learns it first, since the control plane's word releases nothing."""
    if approved and (run := home.view.status(asked.run)).state in ("stopping", "recorded"):
        raise InputError(
            f"run {run.run} is over, so nothing was approved. The evaluator can submit it again."
        )
    if approved:
        home.broker.approve(asked.plan)
    else:
        home.broker.withdraw(asked.plan)
    home.view.approve(asked.run, approved)
