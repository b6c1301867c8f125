"""The commands for a trust file. With --trust they need no home, so a home is imported late."""

import base64
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from heldout.config import config_files
from heldout.errors import InputError
from heldout.formats.base import SiteKind
from heldout.formats.trust import KeyRole, Revocation, TimeAuthority, Trust
from heldout_app.auditor import bundle_checks
from heldout_app.progress import warn
from heldout_app.trust import hardware, trust_file, trusted_keys
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import text

if TYPE_CHECKING:
    from heldout_app.home.home import Home

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _remember(context: click.Context, _: object, file: Path | None) -> None:
    if file:
        context.meta["trust"] = file


# Before the subcommand, or after it.
_trust_option = click.option(
    "--trust",
    type=PATH,
    expose_value=False,
    callback=_remember,
    help="A trust file.  [default: the home's trust.toml]",
)


def _given() -> Path | None:
    return click.get_current_context().meta.get("trust")


def _home() -> "Home":
    from heldout_app.home import home

    if not home.exists(home.default_path()):
        raise InputError("there is no home here. Give --trust FILE, or set $HELDOUT_HOME.")
    return home.Home()


def _file() -> Path:
    return _given() or _home().path / "trust.toml"


@click.group("trust")
@_trust_option
def trust_command() -> None:
    """Show and change whose keys count."""


@trust_command.command("show")
@_trust_option
@json_option
def show(as_json: bool) -> None:
    """List the keys, with their roles and fingerprints.

    In a joined home it ends with the home's own public key, which an evaluator gives to a provider.
    """
    trust = bundle_checks.read_trust(_file())
    keys = trusted_keys.describe(trust)
    if as_json:
        text.print_json({"witnesses": trust.witnesses, "keys": keys})
        return
    rows = [(k["role"], k["name"], k["id"]) for k in keys]
    head, *lines = text.table(("ROLE", "NAME", "FINGERPRINT"), rows).splitlines()
    click.echo(head)
    for line, key in zip(lines, keys, strict=True):
        notes = [key.get("kind"), key.get("unconfirmed") and "unconfirmed"]
        notes += [f"replaces {old}" for old in key.get("replaces", [])]
        notes.append(key["revoked"] and trusted_keys.status_in_words(key["kept"]))
        click.echo(f"{line}  {', '.join(filter(None, notes))}".rstrip())
    click.echo("\n".join([*hardware.describe(trust), f"Witnesses required: {trust.witnesses}"]))
    if not _given() and (home := _home()).joined:
        role = "provider" if home.is_providers else "evaluator"
        click.echo(f"This home's public {role} key: {home.key(role).public.text}")


@trust_command.command("add")
@click.argument("role", type=click.Choice([*get_args(KeyRole), "site"]))
@click.argument("name")
@click.argument("key", nargs=-1, required=True)
@click.option("--kind", type=click.Choice(get_args(SiteKind)), help="Of a site.")
@click.option("--replaces", multiple=True, metavar="KEY", help="A broker's earlier key.")
@_trust_option
def add(
    role: str, name: str, key: tuple[str, ...], kind: SiteKind | None, replaces: tuple[str, ...]
) -> None:
    """Trust KEY in one role. KEY is 'ssh-ed25519 ...' or a public key's file, got from its owner.

    A ledger's NAME is the first line of its checkpoints.
    """
    public, earlier = (
        trusted_keys.read_key(" ".join(key)),
        list(map(trusted_keys.fingerprint, replaces)),
    )
    with trust_file.editing(_file(), create=bool(_given())) as draft:
        entry = trusted_keys.add(draft, role, name, public, kind, earlier)
    click.echo(f"Trusted as {role} {entry.name}: {public.id}")


@trust_command.command("add-time-authority")
@click.argument("name")
@click.option("--root", type=PATH, required=True, help="The authority's root certificate.")
@click.option("--url", help="In the operator's trust file: where to ask it for stamps.")
@click.option(
    "--require", is_flag=True, help="Accept only bundles that a listed authority stamped."
)
@_trust_option
def add_time_authority(name: str, root: Path, url: str | None, require: bool) -> None:
    """Trust the time stamps of an RFC 3161 authority, under the name NAME."""
    with trust_file.editing(_file()) as draft:
        for der in hardware.certificates(root):
            fields = {"name": name, "certificate": base64.b64encode(der).decode(), "url": url}
            draft.add(config_files.validate(TimeAuthority, fields, f"the authority in {root}"))
        if require:
            draft.require_time_stamp()
    click.echo("\n".join(hardware.describe(draft.trust)))


