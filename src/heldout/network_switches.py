"""A site's two switches for the harness's network. The gate and the node both enforce them."""

from heldout.errors import ReasonError
from heldout.formats.plan import Plan


def check(plan: Plan, *, node_network: bool | None, allow_lists: bool | None) -> None:
    """Raises ReasonError if the plan needs a network that is switched off. None allows it."""
    if node_network is False and plan.harness.network != "none":
        raise ReasonError("site-policy", "node_network is false, so remove harness.network")
    if allow_lists is False and plan.harness.allow:
        raise ReasonError("site-policy", "allow_lists is false, so remove the harness's allow-list")
