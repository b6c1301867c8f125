"""Installs a rendered folder on a node or in an image, and takes exactly that out again.

Everything is checked before the first change. The record is written before what it lists, so an
install that was cut off can be repeated or removed.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from heldout import files
from heldout.errors import InputError
from heldout_node import node_policy
from heldout_node.install import PACKAGED, PREFIX, replacing
from heldout_node.settings import CONFIG, IDLE_SECONDS, NODE_TPM, STATE
from heldout_node.setup import memberships, paths, tables
from heldout_node.setup.enrolment import CERTIFICATE, KEY

CODE = "code"  # in a rendered folder
OPTIONS = "node.json"
RECORD = CONFIG / "installed.json"
SITE_HOOKS = ("site-prolog", "site-epilog")
UNITS = ("heldout-sweep.service", "heldout-sweep.timer")
_SYSTEMD = Path("/etc/systemd/system")
_FILES = {
    **{name: (Path("/etc/heldout-hooks", name), 0o644) for name in SITE_HOOKS},
    **{name: (_SYSTEMD / name, 0o644) for name in UNITS},
    "policy.toml": (CONFIG / "policy.toml", 0o644),
    node_policy.FILE: (CONFIG / node_policy.FILE, 0o644),
    IDLE_SECONDS: (CONFIG / IDLE_SECONDS, 0o644),
    "sudoers": (Path("/etc/sudoers.d/heldout"), 0o440),
    "tmpfiles.conf": (Path("/etc/tmpfiles.d/heldout.conf"), 0o644),
}
_HOOKS = ("prolog", "epilog")
Step = tuple[str, Callable[[], object]]


@dataclass
class Record:
    """What an install has put on a node, so that it can be changed or removed."""

    paths: list[str] = field(default_factory=list)  # wholly ours
    lines: tables.Lines = field(default_factory=dict)  # ours, in the node's own tables
    made: list[str] = field(default_factory=list)  # folders and tables, to remove if empty
    members: list[str] = field(default_factory=list)  # see `memberships`
    version: int = 1


class Target:
    """A node's root folder, or an image's."""

    def __init__(self, root: Path) -> None:
        if not (root / "etc").is_dir():
            raise InputError(f"{root} has no etc/, so it is not a node's root. Check --root.")
        self.root = paths.resolved(root)
        self.live = self.root == Path("/")
        self.record = self._read_record()
        if runs := sorted(self.at(STATE / "runs/any").parent.glob("*")):
            raise InputError(
                f"job {runs[0].name} has node memory here. Wait for it to end; if it has, wipe "
                f"it with `SLURM_JOB_ID={runs[0].name} {PREFIX}/bin/node epilog`."
            )

    def at(self, path: Path | str) -> Path:
        """Return where a path of the node lies on this machine."""
        return paths.inside(self.root, path)

    def text(self, path: Path | str) -> str:
        """Read a file of the node that only root can change. A missing one is empty."""
        place = self.at(path)
        if place.is_symlink():
            raise InputError(f"{place} is a link, which is not followed. Put a file there.")
        paths.require_roots(place)
        return os.fsdecode(place.read_bytes()) if place.exists() else ""

    def others(self, table: str) -> list[str]:
        """Return the lines of a table, such as /etc/passwd, that we did not add."""
        ours = self.record.lines.get(table, [])
        return [line for line in self.text(table).split("\n") if line and line not in ours]

    def _read_record(self) -> Record:
        try:
            record = Record(**_versioned(self.text(RECORD) or '{"version": 1}', self.at(RECORD)))
            for member in record.members:
                memberships.Member.parse(member)
            return record
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{self.at(RECORD)} is damaged. Restore it, or copy it from a like node."
            ) from None

    def save(self, record: Record) -> None:
        """Write the install's record to the node."""
        fields = asdict(record)
        if not record.members:
            del fields["members"]  # which the first release could not read
        files.write(self.at(RECORD), json.dumps(fields, indent=1).encode() + b"\n")

    def set_lines(self, wanted: tables.Lines) -> list[Step]:
        """Return the steps that make `wanted` our only lines in the node's tables."""
        steps: list[Step] = []
        for table in {**self.record.lines, **wanted}:
            new, lines = wanted.get(table, []), self.text(table).split("\n")
            gone = [old for old in self.record.lines.get(table, []) if old not in new]
            steps += [
                (f"remove from {table}: {line}", partial(self._edit, table, line, False))
                for line in gone
                if line in lines
            ]
            steps += [
                (f"add to {table}: {line}", partial(self._edit, table, line, True))
                for line in new
                if line not in lines
            ]
        return steps

    def set_members(self, wanted: list[str]) -> list[Step]:
        """Return the steps that make `wanted` our only additions to the node's groups."""
        steps: list[Step] = []
        for member in map(memberships.Member.parse, sorted({*self.record.members, *wanted})):
            add = str(member) in wanted
            if member.listed(self.text(member.table)) != add:
                what = f"add {member.user} to" if add else f"remove {member.user} from"
                change = partial(self._edit_group, member, add)
                steps.append((f"{what} {member.group} in {member.table}", change))
        return steps

    def _edit_group(self, member: memberships.Member, add: bool) -> None:
        self._rewrite(member.table, member.edited(self.text(member.table), add))

    def _edit(self, table: str, line: str, add: bool) -> None:
        lines = self.text(table).split("\n")
        if add:
            lines.insert(len(lines) - (lines[-1] == ""), line)
        else:
            lines.remove(line)
        self._rewrite(table, "\n".join(lines))

    def _rewrite(self, table: str, text: str) -> None:
        place = self.at(table)
        before = place.stat() if place.exists() else None
        with files.replacing(place, before.st_mode & 0o7777 if before else 0o644) as file:
            if before:
                os.fchown(file.fileno(), before.st_uid, before.st_gid)
                for name in os.listxattr(place):  # its SELinux label, for one
                    os.setxattr(file.fileno(), name, os.getxattr(place, name))
            file.write(os.fsencode(text))

    def removals(self, names: list[str]) -> list[Step]:
        """Return the steps that remove those of these paths that exist."""
        found = {name: self.at(name) for name in names}
        return [
            (f"remove {n}", partial(_remove, p)) for n, p in found.items() if os.path.lexists(p)
        ]


