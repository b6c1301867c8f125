"""The `heldout` command. Only this module exits, and each command is imported when it is used."""

import atexit
import gc
import io
import sqlite3
import sys

import click

from heldout.errors import EvidenceError, HeldoutError, ReasonError
from heldout_cli.commands import Lazy

# Under each heading of the help: the commands, and their modules in `commands`.
_SECTIONS = {
    "Trying heldout out": {
        "demo": "demo",
        "lab": "demo",
    },
    "Making a home": {
        "init": "operator.home",
        "join": "join",
        "backup": "operator.home",
        "restore": "operator.home",
    },
    "Evaluator: datasets": {
        "seal": "evaluator.seal_and_open",
        "datasets": "evaluator.datasets",
        "send": "evaluator.datasets",
        "broker": "evaluator.datasets",
        "revoke": "evaluator.datasets",
        "resume": "evaluator.datasets",
    },
    "Evaluator: plans and runs": {
        "build": "reproduce.build",
        "new": "evaluator.plans",
        "check": "evaluator.plans",
        "rehearse": "evaluator.plans",
        "run": "evaluator.runs",
        "submit": "evaluator.runs",
        "status": "evaluator.runs",
        "wait": "evaluator.runs",
        "cancel": "evaluator.runs",
        "list": "evaluator.runs",
        "fetch": "evaluator.runs",
        "open": "evaluator.seal_and_open",
        "disclose": "evaluator.seal_and_open",
        "logs": "evaluator.runs",
        "replay": "evaluator.replay",
        "sweep": "evaluator.sweep",
    },
    "Provider": {
        "offer": "provider.offers",
        "approve": "provider.offers",
    },
    "Operator": {
        "serve": "operator.service",
        "courier": "operator.courier",
        "invite": "operator.service",
        "credentials": "operator.service",
        "console": "operator.service",
        "prune": "operator.prune",
    },
    "Auditor": {
        "verify": "auditor.verify",
        "show": "auditor.verify",
        "ledger": "auditor.audit",
        "audit": "auditor.audit",
        "report": "auditor.report",
        "leaderboard": "auditor.leaderboard",
        "compare": "evaluator.replay",
        "trust": "auditor.trust",
        "witness": "auditor.witness",
    },
    "Centre": {
        "site": "centre.site",
    },
    "Reproducing a paper": {
        "resolve": "reproduce.resolve",
        "export": "reproduce.handover",
        "import": "reproduce.handover",
    },
    "Shell": {
        "completion": "completion",
    },
}


@click.group(cls=Lazy, sections=_SECTIONS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="heldout")
def cli() -> None:
    """Test somebody else's model on held-out data, and prove how it was done.

    Your keys and state live in a folder called the home: $HELDOUT_HOME, or else ~/.heldout.

    Exit status: 0 success, 1 a bug in heldout,
    2 bad usage or input, 3 the run was refused or failed, 4 the evidence does not verify.
    """


def _status() -> int:
    try:
        return int(cli.main(prog_name="heldout", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        return 130
    except HeldoutError as error:
        click.echo(f"heldout: {error}", err=True)
        return 4 if isinstance(error, EvidenceError) else 3 if isinstance(error, ReasonError) else 2
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        click.echo(f"heldout: {where}{error.strerror or error}. Mend that and try again.", err=True)
        return 2
    except sqlite3.DatabaseError as error:
        if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
            raise
        click.echo(f"heldout: cannot use the home's database: {error}. Check its disk.", err=True)
        return 2


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    # Collections during the imports and at exit are much of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    sys.exit(_status())
