"""`heldout site`: the commands for a centre, and for an account at one."""

import click

from heldout_cli.commands import Lazy

_COMMANDS = {
    "check": "centre.check",
    "render": "centre.install",
    "package": "centre.install",
    "microvm": "centre.install",
    "install": "centre.install",
    "verify": "centre.install",
    "uninstall": "centre.install",
    "enrol": "centre.enrol",
    "certify": "centre.enrol",
    "reference": "centre.vouch",
    "revoke": "centre.vouch",
    "diff": "centre.diff",
    "account": "centre.account",
}


@click.group("site", cls=Lazy, sections={"Commands": _COMMANDS})
def site_command() -> None:
    """Check, set up and compare the places where jobs run."""
