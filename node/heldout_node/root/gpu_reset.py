"""Runs the centre's own command for resetting the GPUs, once a run's processes have ended."""

import subprocess
import sys
import tomllib
from pathlib import Path

SECONDS = 120  # some sites end an epilog after 300 s


def run(config: Path, seconds: float = SECONDS) -> bool | None:
    """Return whether the reset succeeded, or None if the site names no command."""
    file = config / "node-policy.toml"
    try:
        if not (file.exists() and (command := tomllib.loads(file.read_text()).get("gpu_reset"))):
            return None
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        reset = subprocess.Popen(command, env=env, cwd="/", stdin=subprocess.DEVNULL)
        try:
            return reset.wait(seconds) == 0
        finally:
            reset.kill()  # without waiting, since a stuck driver would hold up the receipt
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired) as error:
        print(f"heldout: cannot reset the GPUs: {error}", file=sys.stderr)
        return False
