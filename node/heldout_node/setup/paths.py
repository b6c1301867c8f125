"""Paths under a node's root folder that stay inside it, and that only root can change."""

import os
import stat
from pathlib import Path

from heldout.errors import InputError


def inside(root: Path, path: Path | str) -> Path:
    """Where the node's `path` is. Its last part may be a link, which callers do not follow."""
    place = root / Path(path).relative_to("/")
    folder = Path(os.path.realpath(place.parent))
    if not folder.is_relative_to(root):
        raise InputError(
            f"{place.parent} leads out of {root}, to {folder}. Make that link a relative one."
        )
    require_roots(place.parent)
    return folder / place.name


def require_roots(path: Path) -> None:
    """Check all that exists of the way to `path`, and of the way to where each link leads."""
    for step in [*reversed(path.parents), path]:
        if not os.path.lexists(step):
            return
        # In a sticky folder such as /tmp, nobody can replace what root already owns.
        onward = step != path and os.path.lexists(step / path.relative_to(step).parts[0])
        _require_root(step, sticky_will_do=onward)
        if step.is_symlink() and step.exists():
            require_roots(step.parent / step.readlink())


def require_roots_tree(top: Path) -> None:
    require_roots(top)
    for path in top.rglob("*"):
        _require_root(path)
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(top):
            raise InputError(f"{path} is a link out of {top}. Render the folder again.")


def _require_root(path: Path, sticky_will_do: bool = False) -> None:
    found = path.lstat()
    shared = found.st_mode & 0o022 and not stat.S_ISLNK(found.st_mode)
    if found.st_uid != 0 or (shared and not (sticky_will_do and found.st_mode & stat.S_ISVTX)):
        raise InputError(
            f"{path} (uid {found.st_uid}, {stat.filemode(found.st_mode)}) can be changed by "
            "another user, and root would run or trust what is there. Give it to root alone "
            "(chown root, chmod go-w), or use another place."
        )
