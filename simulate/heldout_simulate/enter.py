"""Builds one of the simulator's sandboxes and starts its program there.

The runner starts this as a bare script, `enter.py IMPORT_PATH ORDER`, so it starts quickly.
"""

import json
import os
import sys
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path.append(sys.argv[1])

from heldout_node import libseccomp, linux, sandbox_builder


def main(order: dict[str, Any]) -> NoReturn:
    """Build the sandbox that `runtime.py` has described, in the caller's network namespace."""
    sandbox_builder.become_init()
    seccomp = libseccomp.Filter(order["seccomp"])
    linux.private_mounts()
    linux.unshare(linux.NEWIPC | linux.NEWUTS)
    linux.sethostname(order["hostname"])
    lent = order["lent"]
    links = {target: os.readlink(path) for target, path in lent.items() if os.path.islink(path)}
    binds = {target: source for source, target, _ in order["binds"]}
    sandbox_builder.start_empty_root(order["root"])
    sandbox_builder.enter_root(
        binds=binds | {target: path for target, path in lent.items() if target not in links},
        writable=[target for _, target, may_write in order["binds"] if may_write],
        files=order["files"],
        links=links,
        hidden=order["hidden"],
        terminals=True,
    )
    os.chdir(order["cwd"])
    if order["uid"]:
        os.setgroups([])
        os.setgid(order["gid"])
        os.setuid(order["uid"])
        linux.prctl(linux.SET_DUMPABLE, 1)  # or our own /proc files would belong to root
    sandbox_builder.enter_user_namespace()
    sandbox_builder.drop_capabilities()
    sandbox_builder.restrict(order["limits"], seccomp)
    sandbox_builder.execute(order["program"], order["env"])


if __name__ == "__main__":
    try:
        with open(sys.argv[2]) as source:
            given = json.load(source)
        main(given)
    except OSError as error:
        sys.exit(f"cannot start the sandbox: {error}")
