"""Sends large files straight to the centre's spool, past the control plane."""

from pathlib import Path, PurePosixPath

from heldout import sif
from heldout.errors import InputError
from heldout_app.evaluator import artifacts, dataset_checks, plaintext_guard
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control.transport.base import SpoolBlobs
from heldout_control.transport.ssh import Ssh


def send(home: Home, paths: list[Path], target: str, report: Reporter) -> tuple[str, list[str]]:
    """Returns where the files went, and their digests."""
    sources = [_source(home, path, report) for path in paths]
    host, colon, folder = target.partition(":")
    if not colon:
        dataset_checks.follow(home)
    spool = PurePosixPath(folder if colon else home.site.spool)
    if not (host and spool.is_absolute()):
        raise InputError("name the host and the spool's whole path: --to HOST:/PATH/TO/SPOOL.")
    receiver = SpoolBlobs(Ssh(host), spool)
    for source in sources:
        artifacts.send(receiver, source, report)
        (home.folder("sent") / source.digest).touch()
    return f"{host}:{spool}", [source.digest for source in sources]


def _source(home: Home, path: Path, report: Reporter) -> artifacts.Source:
    """Other accounts at the centre can read what is sent, so no plaintext may go."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name sealed data or a SIF.")
    plaintext_guard.keep_out(home.path, path)
    source = artifacts.file(path, "the file", report)
    if not (sif.is_sif(path) or source.digest in dataset_checks.own(home)):
        raise InputError(
            f"{path} is neither a SIF nor data that this home sealed, so nothing was sent. "
            "Use `heldout seal` or `heldout build` first."
        )
    return source
