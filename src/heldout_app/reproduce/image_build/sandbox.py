"""Runs a program as uid 0 of a root folder, with no hold on the host and no way out but a proxy."""

import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.errors import InputError
from heldout_images import tools
from heldout_node import bare_script, logs
from heldout_node.proxy import Proxy
from heldout_node.runner import seccomp

LOG_BYTES = 1 << 20
_ROOTS_IDS = (1_910_000_000, 65536)  # above the ranges of accounts, container tools and runs
_CUT = b"\n[... cut ...]\n"


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it ran out of time
    output: bytes
    network: dict[str, Any]


def host_uids() -> tuple[int, int]:
    """The first and the number of the host's uids that a sandbox gets. Never root's."""
    uid, lines = os.geteuid(), Path("/proc/self/uid_map").read_text().splitlines()
    first, count = _ROOTS_IDS if uid == 0 else (uid, 1)
    for inner, outer, length in (map(int, line.split()) for line in lines):
        if inner <= first and first + count <= inner + length and outer + first - inner:
            return first, count
    raise InputError(
        "cannot isolate the build: this user namespace has no unprivileged uids to give it. "
        "Build outside the namespace, or as an ordinary user."
    )


def run(
    root: Path,
    program: Sequence[str],
    *,
    seconds: float,
    cwd: str = "/",
    env: Mapping[str, str] = {},
    allowed: Sequence[str] = (),
    lent: Mapping[str, str] = {},
) -> Ended:
    """`root` must be fresh from us, in a private folder. Afterwards it is hostile.

    `lent` maps places in it to the host's folders, which are seen read-only.
    """
    first, count = host_uids()
    for target in lent:
        (root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
    if count > 1:
        tools.call(["chown", "-hR", f"{first}:{first}", root], "give the sandbox its files")
    order = {"root": str(root.resolve()), "program": list(program), "cwd": cwd, "lent": dict(lent)}
    file = root.with_name("order.json")
    file.write_text(json.dumps(order | {"one_id": count == 1, "seccomp": seccomp.profile()}))
    command = bare_script.command(Path(__file__).with_name("enter.py"), "pyroute2")
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    reader, writer = os.pipe()
    os.fchmod(writer, 0o666)  # scripts reopen /dev/stderr
    with theirs, open(writer, "wb") as output:
        process = subprocess.Popen(
            [*command, file],
            env={},
            stdin=theirs.fileno(),
            stdout=output,
            stderr=output,
            start_new_session=True,
            umask=0o022,
        )
    proxy, isolated = None, False
    try:
        with control, suppress(ConnectionError):
            if descriptors := socket.recv_fds(control, 64, 1)[1]:
                proxy = _proxy(socket.socket(fileno=descriptors[0]), allowed)
                _map_ids(process.pid, first, count)
                variables = {"PATH": tools.SYSTEM_PATH, "HOME": "/root", "LANG": "C.UTF-8"}
                control.send(json.dumps({**variables, **env, **proxy.variables()}).encode())
                isolated = control.recv(64) == b"isolated"
        said, in_time = _read(reader, time.monotonic() + seconds)
        if in_time:  # our helper holds the pipe to its end, so it is exiting
            process.wait()
    finally:
        process.terminate()  # which does nothing once it has ended
        process.wait()
        os.close(reader)
        record = proxy.close() if proxy else {}
    if not isolated:
        raise _not_isolated(said.decode(errors="replace").strip()[-300:])
    if "incomplete" in record:
        raise InputError(
            "the build's proxy ended early, so its record is incomplete. Check that the machine "
            "has memory to spare, and build again."
        )
    return Ended(process.returncode if in_time else None, said, record)


def _not_isolated(cause: str) -> InputError:
    return InputError(
        f"cannot isolate the build, so nothing was run: {cause}. It needs libseccomp, and user, "
        "mount, PID and network namespaces: check user.max_user_namespaces, "
        "user.max_net_namespaces and kernel.apparmor_restrict_unprivileged_userns."
    )


def _proxy(listener: socket.socket, allowed: Sequence[str]) -> Proxy:
    named = (os.environ.get(n) for n in ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"))
    try:
        return Proxy(
            listener, allowed, upstream=next(filter(None, named), None) if allowed else None
        )
    except ValueError as error:
        listener.close()
        raise InputError(f"{error}. Correct the recipe's network, or $https_proxy.") from None
    except OSError as error:
        raise _not_isolated(str(error)) from None


def _map_ids(pid: int, first: int, count: int) -> None:
    maps = {"uid_map": f"0 {first} {count}", "gid_map": f"0 {first} {count}"}
    if count == 1:
        maps = {"setgroups": "deny", **maps, "gid_map": f"0 {os.getegid()} 1"}
    try:
        for name, text in maps.items():
            Path(f"/proc/{pid}/{name}").write_text(text)
    except OSError as error:
        raise _not_isolated(f"its ids cannot be mapped ({error.strerror})") from None


def _read(pipe: int, deadline: float) -> tuple[bytes, bool]:
    """The start and the end of the output, and whether it ended in time."""
    kept = bytearray()
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (data := os.read(pipe, 1 << 16)):
            return bytes(kept), True
        kept += data
        logs.cut_middle(kept, LOG_BYTES, _CUT)
    return bytes(kept), False
