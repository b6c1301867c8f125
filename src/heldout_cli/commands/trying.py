"""Commands for trying heldout out: the demo and the lab."""

import os
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_cli import auditor, demo, evaluator, progress, text, verdict_text
from heldout_cli.commands import PATH, json_option
from heldout_cli.commands.running import explain_failure, follow
from heldout_cli.home import Home, create, default_path


def _home() -> Home:
    create(default_path())
    return Home()


@click.command("demo")
@click.option("--bundle", "output", type=PATH, help="Where to write it.  [default: in the home]")
@json_option
def demo_command(output: Path | None, as_json: bool) -> int:
    """Seal, run and verify the handwritten digits example."""
    if output:
        evaluator.check_bundle_output(output)
    home = _home()
    with progress.shown() as report:
        number = demo.submit(home, report)
    result = follow(home, number, output or home.path / f"demo-{number}.zip")
    verdict = auditor.verify(result.bundle, home.trust)
    if as_json:
        text.print_json(verdict.to_json() | result.to_json())
    else:
        click.echo(
            f"Sealed the held-out digits and ran the model on them at site {home.site.name}.\n"
        )
        click.echo(verdict_text.whole(verdict, with_checks=False))
        click.echo(
            f"\nSee each check: heldout verify {result.bundle} --trust {home.path / 'trust.toml'}"
        )
    if result.reason:
        click.echo(explain_failure(result), err=True)
    return verdict_text.status(verdict)


@click.command("lab", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def lab_command(command: tuple[str, ...]) -> int:
    """As root: run COMMAND on the login node of a throw-away Slurm cluster."""
    from heldout_simulate import lab

    if os.geteuid():
        raise InputError("the lab needs root, to start Slurm. Use sudo, or try `heldout demo`.")
    home = _home()
    if home.joined:
        raise InputError("the lab needs a home of its own. Point $HELDOUT_HOME at a new folder.")
    kinds = [(home.site.name, home.site.kind), *((s.name, s.kind) for s in home.trust.sites)]
    if real := [name for name, kind in kinds if kind in ("account", "centre")]:
        raise InputError(
            f"this home lists the real site {real[0]}, and the lab's key must not be trusted "
            "beside it. Point $HELDOUT_HOME at a new folder."
        )
    os.environ["HELDOUT_HOME"] = str(home.path)
    return lab.run(command, home.path / "site.toml", home.trust_own_site("lab", "lab"))
