"""`heldout site`: the commands for a centre, and for an account at one."""

import click

from heldout_cli.commands import Lazy

_COMMANDS = {
    "check": "site_check",
    "render": "site_install",
    "install": "site_install",
    "uninstall": "site_install",
    "enrol": "site_enrolment",
    "certify": "site_enrolment",
    "diff": "site_diff",
    "account": "site_account",
}


@click.group("site", cls=Lazy, modules=_COMMANDS)
def site_command() -> None:
    """Check, set up and compare the places where jobs run."""
