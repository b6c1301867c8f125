"""Sends large files straight to the centre's spool, or an offer's through the control plane."""

from pathlib import Path, PurePosixPath

from heldout import sif, statements
from heldout.errors import InputError
from heldout.formats.offer import Offer
from heldout_app.evaluator import artifacts, dataset_checks, named_offer, plaintext_guard
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control.transport.base import SpoolBlobs
from heldout_control.transport.ssh import Ssh


def send(
    home: Home, paths: list[Path], target: str | None, report: Reporter
) -> tuple[str, list[str]]:
    """Returns where the files went, and their digests."""
    if target is None and not (home.is_providers or all(map(dataset_checks.offer_in, paths))):
        raise InputError(
            "name the centre with --to HOST. Without it only an offer is sent, since `heldout "
            "submit` uploads a plan's own files."
        )
    sources = [_source(home, path, report) for path in paths]
    if target is None:
        for source in sources:
            artifacts.send(home.view.blobs, source, report)
        return home.settings.url or f"the site {home.site.name}", [s.digest for s in sources]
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
    if home.is_providers or dataset_checks.offer_in(path):
        return _offered(home, path)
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


def _offered(home: Home, path: Path) -> artifacts.Source:
    """The ciphertext of this home's own offer. A provider's SIF is as secret as their weights."""
    named = statements.unverified(Offer, named_offer.envelope_of(path))
    terms = dataset_checks.own(home).get(named.ciphertext)
    if terms is None:
        raise InputError(f"{path} was not made in this home. Only its provider can send it.")
    if home.broker.data_key(terms.digest) is None:
        raise InputError(f"{path} was revoked, so nothing was sent. Make a new offer.")
    if not (ciphertext := dataset_checks.ciphertext_path(home, terms.body)).is_file():
        raise InputError(
            f"the ciphertext of {path} is no longer at {ciphertext}; a backup leaves it out. If "
            "the site has lost it too, put it back there, or make a new offer."
        )
    return artifacts.kept(ciphertext)