def install(rendered: Path, root: Path) -> list[Step]:
    """Return the steps that make `root` what `rendered` describes: none if it already is."""
    target = Target(root)
    packaged = not (rendered / CODE).is_dir()
    if not (rendered / OPTIONS).is_file() or (packaged and not target.at(PACKAGED).is_dir()):
        raise InputError(
            f"{rendered} holds no node code. Use `heldout site render --code`, or install the "
            "package from `heldout site package` first."
        )
    rendered = paths.resolved(rendered)
    paths.require_roots_tree(rendered)
    options, old = _options(rendered), target.record
    for pattern in options["site_scripts"] if target.live else ():
        if "*" not in pattern and not (os.path.isfile(pattern) and os.access(pattern, os.X_OK)):
            raise InputError(
                f"{pattern} is not a program here, so every job would drain this node. "
                "Correct prologs or epilogs in the site file."
            )
        for script in (Path(pattern).parent, *Path("/").glob(pattern[1:])):
            paths.require_roots(script)
    if target.live and "gpu_reset" in options:  # a node with no GPU need not have the program
        paths.require_roots(Path(options["gpu_reset"]))
    key = target.at(CONFIG / KEY)
    if key.is_file() and not key.is_symlink() and (options["diskless"] or not target.live):
        raise InputError(f"{key} is a node's key, which no image may hold. Revoke and remove it.")

    writes: dict[Path, Callable[[], object] | None] = {}
    for name, (path, mode) in _FILES.items():
        if name not in options["sha256"]:
            continue  # this site needs none, or the first release rendered none
        data, place = (rendered / name).read_bytes(), target.at(path)
        same = _describe(place) == (0, mode, _digest(data))
        writes[path] = None if same else partial(files.write, place, data, mode)
    identity = (KEY, CERTIFICATE, NODE_TPM) if options.get("tpm") else (KEY, CERTIFICATE)
    for name in identity if options["diskless"] else ():
        writes[CONFIG / name] = _linking(target.at(CONFIG / name), STATE / "identity" / name)
    if _SYSTEMD / UNITS[1] in writes:
        enabled = _SYSTEMD / "timers.target.wants" / UNITS[1]
        writes[enabled] = _linking(target.at(enabled), _SYSTEMD / UNITS[1])
    # Last, because the new hooks call the site's own through files above.
    writes[PREFIX] = _use_package(rendered, target) if packaged else _use_copy(rendered, target)
    for path in writes:
        if str(path) not in old.paths and os.path.lexists(target.at(path)):
            raise InputError(f"{target.at(path)} is there, and is not ours. Move it away.")

    lines = tables.wanted(rendered, target.others, target.live)
    members = memberships.wanted(rendered, target.text, old.members)
    folders = sorted({f for path in writes for f in path.parents[:-1] if not target.at(f).exists()})
    made = [*map(str, folders), *(table for table in lines if not target.at(table).exists())]
    new = Record(sorted(map(str, writes)), lines, sorted({*old.made, *made}), members)
    both = Record(
        sorted({*old.paths, *new.paths}),
        {t: [*old.lines.get(t, []), *lines.get(t, [])] for t in {**old.lines, **lines}},
        new.made,
        sorted({*old.members, *members}),
    )
    steps: list[Step] = [(f"make {f}", partial(target.at(f).mkdir, 0o755)) for f in folders]
    if new != replace(old, paths=sorted(old.paths)):
        steps.append((f"write {RECORD}", partial(target.save, both)))
    steps += target.removals([path for path in old.paths if path not in new.paths])
    steps += target.set_lines(lines)
    steps += target.set_members(members)
    steps += [(f"write {path}", write) for path, write in writes.items() if write]
    return [*steps, ("", partial(target.save, new))] if steps else []


