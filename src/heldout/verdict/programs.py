"""Names what each container ran: by the evaluator's label, by one digest, and as ours if it is."""

from dataclasses import dataclass

from heldout.encoding import canonical, sha256
from heldout.formats.base import printable
from heldout.formats.plan import PUBLIC_INPUT, Blob, Harness, Part, Plan, Relay
from heldout.verdict.plan_rules import BUILTIN_SETTINGS

BUILTIN = "builtin"  # what an auditor asks for, in place of a digest

# The manifests' digests of heldout_node/relay and heldout_node/harness in each release. A test
# gives the new digest after a change: add it, and never remove a released one.
OUR_CODE: dict[str, dict[str, str]] = {
    "relay": {"4d5c73e861a820f3d8e6654f0f4ccade2cdd81a724b96b9f3109a0c0465f2c09": "0.2.0"},
    "harness": {"79c80a036de0c1d6b1b8a24b7b83adbfb52e0814bdfe161b79237bafce64c178": "0.2.0"},
}
# The manifests' digests of the libraries that the built-in harness may have as inputs. A test gives
# this machine's after a change of their versions. Never remove a released one.
OUR_READERS: dict[str, dict[str, str]] = {
    "parquet": {
        "0f27c9c52282495427245dea80a3417bf61f6fac9fc9dc7cc56f1a39a8c5e422": "arro3 0.9.1, x86_64",
        "309b9a4732986f228aa23edf6e605375041840ad605e8478ab9897c2405a6207": "arro3 0.9.1, aarch64",
    },
    "xlsx": {"fab8a5c197dda7ffda337a58b8521725c28e750798d9a1f8f371d17738ef4050": "openpyxl 3.1.5"},
}


@dataclass(frozen=True)
class Program:
    label: str | None  # the evaluator's word
    digest: str  # of its image, command, working folder, environment and inputs together
    builtin: bool  # heldout's own code, on a base that the evaluator did not choose


def of(plan: Plan) -> dict[str, Program]:
    """Each container's program, by the container's name."""
    return {
        part.name: Program(
            label=printable(part.label) if part.label else None,
            digest=whole_digest(plan, part),
            builtin=is_builtin(plan, part),
        )
        for part in plan.containers
    }


def whole_digest(plan: Plan, part: Part) -> str:
    """One digest of all that makes a container's program what it is."""
    return digest_of(part, _own_inputs(plan, part))


def digest_of(part: Part, inputs: dict[str, Blob]) -> str:
    """What is not set is left out, so that a later field leaves today's digests as they are."""
    fields = {
        "image": _content(part.image),
        "command": part.command,
        "workdir": part.workdir,
        "env": part.env,
        "inputs": {name: _content(blob) for name, blob in inputs.items()},
        "kernel": part.microvm and _content(part.microvm.kernel),
        "snapshot": part.microvm and part.microvm.snapshot,
    }
    given = {name: value for name, value in fields.items() if value}
    return sha256(b"heldout program v2\n" + canonical(given))


def is_builtin(plan: Plan, part: Part) -> bool:
    """Whether it is our relay or built-in harness, with nothing that could change what it runs."""
    ours = part.image.manifest in OUR_CODE.get(
        "relay" if isinstance(part, Relay) else part.name, ()
    )
    settings = {BUILTIN_SETTINGS} if isinstance(part, Harness) else set()
    changed = part.command or part.workdir or part.microvm or part.env.keys() - settings
    readers = OUR_READERS if isinstance(part, Harness) else {}
    inputs = _own_inputs(plan, part).items()
    return ours and not changed and all(b.manifest in readers.get(name, ()) for name, b in inputs)


def is_only_an_image(plan: Plan, part: Part) -> bool:
    """Whether the plan adds nothing that could change what the image does."""
    return not (part.command or part.workdir or part.env or part.microvm or _own_inputs(plan, part))


def _content(blob: Blob) -> str:
    return blob.manifest or blob.digest


def _own_inputs(plan: Plan, part: Part) -> dict[str, Blob]:
    """Public data reaches the harness as an input, but is no part of it."""
    data = PUBLIC_INPUT if plan.public and isinstance(part, Harness) else None
    return {name: blob for name, blob in part.inputs.items() if name != data}
