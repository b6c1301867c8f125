"""The command that joins a control plane, in any role."""

import sys
from pathlib import Path

import click

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_app.evaluator import dataset_checks
from heldout_app.home.home import Home, default_path
from heldout_cli.commands import PATH


@click.command("join")
@click.argument("url", required=False)
@click.option("--code", help="From `heldout invite`.  [default: read from standard input]")
@click.option("--ca", type=PATH, help="The certificate that signed the service's, as PEM.")
@click.option("--site-key", help="The site's key or SHA256: fingerprint, got from the centre.")
def join_command(url: str | None, code: str | None, ca: Path | None, site_key: str | None) -> None:
    """Join a control plane, or renew the credential.

    With --site-key and no URL, confirm a site of a home that has joined already.
    """
    from heldout_app.home import joining

    if url is None:
        if not site_key or code or ca:
            raise click.UsageError("Give the control plane's URL, or --site-key alone.")
        click.echo(f"Site {joining.confirm(Home(), site_key).name}: confirmed.")
        return
    joined = joining.join(default_path(), url, _read(code), ca, site_key)
    who = joined.credential
    click.echo(f"Joined {who.url} as {printable(who.name, 200)} ({who.role}) in {default_path()}")
    for site in joined.sites:
        click.echo(f"  site {site.name} ({site.kind}): {'un' * site.unconfirmed}confirmed")
    if who.role == "evaluator":
        click.echo(f"  public key, to give to providers: {Home().key('evaluator').public.text}")
    if who.role in ("evaluator", "provider") and all(site.unconfirmed for site in joined.sites):
        click.echo(
            f"A key that you hold goes only to a confirmed site. {dataset_checks.HOW_TO_CONFIRM}"
        )


def _read(code: str | None) -> str:
    if code in (None, "-"):
        if sys.stdin.isatty():
            code = click.prompt("Code", hide_input=True, err=True)
        else:
            code = sys.stdin.readline(999)
    if not (code := (code or "").strip()):
        raise InputError("there is no code. Ask the operator for one, and give it with --code.")
    return code
