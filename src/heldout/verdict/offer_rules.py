"""What an offer's terms ask of a plan. Gate, provider's broker and verifier all apply these.

An evaluator can sign any plan, and whatever of it reached the model or the relay could make them
hand over the weights.
"""

from collections.abc import Iterator

from heldout.config import pinned_env
from heldout.formats.offer import Offer
from heldout.formats.plan import Part, Plan, Served, Service
from heldout.verdict import programs
from heldout.verdict.metric_bits import metric_bits


def faults(offer: Offer, plan: Plan, signer: str) -> Iterator[str]:
    """Each term that the plan breaks, in words. `signer` is the id of the plan's key."""
    if signer not in offer.signers:
        yield f"it was made for other evaluators than {signer}"
    if offer.sites and plan.site not in offer.sites:
        yield f"it was made for the site {' or '.join(offer.sites)}, not for {plan.site}"
    part = plan.offered_part
    if part is None or _as_served(part) != _as_served(offer.model):
        yield "the plan has changed the model, its routes, or what may leave the node"
    yield from _neighbour_faults(offer, plan)
    usual = pinned_env.changed(plan.ambient, plan.resources.cpus) == {}
    if not (usual and set(plan.ambient) == set(pinned_env.NAMES) and plan.address_randomisation):
        yield "a plan may give an offered model only a seed and resources; remove its other changes"
    if not programs.is_builtin(plan, plan.relay):
        yield "the relay is not heldout's own, in any release that this one knows"
    if offer.harnesses and not set(offer.harnesses) & _names(plan, plan.harness):
        whole = programs.whole_digest(plan, plan.harness)
        yield f"it does not list this harness, whose whole digest is {whole}"
    yield from _limit_faults(offer, plan)


def _as_served(part: Served) -> dict[str, object]:
    return part.model_dump(exclude={"name", "role", "gpus"})


def _neighbour_faults(offer: Offer, plan: Plan) -> Iterator[str]:
    """Further containers are the evaluator's code, and the harness can pass replies to them."""
    if isinstance(plan.offered_part, Service) and not offer.as_service:
        yield "it does not allow its model to be a service"
    others: list[tuple[Part, list[str]]] = [(s, offer.services) for s in plan.services]
    others += [(plan.sandbox, offer.sandboxes)] if plan.sandbox else []
    for part, listed in others:
        if not (part.sealed or set(listed) & {"any", *_names(plan, part)}):
            whole = programs.whole_digest(plan, part)
            yield f"it does not list the {part.name}, whose whole digest is {whole}"


def _names(plan: Plan, part: Part) -> set[str | None]:
    """What an offer may list it as. An image's digest stands only for that image, unchanged."""
    names: set[str | None] = {programs.whole_digest(plan, part)}
    if programs.is_builtin(plan, part):
        names.add(programs.BUILTIN)
    if programs.is_only_an_image(plan, part):
        names |= {part.image.digest, part.image.manifest}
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
