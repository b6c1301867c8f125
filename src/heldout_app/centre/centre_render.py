"""Makes a centre's files from those of slurm-conf/, which the lab installs as they are."""

import json
import re
from pathlib import Path

import tomli_w

from heldout import files, shipped
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.policy import Policy
from heldout_app.centre import node_package, partition_groups
from heldout_app.centre.centre_file import Centre
from heldout_app.progress import warn
from heldout_node import install, node_policy
from heldout_node.settings import IDLE_SECONDS
from heldout_node.setup.changes import CODE, OPTIONS, SITE_HOOKS, UNITS

_PROGRAMS = ("prolog", "epilog", "node")
_MARGIN_MINUTES = 60  # of a partition's limit over the longest run


def texts(centre: Centre, plan_versions: list[int] | None = None) -> dict[str, str]:
    """The content of each rendered file but the code, by name."""
    slurm, node = centre.slurm, centre.node
    policy = centre.model_dump(include=set(Policy.model_fields))
    home = {"version": 1, "name": centre.site, "kind": "centre", "spool": centre.spool}
    home |= {"policy": "policy.toml", "slurm": {"partition": centre.partitions[0]}}
    home |= {"plan_versions": plan_versions} if plan_versions else {}
    switches = centre.model_dump(include={"node_network", "allow_lists"}, exclude_none=True)
    chosen = switches | ({"gpu_reset": node.gpu_reset} if node.gpu_reset else {})
    chosen |= {"overwrite_free_memory": True} if node.overwrite_free_memory else {}
    chosen |= {"tpm": node.tcti} if node.tpm else {}
    guests = {"microvm_tools", "microvm_kvm", "microvm_emulation"}
    chosen |= node.model_dump(include=guests, exclude_none=True)
    own = {"prolog": slurm.prologs, "epilog": slurm.epilogs}
    options = {"diskless": node.diskless, "site_scripts": [*slurm.prologs, *slurm.epilogs]}
    options |= {"gpu_reset": node.gpu_reset[0]} if node.gpu_reset else {}
    options |= {"tpm": True} if node.tpm else {}
    groups = dict.fromkeys([*node.gpu_groups, *([node.tpm_group] if node.tpm else [])])
    memberships = "".join(f"m {centre.runner} {name}\n" for name in groups)
    runner = {"heldout-run": centre.runner}
    submitter = re.findall(r"u heldout-job .*\n", _shipped("sysusers.conf"))[0]
    accounts = {
        submitter: "".join(submitter.replace("heldout-job", user) for user in centre.users),
        "heldout-run -": f"{centre.runner} {node.runner_id}",
    }
    made = {
        "slurm.conf": _fragment(centre),
        **{name: _shipped(name) for name in ("prolog", "epilog", *UNITS)},
        **{f"site-{name}": _calling(own[name]) for name in own if own[name] and not slurm.listed},
        "sudoers": _shipped("sudoers", runner | {"heldout-job": ", ".join(centre.users)}),
        "sysusers.conf": _shipped("sysusers.conf", accounts) + memberships,
        "subuid": _shipped("subuid", runner | {"1900000000": str(node.first_subordinate_id)}),
        "fstab": _shipped("fstab", {"GID": str(node.runner_id)}) if node.hide_processes else "",
        "tmpfiles.conf": _shipped("tmpfiles.conf"),
        "policy.toml": tomli_w.dumps(policy),
        node_policy.FILE: _shipped(node_policy.FILE) + tomli_w.dumps(chosen),
        IDLE_SECONDS: f"{slurm.idle_seconds}\n",
        "home-site.toml": tomli_w.dumps(home | switches),
    }
    # The other two are copied by hand, and may be edited.
    installed = sorted(made.keys() - {"slurm.conf", "home-site.toml"})
    digests = {name: sha256(made[name].encode()) for name in installed}
    return made | {
        OPTIONS: json.dumps({"version": 1, **options, "sha256": digests}, indent=1) + "\n"
    }


def _shipped(name: str, changes: dict[str, str] | None = None) -> str:
    """In one pass, so that a value is never taken for something to replace."""
    text = (shipped.SLURM_CONF / name).read_text()
    if not changes:
        return text
    return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)


def _fragment(centre: Centre) -> str:
    *_, partition = _shipped("slurm.conf").splitlines()
    hours, minutes = divmod(-(-centre.max_seconds // 60) + _MARGIN_MINUTES, 60)
    limit = f"MaxTime={hours // 24}-{hours % 24:02}:{minutes:02}:00"
    rest = re.sub(r"MaxTime=\S+", limit, partition.split(maxsplit=2)[2])
    rest += f" AllowGroups={','.join(partition_groups.allowed(centre))}"
    names = dict.fromkeys(centre.partitions)
    lines = [f"PartitionName={name} Nodes={centre.slurm.nodes} {rest}" for name in names]
    changes = {partition: "\n".join(lines)}
    for key, own in (("Prolog", centre.slurm.prologs), ("Epilog", centre.slurm.epilogs)):
        ours = f"{key}={install.PREFIX}/bin/{key.lower()}\n"
        changes[ours] = ours + "".join(f"{key}={path}\n" for path in own if centre.slurm.listed)
    return _shipped("slurm.conf", changes)


def _calling(own: list[str]) -> str:
    """A script that runs these as Slurm would: a glob in reverse order, until one fails."""
    theirs = ["#!/bin/sh", "# The site's own scripts. heldout's hook runs this when it is done."]
    for path in own:
        if "*" in path:
            theirs += [
                "set --",
                f'for script in {path}; do [ ! -e "$script" ] || set -- "$script" "$@"; done',
                'for script do "$script" || exit; done',
            ]
        else:
            theirs.append(f"{path} || exit")
    return "\n".join([*theirs, ""])


def write(centre: Centre, folder: Path, code: bool, base: Path | None = None) -> list[str]:
    """Make `folder` whole or not at all. An earlier rendering there is replaced."""
    folder = folder.resolve()
    content = texts(centre)
    there = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if there and (OPTIONS not in there or there - {*content, *SITE_HOOKS, CODE, "node"}):
        raise InputError(f"{folder} holds files that were not rendered. Name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with install.replacing(folder) as staged:
        staged.mkdir()
        staged.chmod(0o755)
        if code:
            content = texts(centre, node_package.fill(staged / CODE, base)[1])
            content["node"] = _shipped("node")
        for name, text in content.items():
            files.write(staged / name, text.encode(), 0o755 if name in _PROGRAMS else 0o644)
    for fault in partition_groups.faults(centre):
        warn(fault)
    return [*content, *([f"{CODE}/"] if code else [])]
