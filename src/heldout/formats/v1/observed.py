"""Version 1 of `heldout.formats.observed`."""

from typing import Literal

from heldout.formats.base import Count, Digest, Format, Text, Word
from heldout.formats.v1.words import Role


class Runtime(Format):
    name: Literal["apptainer", "namespaces"]
    version: Text


class Cpu(Format):
    model: Text
    features: Digest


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
    target: Text
    origin: Literal["node-memory", "host", "private"]
    type: Text
    source: Text
    writable: bool


class Process(Format):
    uids: list[Count]
    namespaces: dict[Word, Count]
    capabilities: Count
    no_new_privileges: bool
    seccomp_filters: Count
    terminal: bool
    core_dumps: bool
    host_descriptors: Count
    fixed_addresses: bool = False
    mounts: list[Mount]


class Copies(Format):
    image: Digest
    inputs: dict[Word, Digest]


class Observed(Format):
    runtime: Runtime
    cpu: Cpu | None = None
    runner_uid: Count
    runner_namespaces: dict[Word, Count]
    ciphertext: Digest | None = None
    copies: dict[Role, Copies] = {}
    networks: dict[Role, Network] = {}
    control_answered_node: bool = False
    probes: list[Probe] = []
    processes: dict[Role, list[Process]] = {}
    other_jobs: list[Word] = []
