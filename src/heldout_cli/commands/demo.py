"""Commands for trying heldout out: the demo and the lab."""

import json
import os
from functools import partial
from pathlib import Path

import click

from heldout.errors import InputError
from heldout.formats.trust import Boot
from heldout_app import demo, output_paths
from heldout_app.auditor import bundle_checks
from heldout_app.home import creation
from heldout_app.home.home import Home, create, default_path
from heldout_app.locking import locked
from heldout_app.trust import hardware
from heldout_cli.commands import PATH, json_option
from heldout_cli.commands.evaluator.runs import wait_for_result
from heldout_cli.commands.operator.service import credentials_of
from heldout_cli.output import progress, text, verdict_text
from heldout_cli.output.run_text import explain_failure, see_caveats


def _home() -> Home:
    create(default_path())
    return Home()


@click.command("demo")
@click.option("--bundle", "output", type=PATH, help="Where to write it.  [default: in the home]")
@click.option("--console", is_flag=True, help="Watch the run in a browser, and serve until Ctrl-C.")
@click.option(
    "--default-terms", is_flag=True, help="Seal with no --allow, as real data is, to test a site."
)
@json_option
def demo_command(output: Path | None, console: bool, default_terms: bool, as_json: bool) -> int:
    """Seal, run and verify the handwritten digits example."""
    if console:
        if output:
            raise InputError(
                "with --console, the run's page offers the bundle. Leave out --bundle."
            )
        if default_terms:
            raise InputError("--default-terms tests a site, and needs no --console. Leave one out.")
        return _in_console(_home(), as_json)
    if output:
        output_paths.check_bundle_output(output)
    home = _home()
    with progress.shown() as report:
        number = demo.submit(home, report, () if default_terms else demo.ANY_HOST)
    result = wait_for_result(home, number, output or home.path / f"demo-{number}.zip")
    verdict = bundle_checks.verify(result.bundle, home.trust)
    if as_json:
        text.print_json(verdict.to_json() | result.to_json())
    else:
        click.echo(
            f"Sealed the held-out digits and ran the model on them at site {home.site.name}.\n"
        )
        click.echo(verdict_text.summary(verdict, result.error_replies))
        click.echo(see_caveats(result.bundle, home))
    if result.reason:
        click.echo(explain_failure(result), err=True)
    return verdict_text.status(verdict)


def _in_console(home: Home, as_json: bool) -> int:
    from heldout_cli.commands import demo_console  # the web stack is slow to import

    def announce(link: str, number: int) -> None:
        if as_json:
            click.echo(json.dumps({"link": link, "run": number}))
            return
        click.echo(
            f"Run {number} is admitted at site {home.site.name}. It starts when you open this "
            f"link, or in {demo_console.HOLD_SECONDS} s:\n\n  {link}\n\n"
            f"For another link: heldout console --url {link.partition('/console/')[0]}"
        )
        if home.site.kind == "lab":
            click.echo(
                "Only a browser inside the lab's network can reach that. From outside, run "
                f"`heldout serve` and `heldout console` with HELDOUT_HOME={home.path}."
            )
        click.echo("Ctrl-C ends the demo.")

    demo_console.serve(home, credentials_of(home), announce)
    return 0


@click.command("lab", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--bare", is_flag=True, help="Install nothing of heldout's, and leave site.toml alone."
)
@click.option("--accounting", is_flag=True, help="Also start slurmdbd and MariaDB.")
@click.option("--cgroups", is_flag=True, help="Have Slurm confine each job with cgroups.")
@click.option("--tpm", is_flag=True, help="Give each node a software TPM, and trust their root.")
@click.option(
    "--machine",
    is_flag=True,
    help="Have one node, an emulated machine with a TPM, and trust its first boot.",
)
def lab_command(
    command: tuple[str, ...], bare: bool, accounting: bool, cgroups: bool, tpm: bool, machine: bool
) -> int:
    """As root: run COMMAND on the login node of a throw-away Slurm cluster."""
    from heldout_simulate import lab
    from heldout_simulate.lab.machine import Machine
    from heldout_simulate.lab.tpm import Maker

    if machine and (bare or cgroups):
        raise InputError(
            "the machine always has heldout installed, and cgroups of its own. "
            "Leave out --bare and --cgroups."
        )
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
    site_key = home.trust_own_site("lab", "lab")
    maker = None
    if tpm or machine:
        with locked(home.path):
            maker = Maker(creation.own_key(home.path, "lab-tpm"))
        home.add_to_trust(maker.root)
    node = Machine.fetch(partial(_trust_boot, home)) if machine else None
    site_file = home.path / "site.toml"
    return lab.run(command, site_file, site_key, bare, accounting, cgroups, maker, node)


def _trust_boot(home: Home, event_log: Path) -> Boot:
    boot = hardware.boot("lab", "first-boot", event_log)
    home.add_to_trust(boot)
    return boot
