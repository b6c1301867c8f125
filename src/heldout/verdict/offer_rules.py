"""What an offer's terms ask of a plan. Gate, provider's broker and verifier all apply these.

An evaluator can sign any plan, and whatever of it reached the model or the relay could make them
hand over the weights.
"""

from collections.abc import Iterator

from heldout.config import pinned_env
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan
from heldout.verdict import programs
from heldout.verdict.metric_bits import metric_bits


def faults(offer: Offer, plan: Plan, signer: str) -> Iterator[str]:
    """Each term that the plan breaks, in words. `signer` is the id of the plan's key."""
    if signer not in offer.signers:
        yield f"it was made for other evaluators than {signer}"
    if offer.sites and plan.site not in offer.sites:
        yield f"it was made for the site {' or '.join(offer.sites)}, not for {plan.site}"
    if plan.model != offer.model:
        yield "the plan has changed the model, its routes, or what may leave the node"
    usual = pinned_env.changed(plan.ambient, plan.resources.cpus) == {}
    if not (usual and set(plan.ambient) == set(pinned_env.NAMES) and plan.address_randomisation):
        yield "a plan may give an offered model only a seed and resources; remove its other changes"
    if not programs.is_builtin(plan, plan.relay):
        yield "the relay is not heldout's own, in any release that this one knows"
    if offer.harnesses and not set(offer.harnesses) & _names_of_harness(plan):
        whole = programs.whole_digest(plan, plan.harness)
        yield f"it does not list this harness, whose whole digest is {whole}"
    yield from _limit_faults(offer, plan)


def _names_of_harness(plan: Plan) -> set[str | None]:
    """What an offer may list it as. An image's digest stands only for that image, unchanged."""
    harness = plan.harness
    names: set[str | None] = {programs.whole_digest(plan, harness)}
    if programs.is_builtin(plan, harness):
        names.add(programs.BUILTIN)
    if programs.is_only_an_image(plan, harness):
        names |= {harness.image.digest, harness.image.manifest}
    return names


def _limit_faults(offer: Offer, plan: Plan) -> Iterator[str]:
    limits, offered, most = plan.limits, offer.model.offered, offer.max_reply_bytes
    if limits.calls > offer.max_calls:
        yield f"limits.calls may be {offer.max_calls} at most"
    if limits.reply_bytes is None or limits.reply_bytes > most:
        yield f"limits.reply_bytes may be {most} at most"
    # An exploited server could fill a shared log with its weights.
    elif offered and offered.log and limits.reply_bytes + limits.log_bytes > most:
        yield f"limits.reply_bytes and log_bytes may be {most} at most together"
    only_metrics = offered and offered.results == "metrics"
    if only_metrics and (bits := metric_bits(plan)) > offer.max_metric_bits:
        yield (
            f"the metrics can carry {bits} bits, and it allows {offer.max_metric_bits}; declare "
            "fewer metrics or decimals"
        )
