"""The image's root folder: what we put there before the set-up, and what we clear after it."""

import hashlib
import os
import shlex
import stat
from pathlib import Path

from heldout.errors import InputError
from heldout_app.reproduce.image_build import source
from heldout_app.reproduce.image_build.mirrors import KIT
from heldout_app.reproduce.image_build.recipe import Recipe
from heldout_images import tools

SOURCE = "/source"
_WORK = """#!/bin/sh
# Runs a command in a writable copy of the source.
set -eu
export PATH={path}"$PATH"
if [ ! -d /tmp/work ]; then
    mkdir /tmp/work
    cp -RP --preserve=timestamps {source}/. /tmp/work
fi
cd /tmp/work
exec "$@"
"""
# The set-up is uid 0 already. Unlike the real one, this keeps the proxy's variables.
_SUDO = """#!/bin/sh
user=root
while :; do
    case ${1-} in
    -u | --user) user=$2; shift ;;
    --user=*) user=${1#*=} ;;
    --) shift; break ;;
    -[EHSnkKv]* | --preserve-env* | --set-home | --non-interactive) ;;
    -[si] | --shell | --login) [ $# -gt 1 ] || set -- "$1" sh ;;
    -*) echo "sudo: $1 is not offered in a heldout build" >&2; exit 1 ;;
    *) break ;;
    esac
    shift
done
[ $# -gt 0 ] || exit 0
[ "$user" != root ] || exec env "$@"
exec setpriv --reuid="$user" --regid="$(id -g "$user")" --init-groups env "$@"
"""
_EMPTY = ("data", "dev", "home/heldout", "inputs", "out", "proc", "run", "sys", "tmp", "var/tmp")


def programs(recipe: Recipe, script: str | None) -> dict[str, bytes]:
    """All that we add to the base, by path. The sandbox runs the kit's `build`."""
    steps = ["set -e"]
    if "@apt" in recipe.network:
        steps.append("apt-get --quiet --error-on=any update")
    if recipe.system:
        steps.append(f"apt-get --quiet --no-install-recommends install {shlex.join(recipe.system)}")
    made = {}
    if script is not None:
        made[f"{KIT}/setup"] = script
        steps.append(f"{KIT}/setup" if script.startswith("#!") else f"bash -e {KIT}/setup")
    # An image that a run could not start is a failed set-up.
    steps.append("/bin/sh -ec 'cp --version; mkdir --version' >/dev/null")
    path = shlex.quote("".join(f"{folder}:" for folder in recipe.path))
    entry = f'exec /usr/local/bin/heldout-work {shlex.join(recipe.entry)} "$@"'
    if not recipe.entry:
        entry = "echo 'The recipe has no entry. Give the plan a command.' >&2; exit 2"
    made |= {
        f"{KIT}/build": "\n".join([*steps, ""]),
        f"{KIT}/bin/sudo": _SUDO,
        "/usr/local/bin/heldout-work": _WORK.format(path=path, source=SOURCE),
        "/app/run": f"#!/bin/sh\n{entry}\n",
    }
    return {name: text.encode() for name, text in made.items()}


def furnish(
    root: Path, added: dict[str, bytes], folder: Path, members: dict[str, source.Member]
) -> None:
    for place in (SOURCE, "/root", "/opt"):
        true_folder(root, place)
    for name, content in added.items():
        path = true_folder(root, os.path.dirname(name)) / os.path.basename(name)
        path.write_bytes(content)
        path.chmod(0o755)
    for name, member in members.items():
        copy = true_folder(root, f"{SOURCE}/{os.path.dirname(name)}") / os.path.basename(name)
        digest = hashlib.sha256()
        if member.mode == source.LINK:
            copy.symlink_to(os.readlink(folder / name))
            digest.update(os.fsencode(os.readlink(copy)))
        else:
            with copy.open("xb") as file:
                for block in source.content(folder / name):
                    digest.update(block)
                    file.write(block)
            copy.chmod(0o755 if member.mode == source.PROGRAM else 0o644)
        if digest.hexdigest() != member.sha256:
            raise InputError(f"{folder / name} changed during the build. Build again.")


def settle(root: Path) -> None:
    """Make what the set-up left fit for any uid to run. No link is followed."""
    tools.call(["chmod", "-R", "u+rwX,go=rX,a-s", root], "set the image's modes")
    odd = ["!", "-type", "d", "!", "-type", "f", "!", "-type", "l"]
    tools.call(["find", root, *odd, "-delete"], "remove sockets and pipes from the image")
    for name in (KIT, *_EMPTY):
        remove(true_folder(root, name))
    for name in (*_EMPTY, "run/heldout", "etc"):
        true_folder(root, name)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)


def remove(folder: Path) -> None:
    if folder.is_dir():
        tools.call(["chmod", "-R", "u+rwX", folder], f"remove {folder}")
        tools.call(["rm", "-rf", "--one-file-system", folder], f"remove {folder}")


def true_folder(root: Path, name: str) -> Path:
    """A true folder at `name`, in place of any link or file on the way."""
    for step in filter(None, name.split("/")):
        root /= step
        if os.path.lexists(root):
            if stat.S_ISDIR(root.lstat().st_mode):
                continue
            root.unlink()
        root.mkdir()
        root.chmod(0o755)
    return root
