"""What the runner saw before it asked for the key. Nothing here is copied from the plan."""

from typing import Literal

from heldout.formats.base import Count, Digest, Format, Text, Word

NAMESPACES = ("user", "pid", "ipc", "uts", "mnt", "net")
# `private` is a file system that the runtime made for one container. `sandbox-disk` is the one, of
# a fixed size, that the runner made for one sandbox.
Origin = Literal["node-memory", "host", "private", "sandbox-disk"]


class Runtime(Format):
    name: Literal["apptainer", "namespaces"]
    version: Text
    base_image: Digest | None = None  # the site's own, if a folder image ran on it


class Cpu(Format):
    model: Text
    features: Digest  # of the kernel's sorted flags, which decide what code a library chooses


class Gpu(Format):
    """A GPU that the container's user could open, as the node's driver describes it."""

    vendor: Literal["nvidia", "amd"]
    model: Text
    driver: Text  # its version
    device: Text  # its file in the container


class Cgroups(Format):
    """Digests of /proc/PID/cgroup, which names a process's group in each hierarchy."""

    job: Digest  # of the batch script
    runner: Digest


class Interface(Format):
    name: Text
    up: bool
    has_address: bool
    has_route: bool


class Network(Format):
    namespace: Count
    interfaces: list[Interface]


class Probe(Format):
    id: Word
    target: Text
    result: Literal["refused", "open", "inconclusive"]
    error: Text | None


class Mount(Format):
    """A mount that a container's process has."""

    target: Text
    origin: Origin
    type: Text
    source: Text  # the path within its file system
    writable: bool


class Process(Format):
    """One view shared by some of a container's threads. Equal views are listed once."""

    uids: list[Count]
    namespaces: dict[Word, Count]
    capabilities: Count
    no_new_privileges: bool
    seccomp_filters: Count  # beyond those that the runner itself is under
    terminal: bool
    core_dumps: bool
    host_descriptors: Count
    fixed_addresses: bool = False
    cgroup: Digest | None = None
    mounts: list[Mount]


class Copies(Format):
    """Digests of the copies in node memory."""

    image: Digest
    inputs: dict[Word, Digest]
    kernel: Digest | None = None
    manifests: dict[Text, Digest] = {}  # of the unpacked folders: `image`, `inputs/NAME`, `kernel`


class MicroVm(Format):
    """The QEMU that ran in the container under test, after its guest had answered."""

    accelerator: Literal["kvm", "emulation"]  # by whether it held a virtual machine of KVM's
    qemu: Text  # its version, as it says
    tools: Digest  # this and the next two are of manifests. QEMU and all start-up code
    kernel: Digest
    site_kernel: Digest  # the default one among the site's tools
    devices: list[Text]  # this and the next are from its command line
    restored: bool


class Observed(Format):
    runtime: Runtime
    cpu: Cpu | None = None
    gpus: list[Gpu] = []
    cgroups: Cgroups | None = None
    runner_uid: Count
    runner_namespaces: dict[Word, Count]
    ciphertexts: dict[Word, Digest] = {}  # this and those below are by the names in the plan
    copies: dict[Word, Copies] = {}
    networks: dict[Word, Network] = {}
    control_answered_node: bool = False
    probes: list[Probe] = []
    service_probes: dict[Word, list[Probe]] = {}
    processes: dict[Word, list[Process]] = {}
    other_jobs: list[Word] = []
    microvm: MicroVm | None = None
