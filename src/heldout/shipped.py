"""Where the files that ship inside the package are."""

from pathlib import Path

_SHARE = Path(__file__).parent / "share"

CONTAINERS = (_SHARE / "containers").resolve()
EXAMPLES = (_SHARE / "examples").resolve()
SLURM_CONF = (_SHARE / "slurm-conf").resolve()