@trust_command.command("add-tpm")
@click.argument("site")
@click.option(
    "--root", "roots", type=PATH, multiple=True, help="A maker's certificates. May be repeated."
)
@click.option(
    "--endorsement-key",
    "pins",
    multiple=True,
    metavar="DIGEST|FILE",
    help="One TPM, or those that a file pins. With any, no others count. May be repeated.",
)
@_trust_option
def add_tpm(site: str, roots: tuple[Path, ...], pins: tuple[str, ...]) -> None:
    """Trust a maker's TPMs at SITE, or pin those that it has."""
    if not (roots or pins):
        raise click.UsageError("Give --root, --endorsement-key or both.")
    with trust_file.editing(_file()) as draft:
        if draft.trust.site(site) is None:
            raise InputError(f"no site has the name {site}. Add it with `heldout trust add site`.")
        draft.add(*(root for path in roots for root in hardware.roots(site, path)))
        draft.add(*(pin for given in pins for pin in hardware.pins(site, given)))
    click.echo("\n".join(hardware.describe(draft.trust)))


@trust_command.command("import")
@click.argument("signed_list", type=PATH)
@_trust_option
def import_list(signed_list: Path) -> None:
    """Honour a site's signed list of revoked nodes. An older list takes nothing back."""
    with trust_file.editing(_file()) as draft:
        draft.add(*hardware.revocations(draft.trust, signed_list))
    click.echo("\n".join(hardware.describe(draft.trust)))


@trust_command.command("revoke")
@click.argument("key", nargs=-1)
@click.option("--node-of", type=_FILE, help="A bundle or certificate, whose node's key is meant.")
@click.option(
    "--keep-until",
    type=_FILE,
    multiple=True,
    help="A bundle or checkpoint: what was logged up to it still counts. One for each ledger.",
)
@click.option("--all", "everything", is_flag=True, help="Nothing that the key signed counts.")
@_trust_option
def revoke(
    key: tuple[str, ...], node_of: Path | None, keep_until: tuple[Path, ...], everything: bool
) -> None:
    """Stop trusting KEY: a name, a SHA256: fingerprint, or a key as `add` takes it.

    In a home, what its ledger holds now still counts unless an option says otherwise.
    """
    if bool(key) == bool(node_of):
        raise click.UsageError("Give either KEY or --node-of.")
    if (everything and keep_until) or (_given() and not (everything or keep_until)):
        raise click.UsageError("Give either --keep-until BUNDLE_OR_CHECKPOINT or --all.")
    trust = bundle_checks.read_trust(file := _file())
    key_id = (
        trusted_keys.node_key(trust, node_of)
        if node_of
        else trusted_keys.named_key(trust, " ".join(key))
    )
    entry = trusted_keys.holder(trust, key_id)
    if entry and trusted_keys.role_of(entry) in ("ledger", "witness") and not everything:
        raise InputError(
            f"a {trusted_keys.role_of(entry)}'s signatures have no place in the ledger, so none "
            "can be kept. To revoke them all, give --all."
        )
    with _kept(trust, keep_until, everything) as kept, trust_file.editing(file) as draft:
        draft.add(Revocation(key=key_id, kept=kept))
    whose = f"{trusted_keys.role_of(entry)} {entry.name}" if entry else "not listed, so a node's"
    status = trusted_keys.status_in_words(trusted_keys.kept(draft.trust, key_id))
    click.echo(f"{key_id} ({whose}): {status}.")
    if draft.trust.witnesses > _live_witnesses(draft.trust):
        warn("too few witnesses are left for any bundle to verify. Add one, or require fewer.")


def _kept(
    trust: Trust, keep_until: tuple[Path, ...], everything: bool
) -> AbstractContextManager[dict[str, int]]:
    if everything or keep_until:
        kept = dict(trusted_keys.place(trust, path) for path in keep_until)
        if len(kept) < len(keep_until):
            raise click.UsageError("Give one --keep-until for each ledger.")
        return nullcontext(kept)
    from heldout_app.trust import rotation

    return rotation.present(_home())


def _live_witnesses(trust: Trust) -> int:
    return len({key.name for key in trust.live().keys if key.role == "witness"})


@trust_command.command("require-witnesses")
@click.argument("count", type=click.IntRange(0))
@_trust_option
def require_witnesses(count: int) -> None:
    """Accept only checkpoints that COUNT of the listed witnesses have cosigned."""
    with trust_file.editing(_file()) as draft:
        if count > (live := _live_witnesses(draft.trust)):
            raise InputError(
                f"that is more witnesses than the {live} listed and unrevoked. "
                "Add each with `heldout trust add witness NAME KEY`."
            )
        draft.require_witnesses(count)
    click.echo(f"Witnesses required: {count}")


@trust_command.command("rotate")
@click.argument("role", type=click.Choice(["operator", "broker"]))
def rotate(role: KeyRole) -> None:
    """Replace this home's key, and print what other parties must add to their trust files."""
    if _given():
        raise click.UsageError("A key is rotated in its home. Leave out --trust.")
    from heldout_app.trust import rotation

    entries = rotation.rotate(_home(), role)
    click.echo("".join(map(trust_file.table, entries)), nl=False)
    click.echo(
        f"The {role}'s key is replaced. Evaluators and auditors must add these lines to the end "
        "of their trust files. Then make a new backup.",
        err=True,
    )
