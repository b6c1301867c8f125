"""Chooses the version in which a plan is written, from those that the site's nodes read."""

from heldout.errors import InputError
from heldout.formats.base import PLAN_VERSIONS
from heldout.formats.plan import Plan
from heldout.formats.v1 import convert
from heldout_app.home.home import Home
from heldout_control import gate
from heldout_control.site import Site


def stated(home: Home) -> Site:
    """The site as its gate knows it. A courier's own site.toml states no versions."""
    return home.site_view.site if home.joined else home.site


def choose(home: Home) -> int:
    """The latest version that both this release and the site's nodes know. Raises InputError."""
    site = stated(home)
    if not (shared := set(site.nodes_read) & set(PLAN_VERSIONS)):
        raise InputError(
            f"{gate.unread_version(max(PLAN_VERSIONS), site)}, which is from a later release. "
            "Upgrade heldout. Nothing was queued."
        )
    return max(shared)


def check_readable(home: Home, plan: Plan) -> None:
    """Raises InputError unless the site's nodes could read all of the plan."""
    site = stated(home)
    if plan.version not in site.nodes_read:
        raise InputError(
            f"{gate.unread_version(plan.version, site)}. Run the plan's file instead. "
            "Nothing was queued."
        )
    try:
        if plan.version == 1:
            convert.downgraded(plan)
            if len(plan.metrics) > 100 or max(map(len, plan.metrics)) > 64:
                raise convert.NeedsLaterVersion("a 101st metric, or a name of over 64 characters,")
    except convert.NeedsLaterVersion as error:
        raise InputError(
            f"{error.field} needs a plan of version {max(PLAN_VERSIONS)}, and the nodes of "
            f"{site.name} read version 1. Remove it, or ask the operator to have the nodes "
            "upgraded. Nothing was queued."
        ) from None
