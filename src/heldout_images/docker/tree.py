"""An image's file system, held as a tree in memory. The files' contents stay in their layers."""

import io
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from heldout_images.docker.tars import PIECE, Damaged, reading

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MOST_LINKS = 40  # that one path may pass through, as in Linux
_MOST_BYTES = 1 << 40  # A sparse file can claim any size.
_LATEST = (1 << 32) - 1  # the last time that squashfs can hold


@dataclass(eq=False, slots=True)
class File:
    """Hard links are several names for one of these."""

    content: bytes | tuple[tarfile.TarFile, tarfile.TarInfo]
    executable: bool = False
    time: int = 0

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content[1].size

    def open(self) -> IO[bytes]:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        layer, member = self.content
        return layer.extractfile(member) or io.BytesIO()


@dataclass(slots=True)
class Link:
    target: str


@dataclass(slots=True)
class Folder:
    entries: "dict[str, Node]" = field(default_factory=dict)
    mode: int = 0o755


Node = File | Link | Folder


class Tree:
    def __init__(self) -> None:
        self.root = Folder()

    def apply(self, layer: tarfile.TarFile) -> None:
        """Lay a layer over what is there. Devices and pipes are left out."""
        members = [(_steps(member.name), member) for member in layer]
        # A whiteout hides only what lower layers had, wherever it stands in its own.
        for steps, _ in members:
            if steps and steps[-1].startswith(_WHITEOUT):
                self._hide(steps)
        for steps, member in members:
            if steps and not any(step.startswith(_WHITEOUT) for step in steps):
                self._add(steps, layer, member)

    def _hide(self, steps: list[str]) -> None:
        node: Node | None = self.root
        for step in steps[:-1]:  # Not through a link, which this layer may replace by a folder.
            node = node.entries.get(step) if isinstance(node, Folder) else None
        if isinstance(node, Folder) and steps[-1] == _OPAQUE:
            node.entries.clear()
        elif isinstance(node, Folder):
            node.entries.pop(steps[-1].removeprefix(_WHITEOUT), None)

    def _add(self, steps: list[str], layer: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        entries, name = self.folder("/".join(steps[:-1])).entries, steps[-1]
        if member.isdir():
            if not isinstance(entries.get(name), Folder):
                entries[name] = Folder()
        elif member.issym():
            if not 0 < len(_encoded(member.linkname)) < 4096 or "\0" in member.linkname:
                raise Damaged(f"the link {member.name!r} has no valid target")
            entries[name] = Link(member.linkname)
        elif member.islnk():
            *above, last = _steps(member.linkname) or [""]
            folder = self.find("/".join(above))
            target = folder.entries.get(last) if isinstance(folder, Folder) else None
            if not isinstance(target, File | Link):
                raise Damaged(f"the hard link {member.name!r} leads to no file of the image")
            entries[name] = target
        elif member.isreg():
            # Python compares this time with the one in a module's compiled file.
            time = int(member.mtime) if 0 <= member.mtime <= _LATEST else 0
            entries[name] = File((layer, member), bool(member.mode & 0o111), time)
        else:
            entries.pop(name, None)

    def find(self, path: str) -> Node | None:
        """What a container would find at `path`, following links."""
        return self._follow(path, make=False)

    def folder(self, path: str) -> Folder:
        """The folder at `path`, following links. It is made if it is missing."""
        if not isinstance(found := self._follow(path, make=True), Folder):
            raise Damaged(f"{path!r} is needed as a folder, but is a file or a loop of links")
        return found

    def _follow(self, path: str, *, make: bool) -> Node | None:
        trail: list[Node] = [self.root]
        ahead, links = path.split("/")[::-1], 0
        while ahead:
            step, here = ahead.pop(), trail[-1]
            if not isinstance(here, Folder):
                return None
            if step == ".." and len(trail) > 1:
                trail.pop()
            if step in ("", ".", ".."):
                continue
            if make and step not in here.entries:
                here.entries[step] = Folder()
            node = here.entries.get(step)
            if node is None or (links := links + isinstance(node, Link)) > _MOST_LINKS:
                return None
            if isinstance(node, Link):
                ahead += node.target.split("/")[::-1]
                trail = [self.root] if node.target.startswith("/") else trail
            else:
                trail.append(node)
        return trail[-1]

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Every path, each after its folder. No link is followed."""
        waiting = [("", self.root)]
        while waiting:
            prefix, folder = waiting.pop()
            for name, node in sorted(folder.entries.items()):
                if len(_encoded(name)) > 255 or len(_encoded(prefix + name)) > 4095:
                    raise Damaged(f"a path is too long for Linux: {(prefix + name)[:100]!r}")
                yield prefix + name, node
                if isinstance(node, Folder):
                    waiting.append((f"{prefix}{name}/", node))

    def write(self, stream: IO[bytes]) -> None:
        """Write a tar file in which any uid can read everything, and nothing is set-uid."""
        written: dict[File, str] = {}
        if sum(f.size for f in {n for _, n in self.walk() if isinstance(n, File)}) > _MOST_BYTES:
            raise Damaged("its files claim more than 1 TiB")
        for path, node in self.walk():
            member = tarfile.TarInfo(path)
            if isinstance(node, Folder):
                member.type, member.mode = tarfile.DIRTYPE, node.mode
            elif isinstance(node, Link):
                member.type, member.linkname, member.mode = tarfile.SYMTYPE, node.target, 0o777
            elif written.setdefault(node, path) != path:
                member.type, member.linkname = tarfile.LNKTYPE, written[node]
            else:
                member.mode = 0o755 if node.executable else 0o644
                member.size, member.mtime = node.size, node.time
            stream.write(member.tobuf(tarfile.GNU_FORMAT, "utf-8"))
            if isinstance(node, File) and member.size:
                with reading(f"the file {path!r}"), node.open() as content:
                    shutil.copyfileobj(content, stream, PIECE)
                stream.write(bytes(-member.size % tarfile.BLOCKSIZE))
        stream.write(bytes(2 * tarfile.BLOCKSIZE))


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _steps(name: str) -> list[str]:
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if ".." in steps or "\0" in name:
        raise Damaged(f"a layer has the path {name[:200]!r}, which leads out of the image")
    return steps
