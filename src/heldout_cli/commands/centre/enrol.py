"""`heldout site enrol` and `certify`."""

import time
from pathlib import Path

import click

from heldout.formats.trust import EndorsementKey, TrustedSite
from heldout_app.centre import centre_file, node_certificates
from heldout_app.trust import hardware, trust_file
from heldout_cli.commands import PATH
from heldout_node.settings import CONFIG
from heldout_node.setup import enrolment


@click.command("enrol")
@click.option("--name", help="The node's name in Slurm.  [default: its short host name]")
@click.option("--new-key", is_flag=True, help="Replace the node's key.")
@click.option("--certificate", type=PATH, help="Install the answer to an earlier request.")
@click.option("--no-tpm", is_flag=True, help="For a node that lacks the TPM of the site file.")
def enrol_command(name: str | None, new_key: bool, certificate: Path | None, no_tpm: bool) -> None:
    """On a node, as root: make its key if it has none, and print a request to certify."""
    click.echo(enrolment.enrol(CONFIG, name, new_key, certificate, no_tpm))


@click.command("certify")
@click.argument("site_file", type=PATH)
@click.argument("requests", type=PATH, nargs=-1, required=True)
@click.option("--key", type=PATH, required=True, help="The site's key. Made if it is missing.")
@click.option("-o", "--output", type=PATH, required=True, help="A folder for each NODE.json.")
@click.option("--days", type=click.IntRange(1, 36500), help="Until they expire.  [default: never]")
@click.option(
    "--issuers",
    type=PATH,
    multiple=True,
    help="Certificates that lie between the TPMs' and their maker's root. May be repeated.",
)
def certify_command(
    site_file: Path,
    requests: tuple[Path, ...],
    key: Path,
    output: Path,
    days: int | None,
    issuers: tuple[Path, ...],
) -> None:
    """Sign nodes' REQUESTS with the site's key, and print the site's entries for trust files.

    Whoever can add a line to REQUESTS becomes a node of the site: fetch them as root.
    """
    centre = centre_file.load(site_file)
    wanted = node_certificates.read_requests(list(requests), centre)
    between = [der for path in issuers for der in hardware.certificates(path)]
    output.mkdir(parents=True, exist_ok=True)
    signer, new = node_certificates.site_key(key)
    if new:
        click.echo(f"Made the site's key, {key}. Back it up, and keep it off the nodes.", err=True)
    expires = int(time.time()) + days * 86400 if days else None
    for request in wanted:
        public = node_certificates.certify(signer, request, expires, output, between)
        click.echo(f"{request.node}  {public.id}  {enrolment.validity(expires)}", err=True)
    entry = TrustedSite(name=centre.site, kind="centre", key=signer.public.text)
    click.echo(trust_file.table(entry), nl=False)
    for pin in filter(None, map(node_certificates.endorsement_key, wanted)):
        click.echo(trust_file.table(EndorsementKey(site=centre.site, key=pin)), nl=False)
