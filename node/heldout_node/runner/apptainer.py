"""Starts SIFs with Apptainer. Its flags are only requests: `observe` reads what came of them."""

import json
import os
import shutil
import subprocess
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from heldout import layout, sif
from heldout.errors import ReasonError
from heldout.formats import observed
from heldout.formats.base import printable
from heldout.formats.plan import Blob
from heldout_node import linux, procfs
from heldout_node.runner import seccomp
from heldout_node.runner.container import Container
from heldout_node.runner.process_runtime import ProcessRuntime
from heldout_node.runner.processes import tree
from heldout_node.runner.sandbox import RUNSCRIPT, Sandbox, User
from heldout_node.sandbox_builder import READ_ONLY
from heldout_node.settings import BASE_IMAGE

_INSTALL = Path(__file__).parents[3]
_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_HIDDEN_SOCKETS = (
    Path("/var/run/nvidia-persistenced"),  # which --nv would bind into the model's container
    Path("/var/run/nscd"),  # which the C library would ask in place of our /etc/passwd
)
_GPU_OPTIONS = {"nvidia": "--nv", "amd": "--rocm"}


class Apptainer(ProcessRuntime):
    def __init__(self, program: str, base_image: Path = _INSTALL / BASE_IMAGE) -> None:
        self._program, self._installed_base = program, base_image
        self._base: Path | None = None

    def prepare(self, memory: Path, users: Mapping[str, User], *, base: bool) -> observed.Runtime:
        self._memory = memory
        # Apptainer refuses a uid that has no name, and subordinate uids have none.
        passwd = [f"{r}:x:{u.uid}:{u.gid}::{layout.HOME}:/bin/sh\n" for r, u in users.items()]
        group = [f"heldout:x:{users['harness'].gid}:\n"]
        # It looks root up too, and not every host has a name service that makes root up.
        passwd.append("root:x:0:0::/:/bin/sh\n")
        group.append("root:x:0:\n")
        for name, lines in (("passwd", passwd), ("group", group)):
            (memory / name).write_text("".join(lines))
            linux.mount(memory / name, f"/etc/{name}", flags=linux.BIND)
        for folder in filter(Path.is_dir, _HIDDEN_SOCKETS):
            linux.mount("none", folder, "tmpfs", linux.RDONLY)
        version = subprocess.run(
            [self._program, "--version"],
            env={"PATH": _PATH},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=60,
        ).stdout
        return observed.Runtime(
            name="apptainer",
            version=printable(version.split()[-1]),
            base_image=self._copy_base() if base else None,
        )

    def _copy_base(self) -> str:
        """Copy the install's base image to where every container can read it, and hash the copy."""
        if not self._installed_base.is_file():
            raise ReasonError(
                "image-unusable",
                "this node's install has no base image. The centre must install the node again, "
                "or the operator must set plan_versions = [1] in site.toml",
            )
        self._base = Path(shutil.copyfile(self._installed_base, self._memory / BASE_IMAGE))
        return sif.digest_of(self._base)

    def load(self, image: Blob, path: Path, user: User) -> None:
        if image.kind != "sif" and self._base is None:
            raise ReasonError("image-unusable", "Apptainer needs a SIF; use heldout build")

    def observe(
        self, containers: Mapping[str, Container], disks: Collection[int] = ()
    ) -> dict[str, list[observed.Process]]:
        for container in containers.values():
            processes = tree(container.process.pid)
            # A root that stays writable is observed, and refused.
            for process in () if any(map(_has_upper_layer, processes)) else processes:
                with suppress(OSError):
                    _close_fuse_root(process.pid)
        return super().observe(containers, disks)

    def command(self, sandbox: Sandbox, init: list[str]) -> tuple[list[str], dict[str, str]]:
        scratch = str(sandbox.folder / "runtime")
        env = {"PATH": _PATH, "HOME": scratch}
        env |= {f"APPTAINER_{name}DIR": scratch for name in ("CONFIG", "CACHE", "TMP")}
        env |= {f"APPTAINERENV_{name}": value for name, value in sandbox.env.items()}
        user, image, binds = sandbox.user, sandbox.image, sandbox.binds
        if sandbox.code_target and self._base:
            image, binds = self._base, [(image, sandbox.code_target, False), *binds]
        # A GPU's device file may be open only to a group, which the runner's account is then in.
        groups = "--keep-groups" if sandbox.gpus or sandbox.kvm else "--clear-groups"
        become = (f"--reuid={user.uid}", f"--regid={user.gid}", groups)
        # Not in the container's own folder, since all of its user's processes could replace it.
        profile = sandbox.folder.with_name(f"{sandbox.folder.name}.seccomp.json")
        profile.write_text(json.dumps(seccomp.profile(memory_files=sandbox.memory_files)))
        command = [
            *("prlimit", *(f"--{name}={value}" for name, value in sandbox.limits.items())),
            *("setpriv", *(become if user.uid != os.geteuid() else ())),
            *("--no-new-privs", self._program, "--quiet", "exec", "--userns", "--containall"),
            # Apptainer's own PID 1 would be one more program within the model's reach.
            *("--no-init", "--no-eval", "--uts", f"--hostname={sandbox.name}", "--cwd=/"),
            *("--no-mount=sys,hostfs,cwd,bind-paths,tmp,home", f"--home={layout.HOME}"),
            f"--security=seccomp:{profile}",
            *(f"--bind={s}:{target}:{'rw' if w else 'ro'}" for s, target, w in binds),
            "--bind=/dev/full",  # which Docker gives, and so images expect
            *{_GPU_OPTIONS[gpu.vendor] for gpu in sandbox.gpus},
            *(f"--bind={gpu.device}" for gpu in sandbox.gpus if gpu.vendor == "amd"),
            str(image),
            *init,
            *(sandbox.command or [RUNSCRIPT]),
            *sandbox.arguments,
        ]
        return command, env


def _has_upper_layer(process: psutil.Process) -> bool:
    """Whether it is a fuse-overlayfs that the site has given somewhere to write."""
    with suppress(psutil.Error):
        return process.name() == "fuse-overlayfs" and "upperdir=" in " ".join(process.cmdline())
    return False


def _close_fuse_root(pid: int) -> None:
    """Remount a root of fuse-overlayfs read-only.

    Apptainer mounts it as writable even with no layer to write to, and the kernel cannot say which.
    """
    roots = [mount for mount in procfs.mounts(pid) if mount.target == "/"]
    if not any(root.type == "fuse.fuse-overlayfs" and "ro" not in root.options for root in roots):
        return

    def remount() -> None:
        with open(f"/proc/{pid}/ns/mnt", "rb") as namespace:
            linux.unshare(linux.OWN_FOLDERS)
            linux.setns(namespace.fileno(), linux.NEWNS)
        linux.mount("none", "/", flags=READ_ONLY)

    with ThreadPoolExecutor(max_workers=1) as thread:  # which ends, still inside the namespace
        thread.submit(remount).result()
