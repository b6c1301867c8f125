"""`node install`, `uninstall`, `enrol` and `verify`, for a node that has no `heldout` command."""

import argparse
from pathlib import Path

from heldout_node.install import PREFIX
from heldout_node.settings import CONFIG
from heldout_node.setup import changes, enrolment, integrity


def main(arguments: list[str]) -> int:
    """Run one of these commands, and return the exit status."""
    parser = argparse.ArgumentParser(prog="node")
    commands = parser.add_subparsers(dest="command", required=True)
    install, uninstall, enrol = map(commands.add_parser, ("install", "uninstall", "enrol"))
    install.add_argument("rendered", type=Path, help="a folder from `heldout site render`")
    for command in (install, uninstall):
        command.add_argument("--root", type=Path, default=Path("/"), help="a node image's folder")
        command.add_argument("--dry-run", action="store_true", help="only list the changes")
    enrol.add_argument("--name", help="the node's name in Slurm, if not its short host name")
    enrol.add_argument("--new-key", action="store_true", help="replace the node's key")
    enrol.add_argument("--certificate", type=Path, help="install the answer to a request")
    enrol.add_argument("--no-tpm", action="store_true", help="for a node that lacks the site's TPM")
    verify = commands.add_parser("verify")
    verify.add_argument("--release", metavar="DIGEST", help="require this release digest")
    given = parser.parse_args(arguments)
    if given.command == "enrol":
        print(enrolment.enrol(CONFIG, given.name, given.new_key, given.certificate, given.no_tpm))
    elif given.command == "verify":
        print(integrity.verify(PREFIX, given.release))
    elif given.command == "install":
        changes.carry_out(changes.install(given.rendered, given.root), given.dry_run, print)
    else:
        changes.carry_out(changes.uninstall(given.root), given.dry_run, print)
    return 0
