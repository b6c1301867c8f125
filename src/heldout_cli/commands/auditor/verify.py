"""The auditor's commands for bundles."""

from pathlib import Path
from typing import Any, get_args

import click

from heldout.errors import InputError
from heldout.formats.base import LEVELS, PROPERTIES, SiteKind, printable
from heldout.verdict.programs import BUILTIN
from heldout.verdict.requirements import Demands
from heldout_app.auditor import bundle_checks
from heldout_cli.commands import PATH, digest, json_option
from heldout_cli.output import text, verdict_text

trust_option = click.option(
    "--trust", required=True, type=PATH, help="A trust file that you got separately."
)
_UNVERIFIED = "NOT VERIFIED: this is only what the bundle says. Check it with `heldout verify`."


@click.command("verify")
@click.argument("bundles", nargs=-1, required=True, type=PATH)
@trust_option
@click.option("--level", type=click.Choice(LEVELS), help="Require at least this level.")
@click.option(
    "--require",
    "properties",
    multiple=True,
    type=click.Choice(PROPERTIES),
    help="Require this property. May be repeated.",
)
@click.option("--site", metavar="NAME", help="Require this site.")
@click.option(
    "--site-kind", type=click.Choice(get_args(SiteKind)), help="Require this kind of site."
)
@click.option("--policy", metavar="FILE|DIGEST", help="Require this site policy.")
@click.option(
    "--model", metavar="FILE|DIGEST", help="Require this image of the model, or this whole digest."
)
@click.option(
    "--model-input",
    "inputs",
    metavar="NAME=FILE|DIGEST",
    multiple=True,
    help="Require these inputs of the model, such as weights, and no others. May be repeated.",
)
@click.option(
    "--harness",
    metavar="FILE|DIGEST|builtin",
    help="Require this image or whole digest of the harness, or heldout's built-in one.",
)
@click.option(
    "--relay",
    metavar="FILE|DIGEST|builtin",
    help="Require this image of the relay, or heldout's own.",
)
@click.option(
    "--node-release", type=digest, metavar="DIGEST", help="Require this release of the node's code."
)
@click.option("--dataset", metavar="FILE|DIGEST", help="Require this sealed dataset.")
@click.option(
    "--max-releases",
    type=click.IntRange(1),
    metavar="N",
    help="Require that the run had one of the first N releases of the dataset's key.",
)
@click.option("--disclosure", type=PATH, help="Also check this file from `heldout disclose`.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object a line for each bundle."
)
def verify_command(
    bundles: tuple[Path, ...],
    trust: Path,
    inputs: tuple[str, ...],
    disclosure: Path | None,
    as_json: bool,
    **asked: Any,
) -> int:
    """Check bundles offline. The exit status is that of the worst.

    A folder from `heldout run --shards` is checked as one result.
    """
    trusted, worst = bundle_checks.read_trust(trust), 0
    for name in ("policy", "model", "harness", "relay", "dataset"):
        if name in ("harness", "relay") and asked[name] == BUILTIN and not Path(BUILTIN).exists():
            continue
        if asked[name] is not None:
            asked[name] = bundle_checks.digest_of(asked[name])
    demands = Demands(model_inputs=_inputs(inputs), **asked)
    if missing := next((path for path in bundles if not (path.is_file() or path.is_dir())), None):
        raise InputError(f"cannot read the bundle {missing}: it is not a file. Check the path.")
    if disclosure and (bundles[1:] or bundles[0].is_dir()):
        raise InputError("a disclosure is of one run. Give --disclosure with that one bundle.")
    for path in bundles:
        if disclosure:
            verdict = bundle_checks.verify_disclosure(path, trusted, demands, disclosure)
        else:
            verdict = bundle_checks.verify(path, trusted, demands)
        worst = max(worst, verdict_text.status(verdict))
        if as_json:
            text.print_json(verdict.to_json() | {"bundle": str(path)})
        elif len(bundles) == 1:
            click.echo(verdict_text.whole(verdict))
        else:
            click.echo(f"{printable(str(path))}: {verdict_text.brief(verdict)}")
    if len(bundles) > 1 and not as_json:
        click.echo("Verify one bundle alone to see each check, and what is not established.")
    return worst


def _inputs(given: tuple[str, ...]) -> dict[str, str]:
    pairs = dict(item.partition("=")[::2] for item in given)
    if len(pairs) != len(given) or not all(pairs.values()):
        raise InputError("write each --model-input once, as NAME=FILE or NAME=DIGEST.")
    return {name: bundle_checks.digest_of(value, packed=True) for name, value in pairs.items()}


@click.command("show")
@click.argument("bundle", type=PATH)
@json_option
def show_command(bundle: Path, as_json: bool) -> None:
    """Print what a bundle says, without verifying it."""
    members = bundle_checks.contents(bundle)
    if as_json:
        text.print_json({"verified": False, "notice": _UNVERIFIED, "members": members})
    else:
        click.echo("\n".join([_UNVERIFIED, "", *verdict_text.outline(members), "", _UNVERIFIED]))