def _versioned(text: str, path: Path) -> Any:
    if (fields := json.loads(text))["version"] != 1:
        raise InputError(f"{path} is from a later release. Upgrade heldout.")
    return fields


def _options(rendered: Path) -> Any:
    """A file that was edited after rendering has passed none of the site file's checks."""
    again = "Change the site file instead, and render again."
    try:
        options = _versioned((rendered / OPTIONS).read_text(), rendered / OPTIONS)
        digests = dict(options["sha256"])
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{rendered / OPTIONS} is damaged. {again}") from None
    for name, digest in digests.items():
        if _digest((rendered / name).read_bytes()).hex() != digest:
            raise InputError(f"{rendered / name} was changed after rendering. {again}")
    return options


def _slurm_configs() -> list[Path]:
    named = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"))
    folders = {named.parent, *map(Path, ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"))}
    return [named, *(config for folder in sorted(folders) for config in folder.glob("*.conf"))]


def uninstall(root: Path) -> list[Step]:
    """Return the steps that remove from `root` what was installed, and the node's key."""
    target = Target(root)
    record = target.record
    hook = re.compile(rf"^[^#\n]*{PREFIX}/bin/", re.MULTILINE)
    for config in _slurm_configs() if target.live and record.paths else ():
        # Slurm would skip the site's own hooks too, if ours call them.
        if os.access(config, os.R_OK) and hook.search(config.read_text(errors="replace")):
            raise InputError(f"{config} still names our hooks. Take them out of Slurm first.")
    identity = [str(CONFIG / name) for name in (KEY, CERTIFICATE, NODE_TPM)] if record.paths else []
    steps = target.removals(sorted({*record.paths, *identity, str(STATE)}))
    steps += target.set_members([])
    steps += target.set_lines({})
    for table, lines in record.lines.items():
        changed = set(lines) - set(target.text(table).split("\n"))
        steps += [(f"leave to you in {table}, changed or gone: {old}", list) for old in changed]
    steps += target.removals([str(RECORD)])
    for name in reversed(record.made):
        steps.append((f"remove {name}, if empty", partial(_remove_empty, target.at(name))))
    return steps


def carry_out(steps: list[Step], dry_run: bool, say: Callable[[str], object]) -> None:
    """Take each step and say so, or with `dry_run` only say what it would do."""
    if steps and not dry_run and os.geteuid() != 0:
        raise InputError("this needs root. Use sudo, or --dry-run to see the changes.")
    umask = os.umask(0o022)
    try:
        for what, do in steps:
            if not dry_run:
                do()
            if what:
                say(f"would {what}" if dry_run else what)
    finally:
        os.umask(umask)
    if not steps:
        say("Nothing to change.")


def _use_package(rendered: Path, target: Target) -> Callable[[], object] | None:
    paths.require_roots_tree(code := target.at(PACKAGED))
    for name in _HOOKS:  # an earlier release put the site's own scripts into them
        if (rendered / name).read_bytes() != (code / "bin" / name).read_bytes():
            raise InputError(
                f"{rendered} was rendered by another release than the package's. Render it again."
            )
    return _linking(target.at(PREFIX), PACKAGED)


def _use_copy(rendered: Path, target: Target) -> Callable[[], object] | None:
    same = _listing(place := target.at(PREFIX)) == _listing(rendered / CODE) | _hooks(rendered)
    return None if same else partial(_replace_code, rendered, place)


def _replace_code(rendered: Path, place: Path) -> None:
    with replacing(place) as staged:
        shutil.copytree(rendered / CODE, staged, symlinks=True)
        for name in _HOOKS:
            files.write(staged / "bin" / name, (rendered / name).read_bytes(), 0o755)


def _hooks(rendered: Path) -> dict[str, object]:
    return {f"bin/{name}": (0, 0o755, _digest((rendered / name).read_bytes())) for name in _HOOKS}


def _listing(top: Path) -> dict[str, object]:
    found = [top, *top.rglob("*")] if top.is_dir() and not top.is_symlink() else []
    return {str(path.relative_to(top)): _describe(path) for path in found}


def _describe(path: Path) -> object:
    if path.is_symlink():
        return path.readlink()
    if not path.exists():
        return None
    status = path.stat()
    content = _digest(path.read_bytes()) if path.is_file() else None
    return status.st_uid, status.st_mode & 0o7777, content


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _linking(place: Path, target: Path) -> Callable[[], object] | None:
    """What makes `place` a link to `target`, unless it is one."""

    def link() -> None:
        with replacing(place) as staged:
            staged.symlink_to(target)

    return None if place.is_symlink() and place.readlink() == target else link


def _remove(place: Path) -> None:
    if place.is_dir() and not place.is_symlink():
        shutil.rmtree(place)
    else:
        place.unlink()


def _remove_empty(place: Path) -> None:
    if place.is_symlink() or not place.exists():
        return
    if not (any(place.iterdir()) if place.is_dir() else place.stat().st_size):
        _remove(place)
