"""The shape of the rules that say what a container may have. Each version of a plan has its own."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Folder:
    """A folder of node memory, by its name within a container's own, and where it is mounted."""

    name: str
    target: str
    writable: bool


@dataclass(frozen=True, kw_only=True)
class SandboxRules:
    folders: tuple[Folder, ...]  # of every container
    files: tuple[Folder, ...] = ()  # likewise, but single files that the runner writes
    inputs: Folder  # of a container that has inputs
    data: Folder  # this and the next are the harness's
    harness_folders: tuple[Folder, ...]
    code_target: str | None  # where Apptainer mounts a folder image on the site's base, if it may
    root_types: tuple[str, ...]
    underlay_types: tuple[str, ...] = ()  # of the image's own parts, each mounted in its place
    private_mounts: Mapping[str, str]  # by target, the file systems made for one container
    devices: str  # this and the next are patterns for the host's device files
    gpu_devices: str
    gpu_libraries: str  # the folder in which the driver's libraries appear
    gpu_programs: str  # a pattern for the names of the driver's programs
    gpu_files: str | None = None  # a pattern for the paths of the driver's other files
    memory_files: bool = False  # whether memfd_create may be allowed
