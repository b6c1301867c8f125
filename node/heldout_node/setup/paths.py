"""Paths under a node's root folder that stay inside it, and that only root can change."""

import os
import stat
from pathlib import Path

from heldout.errors import InputError

_MOST_LINKS = 40  # as in the kernel


def inside(root: Path, path: Path | str) -> Path:
    """Return where the node's `path` lies under `root`.

    Its last part may be a link, which callers do not follow.
    """
    place = root / Path(path).relative_to("/")
    folder = Path(os.path.realpath(place.parent))
    if not folder.is_relative_to(root):
        raise InputError(
            f"{place.parent} leads out of {root}, to {folder}. Make that link a relative one."
        )
    require_roots(place.parent)
    return folder / place.name


def resolved(path: Path) -> Path:
    """Follow the links in `path`, once it is known that no other account could have made one."""
    require_roots(path.absolute())
    return path.resolve()


def require_roots(path: Path, links: int = 0) -> None:
    """Check all that exists of the way to `path`, and of the way to where each link leads.

    That includes a link which leads nowhere yet, since somebody could supply its target.
    """
    if links > _MOST_LINKS:
        raise InputError(f"{path} is in a loop of links. Remove it, or use another place.")
    for step in [*reversed(path.parents), path]:
        if not os.path.lexists(step):
            return
        # In a sticky folder such as /tmp, nobody can replace what root already owns.
        onward = step != path and os.path.lexists(step / path.relative_to(step).parts[0])
        _require_root(step, sticky_will_do=onward)
        if step.is_symlink():
            # With the rest of the way, which decides whether a sticky folder will do.
            target = Path(os.path.realpath(step.parent), step.readlink(), path.relative_to(step))
            require_roots(target, links + 1)
            return


def require_roots_tree(top: Path) -> None:
    """Raise `InputError` unless only root can change the tree, and no link leads out of it."""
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
