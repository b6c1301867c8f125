"""`heldout site check`."""

import signal
from pathlib import Path, PurePosixPath

import click

from heldout.config import config_files
from heldout.errors import InputError
from heldout.formats.policy import Policy
from heldout.formats.trust import Trust
from heldout_app.centre.site_check import report
from heldout_app.centre.site_check.cluster import Cluster, Visit
from heldout_app.centre.site_check.gather import Gatherer
from heldout_app.centre.site_check.trial_choice import Caller, Prover
from heldout_app.home import creation
from heldout_app.progress import warn
from heldout_cli.commands import PATH, json_option
from heldout_cli.output import progress, text
from heldout_control.site import Site, SlurmSettings
from heldout_control.transport.base import Local


@click.command("check")
@click.option("--partition", help="[default: the home's, or Slurm's default]")
@click.option("--spool", type=PATH, help="[default: the home's, or your home folder]")
@click.option("--job", is_flag=True, help="Look at a compute node, and prove its level by a run.")
@click.option("--gpus", type=click.IntRange(0, 1024), default=0, help="GPUs for --job to ask for.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Such as --sbatch=--account=lab.")
@click.option("--wait", type=click.IntRange(1), default=600, help="Seconds a job.  [default: 600]")
@json_option
def check_command(
    partition: str | None,
    spool: Path | None,
    job: bool,
    gpus: int,
    sbatch: tuple[str, ...],
    wait: int,
    as_json: bool,
) -> None:
    """Say what level this host can reach, and what is missing. It changes no setting."""
    if gpus and not job:
        raise InputError("--gpus is for the jobs that --job submits. Add --job.")
    home = creation.default_path()
    caller = _caller(home)
    site = caller.site
    settings = site.slurm if site else None
    apptainer = caller.account_policy.apptainer if caller.account_policy else None
    folder = spool or (Path(site.spool) if site else Path.home())
    transport = Local(settings.submit_as if settings else None)
    gatherer = Gatherer(transport, PurePosixPath(folder.resolve()), apptainer)
    here = gatherer.here()
    slurm = gatherer.cluster(partition or (settings.partition if settings else None))
    on_node = isinstance(slurm, Cluster) and gatherer.on_node(slurm, here)
    if job:
        if isinstance(slurm, str):
            raise InputError(f"--job needs Slurm: {slurm}. Run it on a login node.")
        if not here.get("spool.writable"):
            raise InputError(f"--job needs a folder that it can write, not {folder}. Give --spool.")
        settings = _job_settings(settings, slurm.partition.name, sbatch)
        for ending in (signal.SIGTERM, signal.SIGHUP):  # cancel the job, as on Ctrl-C
            signal.signal(ending, signal.default_int_handler)
        with progress.shown() as doing:
            visit = gatherer.visit(settings, gpus, wait, doing)
            result = report.judge(here, slurm, visit, on_node)
            prover = Prover(transport, settings, caller, gpus, wait, doing)
            result = result.with_trial(prover.prove(result, visit))
    else:
        result = report.judge(here, slurm, Visit(), on_node)
    if as_json:
        text.print_json(result.json())
    else:
        click.echo(result.text())


def _job_settings(
    settings: SlurmSettings | None, partition: str, sbatch: tuple[str, ...]
) -> SlurmSettings:
    fields = settings.model_dump() if settings else {}
    fields |= {"partition": partition, "options": [*fields.get("options", []), *sbatch]}
    return config_files.validate(SlurmSettings, fields, "the job")


def _caller(home: Path) -> Caller:
    if not (site := _site_here(home)):
        return Caller()
    policy = trust = None
    if site.kind == "account":
        policy = config_files.load(Policy, home / site.policy, "site policy")
    if (home / "trust.toml").exists():
        trust = config_files.load(Trust, home / "trust.toml", "trust file")
    return Caller(site.model_copy(update={"spool": str(home / site.spool)}), policy, trust)


def _site_here(home: Path) -> Site | None:
    """The home's site, if that is a cluster which this host belongs to."""
    if not (home / "site.toml").exists():
        return None
    site = config_files.load(Site, home / "site.toml", "site file")
    if site.slurm and site.slurm.ssh:
        warn(f"this checks this host. To check the site, run it on {site.slurm.ssh}.")
        return None
    return site if site.slurm else None
