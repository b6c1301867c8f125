"""The operator's commands for the service and its credentials."""

import json
import os
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import click

from heldout.errors import InputError
from heldout_app.home.home import Home, connect
from heldout_app.operator import uploads
from heldout_control.console import sessions
from heldout_control.service.credentials import INVITATION_DAYS, Credentials
from heldout_control.service.wire import ConsoleLink, Role

_PORT = 8750
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def credentials_of(home: Home) -> Credentials:
    """Open the home's store of credentials. Raises InputError for a joined home."""
    _ = home.plane  # refuses a joined home
    return Credentials(home.path / "credentials.sqlite", lambda: home.trust, home.add_to_trust)


@click.command("serve")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=_PORT,
    show_default=True,
    help="0 picks a free one.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--tls-cert", type=_FILE, help="The certificate and its chain, as PEM.")
@click.option("--tls-key", type=_FILE, help="The certificate's private key, as PEM.")
@click.option("--behind-tls-proxy", is_flag=True, help="State that a proxy in front provides TLS.")
def serve_command(
    port: int, host: str, tls_cert: Path | None, tls_key: Path | None, behind_tls_proxy: bool
) -> None:
    """Serve this home's control plane over HTTP. It logs JSON lines on stderr."""
    from heldout_control.service import guard, server  # the web stack is slow to import

    os.umask(0o077)
    listening = server.Listening(host, port, tls_cert, tls_key, behind_tls_proxy)
    listening.check()
    home = Home()
    server.check_private([home.path, *home.path.glob("keys/*.key")])
    if elsewhere := os.environ.get("HELDOUT_STORAGE_KEY_FILE"):
        server.check_private([Path(elsewhere)], 0o007)  # systemd's credentials show as 0440
    uploads.read_quotas(home.path)  # a mistake shows here, and not at somebody's upload
    server.serve(guard.Service(home.plane, credentials_of(home)), home.path, listening)


@click.command("console")
@click.option(
    "--url", help=f"In the operator's home: the service.  [default: http://127.0.0.1:{_PORT}]"
)
@_json
def console_command(url: str | None, as_json: bool) -> None:
    """Print a single-use link that signs a browser in to the console."""
    from heldout_control.client.connection import Connection  # httpx is slow to import

    home, hint = Home(), ""
    if not home.settings.url:
        url = Connection(url or f"http://127.0.0.1:{_PORT}").url  # refuses what would leak the code
        code = sessions.Sessions(home.path, credentials_of(home)).offer(sessions.OWN_HOME)
        hint = " `heldout serve` must be running at that address; for another, give --url."
    elif url:
        raise InputError(f"this home's console is at {home.settings.url}. Leave out --url.")
    else:
        service = connect(home.path, home.settings.url)
        url, code = service.url, service.ask(ConsoleLink, "POST", "/console/links").code
    link = sessions.link(url, code)
    click.echo(json.dumps({"link": link}) if as_json else link)
    if not as_json:
        minutes = sessions.LINK_SECONDS // 60
        click.echo(f"Keep it private. It works once, within {minutes} minutes.{hint}", err=True)


@click.command("invite")
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), required=True)
@click.option(
    "--days",
    type=click.IntRange(1, 3650),
    default=90,
    show_default=True,
    help="How long the credential lasts.",
)
@_json
def invite_command(name: str, role: Role, days: int, as_json: bool) -> None:
    """Print a single-use code with which NAME joins, or renews their credential."""
    code = credentials_of(Home()).invite(name, role, days)
    if as_json:
        click.echo(json.dumps({"code": code, "name": name, "role": role}))
        return
    click.echo(code)
    click.echo(
        f"Give this to {name} in private. It works once, within {INVITATION_DAYS} days: "
        "heldout join URL --code CODE",
        err=True,
    )


@click.command("credentials")
@click.option("--revoke", metavar="NAME", help="End this credential and invitation at once.")
@_json
def credentials_command(revoke: str | None, as_json: bool) -> None:
    """List the service's credentials and open invitations."""
    credentials = credentials_of(Home())
    if revoke is not None:
        credentials.revoke(revoke)
    listed = credentials.all()
    if as_json:
        click.echo(json.dumps([asdict(credential) for credential in listed]))
        return
    if not listed:
        click.echo("Nobody has a credential. See `heldout invite`.")
    width = max((len(credential.name) for credential in listed), default=0)
    for c in listed:
        ends = datetime.fromtimestamp(c.expires, UTC).strftime("%Y-%m-%d %H:%M UTC")
        row = f"{c.name:{width}}  {c.role:9}  {c.standing:9}  until {ends}  {c.owner or ''}"
        click.echo(row.rstrip())
