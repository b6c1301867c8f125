"""The public Python interface. docs/reference/python.md describes it.

`home` is a heldout home, by default $HELDOUT_HOME. Bad input raises `InputError`, and a bundle that
must verify and does not raises `EvidenceError`. A refused or failed run is a result, not an error.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from heldout.errors import EvidenceError, HeldoutError, InputError
from heldout.formats.base import Level, Property, SiteKind
from heldout.formats.plan import Allowance, KeyHolder
from heldout.verdict.cautions import Caution
from heldout.verdict.claims import Finding
from heldout.verdict.layers import Layer
from heldout.verdict.programs import Program
from heldout.verdict.requirements import Demands
from heldout.verdict.result import Site, Verdict
from heldout.verdict.verifier import Check
from heldout_app import output_paths as _destinations
from heldout_app.auditor import bundle_checks as _auditor
from heldout_app.evaluator import run_plan as _evaluator
from heldout_app.evaluator import sealing as _sealer
from heldout_app.evaluator import waiting as _waiting
from heldout_app.evaluator.paired import runs as _paired
from heldout_app.evaluator.paired.significance import Paired
from heldout_app.evaluator.run_plan import RunResult
from heldout_app.evaluator.sealing import Dataset
from heldout_app.home import home as _home
from heldout_app.progress import silent as _silent

__all__ = [
    "Caution",
    "Check",
    "Dataset",
    "Demands",
    "EvidenceError",
    "Finding",
    "HeldoutError",
    "InputError",
    "Layer",
    "Paired",
    "Program",
    "RunResult",
    "Site",
    "Verdict",
    "compare_paired",
    "init",
    "open_results",
    "run",
    "seal",
    "submit",
    "verify",
    "wait",
]

_Path = str | os.PathLike[str]


def init(home: _Path | None = None) -> Path:
    """Make a home unless there is one, and return its folder."""
    path = Path(home).absolute() if home else _home.default_path()
    _home.create(path)
    return path


def seal(
    path: _Path,
    output: _Path,
    *,
    max_runs: int | None = None,
    min_level: Level | None = None,
    allow: Sequence[Allowance] = (),
    site_kinds: Sequence[SiteKind] = (),
    key_holder: KeyHolder = "operator",
    require: Sequence[Property] = (),
    endorsement_keys: Sequence[str] = (),
    home: _Path | None = None,
) -> Dataset:
    """Encrypt a file or folder under a fresh key, and register its terms."""
    if isinstance(allow, str) or isinstance(site_kinds, str):
        raise InputError('allow and site_kinds are lists, like allow=["swap"].')
    if isinstance(require, str) or isinstance(endorsement_keys, str):
        raise InputError('require and endorsement_keys are lists, like require=["tpm"].')
    return _sealer.seal(
        _opened(home),
        Path(path),
        Path(output),
        _silent,
        max_runs=max_runs,
        min_level=min_level,
        allow=allow,
        site_kinds=site_kinds,
        key_holder=key_holder,
        require=require,
        endorsement_keys=endorsement_keys,
    )


def run(plan: _Path, bundle: _Path, *, home: _Path | None = None) -> RunResult:
    """Run a plan, wait for its record, and write its bundle."""
    opened = _opened(home)
    _destinations.check_bundle_output(Path(bundle))
    number = _evaluator.submit(opened, Path(plan), _silent)
    return _evaluator.collect(opened, number, Path(bundle), _silent)


def submit(plan: _Path, *, home: _Path | None = None) -> int:
    """Sign and queue a plan, and return its run's number."""
    opened = _opened(home)
    number = _evaluator.submit(opened, Path(plan), _silent)
    _waiting.until_queued(opened, number, _silent)
    return number


def wait(run: int, bundle: _Path, *, home: _Path | None = None) -> RunResult:
    """Wait for a run's record, serving a key that this home holds, and write its bundle."""
    _destinations.check_bundle_output(Path(bundle))
    return _evaluator.collect(_opened(home), run, Path(bundle), _silent)


def verify(bundle: _Path, *, trust: _Path, require: Demands | None = None) -> Verdict:
    """Check a bundle offline. Read `verified` and `outcome`: a failed run has a true record too."""
    return _auditor.verify(Path(bundle), _auditor.read_trust(Path(trust)), require or Demands())


def open_results(bundle: _Path, output: _Path, *, home: _Path | None = None) -> Path:
    """Verify a bundle and open its results into a new folder. Returns the harness's /out there."""
    _evaluator.open_results(_opened(home), Path(bundle), Path(output))
    return Path(output, "out")


def compare_paired(
    first: _Path, second: _Path, *, metric: str | None = None, home: _Path | None = None
) -> Paired:
    """Verify two bundles, and test the second's score minus the first's, item by item."""
    opened = _opened(home)
    trusts = {str(opened.path / "trust.toml"): opened.trust}
    return _paired.compare(opened, _paired.opened(Path(first), Path(second), trusts), metric)


def _opened(home: _Path | None) -> _home.Home:
    return _home.Home(Path(home) if home else None)
