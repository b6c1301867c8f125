"""Makes an ordinary account at a Slurm centre into a site of level `operator`."""

import getpass
import os
import shlex
import shutil
import tomllib
from pathlib import Path

import tomli_w

from heldout import files, shipped
from heldout.config import config_files
from heldout.errors import InputError
from heldout.formats.policy import Policy
from heldout_app.centre import base_image
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_control.site import Site
from heldout_node import account, install

_JOB = """\
#!/bin/sh
# Runs one heldout job with nothing installed by the centre.
exec {python} -I -S -B -c 'import sys
sys.path.append(sys.argv.pop(1))
from heldout_node.__main__ import main
main()' {lib} account {folder} "$@"
"""


def set_up(
    home: Home,
    folder: Path,
    name: str,
    partition: str,
    apptainer: Path | None,
    options: list[str],
    base: Path | None = None,
) -> Site:
    """May be repeated, to renew the code. It keeps the key, and a policy that is there."""
    folder = folder.resolve()
    if home.plane.runs.open():
        raise InputError("this home has open runs. Wait for them, or cancel them, first.")
    if folder.is_relative_to(account.MEMORY):
        raise InputError("a job has its own /tmp. Name a folder that the compute nodes share.")
    if folder.exists() and any(folder.iterdir()) and not _is_ours(folder, home, name):
        raise InputError(f"{folder} holds other files. Name a new folder.")
    slurm = {"partition": partition, "options": options, "job_script": str(folder / "job")}
    paths = {"spool": str(folder / "spool"), "policy": str(folder / "policy.toml")}
    fields = {"version": 1, "name": name, "kind": "account", **paths, "slurm": slurm}
    site = config_files.validate(Site, fields, "the site")
    policy = _policy(site, partition, apptainer)
    key = home.trust_own_site(name, "account")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    files.write(folder / account.SITE_KEY, key.read_bytes(), 0o600)
    (folder / "spool").mkdir(exist_ok=True)
    if not (folder / "policy.toml").exists():
        files.write(folder / "policy.toml", tomli_w.dumps(policy.model_dump()).encode())
    site = site.model_copy(update={"plan_versions": _install(folder, base)})
    creation.write_toml(home.path / "site.toml", site)
    return site


def _is_ours(folder: Path, home: Home, name: str) -> bool:
    keys = (folder / account.SITE_KEY, home.path / "keys" / f"{name}.key")
    return all(key.is_file() for key in keys) and keys[0].read_bytes() == keys[1].read_bytes()


def _policy(site: Site, partition: str, apptainer: Path | None) -> Policy:
    program = shutil.which(apptainer or "apptainer")
    if program is None:
        raise InputError("Apptainer was not found. Load its module, or give --apptainer PATH.")
    user = getpass.getuser()
    fields = tomllib.loads((shipped.SLURM_CONF / "policy.toml").read_text())
    fields |= {"site": site.name, "spool": site.spool, "apptainer": os.path.abspath(program)}
    fields |= {"users": [user], "runner": user, "partitions": [partition]}
    return config_files.validate(Policy, fields, "the site's policy")


def _install(folder: Path, base: Path | None) -> list[int]:
    """Copy our code, since the nodes may not see this Python. Returns the versions that it runs."""
    with install.replacing(folder / "node") as staged:
        install.install(staged)
        shutil.rmtree(staged / "bin")
        versions = base_image.add(staged, base)
    places = {"python": "node/python/bin/python3", "lib": "node/lib", "folder": ""}
    script = _JOB.format_map({name: shlex.quote(str(folder / p)) for name, p in places.items()})
    files.write(folder / "job", script.encode(), 0o700)
    return versions
