"""Fills node memory: containers' folders, checked copies of images and inputs, and the data."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from heldout import archive, layout
from heldout.crypto import age
from heldout.encoding import read_json
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.observed import Copies
from heldout.formats.offer import IMAGE, INPUTS, KERNEL, START, Start
from heldout.formats.plan import DATA, SANDBOX, Plan
from heldout.layout import ContainerSpec
from heldout.verdict.plan_rules import is_reserved
from heldout_node import linux
from heldout_node.runner import copying, sysfs
from heldout_node.runner.sandbox import Runtime, User
from heldout_node.settings import Accounts
from heldout_node.spool_pipe import SpoolPipe

_RETURN_EVERY = 16 << 20
_START_BYTES = 1 << 20


class Memory:
    def __init__(self, path: Path, accounts: Accounts) -> None:
        self.path, self._accounts = path, accounts
        self._gid = accounts.first_gid or accounts.gid
        # The containers' users may pass through to their own folders; nobody else gets this far.
        os.chown(path, -1, self._gid)
        path.chmod(0o710)

    def user(self, spec: ContainerSpec, slot: int = 0) -> User:
        """The container's own user, or the runner's where it has no subordinate uids."""
        first = self._accounts.first_uid
        return User(first + spec.user + slot if first else self._accounts.uid, self._gid)

    def users(self, plan: Plan) -> dict[str, User]:
        """Every user of the run, by name. Raises ReasonError if the account has too few."""
        needed, count = layout.uids_needed(plan), self._accounts.subordinate_uids
        if self._accounts.first_uid and needed > count:
            raise ReasonError(
                "sandbox-mismatch",
                f"the plan's containers need {needed} uids, and the runner's range in /etc/subuid "
                f"has {count}. Ask the centre for a larger range",
            )
        specs = layout.containers(plan)
        slots = range(1, plan.sandbox.limits.at_once) if plan.sandbox else ()
        further = {f"{SANDBOX}-{slot}": self.user(specs[SANDBOX], slot) for slot in slots}
        return {name: self.user(spec) for name, spec in specs.items()} | further

    def slot_folder(self, spec: ContainerSpec, slot: int) -> Path:
        """The folder of the sandboxes that follow one another in a slot."""
        if not (folder := self.path / f"{SANDBOX}-{slot}").exists():
            for path in (folder, folder / "runtime"):
                self.make_folder(path, self.user(spec, slot))
        return folder

    def at(self, source: str) -> Path:
        """The path of a mount's source."""
        return Path(f"{self.path}{source}")

    def copy_ciphertexts(self, pipe: SpoolPipe, plan: Plan) -> dict[str, str]:
        """Copy the sealed inputs from the spool, and return the digest of each copy."""
        return {
            s.name: copying.file(pipe, s.ciphertext, s.extent.size, self._sealed(s.name))
            for s in plan.sealed
            if s.name == DATA  # an offered model is copied as its container's image
        }

    def copy_part(self, pipe: SpoolPipe, spec: ContainerSpec) -> Copies:
        """Make a container's folders, and fill them with its image and inputs from the spool."""
        part, own = spec.part, self.path / spec.part.name
        kept = [b for b in spec.binds if b.origin == "node-memory"]
        bound = [self.at(b.source) for b in kept if b.target != layout.HOSTS.target]
        # Public data lies deeper, among the inputs.
        for folder in (own, own / "runtime", *(path for path in bound if path.parent == own)):
            self.make_folder(folder, self.user(spec))
            if part.name == SANDBOX:  # the users of all slots read it
                folder.chmod(0o750)
        copied, manifests = {}, {}
        for name, blob in part.blobs().items():
            if blob.kind != "folder" or part.sealed:
                copied[name] = copying.file(pipe, blob.digest, blob.size, own / name)
                continue
            try:
                copied[name], found = copying.folder(pipe, blob, own / name)
            except (EvidenceError, archive.TooLarge) as error:
                raise ReasonError("image-unusable", f"the {part.name}'s: {error}") from None
            if found:
                manifests[name] = found
        inputs = {name: copied[f"{INPUTS}/{name}"] for name in part.inputs}
        return Copies(
            image=copied[IMAGE], inputs=inputs, kernel=copied.get(KERNEL), manifests=manifests
        )

    def describe_host(self, spec: ContainerSpec, sys: sysfs.View) -> None:
        """Write the container's /sys and /etc/hosts, if its plan's version gives it those."""
        for bind in spec.binds:
            if bind.target == layout.SYS.target:
                sys.write(self.at(bind.source))
            elif bind.target == layout.HOSTS.target:
                self.at(bind.source).write_text(hosts(spec.part.name))

    def load_image(self, runtime: Runtime, spec: ContainerSpec) -> None:
        """Make an image ready for the runtime, unless only a guest will open it."""
        if not spec.part.microvm:
            runtime.load(spec.part.image, self.path / spec.part.name / IMAGE, self.user(spec))

    def open_data(self, key: str, plan: Plan) -> None:
        """Decrypt the sealed data into the harness's /data."""
        user = self.user(layout.containers(plan)[plan.harness.name])
        limits = archive.Limits(plan.data.size, plan.data.files)
        try:
            with _consumed(self._sealed(DATA)) as read:
                opened = age.Decryptor(key, read).read
                data = self.path / plan.harness.name / "data"
                data.mkdir(exist_ok=True)  # a public run's stays empty, and may not be mounted
                archive.unpack(opened, data, limits, owner=(user.uid, user.gid), private=True)
        except (EvidenceError, ValueError) as error:
            raise ReasonError("data-unreadable", str(error)) from None

    def open_model(self, key: str, spec: ContainerSpec) -> Start:
        """Decrypt an offered model into its image and inputs, and return how it starts."""
        own, blob = self.path / spec.part.name, spec.part.image
        opened = own / "opened"
        opened.mkdir()
        try:
            with _consumed(own / IMAGE) as read:
                limits = archive.Limits(blob.size, blob.files)
                archive.unpack(age.Decryptor(key, read).read, opened, limits)
            with (opened / START).open("rb") as file:
                start = Start.parse(read_json(file.read(_START_BYTES)))
            if (opened / IMAGE).is_dir() != (blob.kind == "folder"):
                raise ValueError(f"its image is no {blob.kind}")
            if reserved := [name for name in start.env if is_reserved(name)]:
                raise ValueError(f"it sets {reserved[0]}")
            for name in (IMAGE, INPUTS, *([KERNEL] if spec.part.microvm else [])):
                (opened / name).rename(own / name)
        except (EvidenceError, ValueError, FileNotFoundError, NotADirectoryError) as error:
            raise ReasonError("model-unreadable", str(error)) from None
        return start

    def _sealed(self, name: str) -> Path:
        return self.path / f"{name}.sealed"

    @staticmethod
    def make_folder(path: Path, user: User) -> None:
        path.mkdir(mode=0o700)
        os.chown(path, user.uid, user.gid)


def hosts(name: str) -> str:
    """The /etc/hosts of a container with this host name."""
    return f"127.0.0.1 localhost {name}\n"


@contextmanager
def _consumed(path: Path) -> Iterator[Callable[[int], bytes]]:
    """Read a file once, giving its memory back on the way, so that it is never held twice."""
    with path.open("r+b") as file:
        path.unlink()
        position = returned = 0

        def read(size: int) -> bytes:
            nonlocal position, returned
            data = file.read(size)
            position += len(data)
            if position - returned >= _RETURN_EVERY:
                linux.punch_hole(file.fileno(), 0, position)
                returned = position
            return data

        yield read
