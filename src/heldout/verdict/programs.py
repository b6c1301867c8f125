"""Names what each container ran: by the evaluator's label, by one digest, and as ours if it is."""

from dataclasses import dataclass

from heldout.encoding import canonical, sha256
from heldout.formats.base import printable
from heldout.formats.plan import PUBLIC_INPUT, Blob, Harness, Part, Plan, Relay
from heldout.verdict.plan_rules import BUILTIN_SETTINGS

BUILTIN = "builtin"  # what an auditor asks for, in place of a digest

# The manifests' digests of heldout_node/relay and heldout_node/harness in each release. A test
# gives the new digest after a change: replace the unreleased one, and never remove a released one.
OUR_CODE: dict[str, dict[str, str]] = {
    "relay": {"520315e0d0f3fd80d7b75fb64d57a0a64a4eba5dd0ce763da8cbbc7250f778ad": "unreleased"},
    "harness": {"c56b9e32581bd04aeefe6d97de108e5c4c4d09b8306a1700c631cbd68b10a09e": "unreleased"},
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
    }
    given = {name: value for name, value in fields.items() if value}
    return sha256(b"heldout program v2\n" + canonical(given))


def is_builtin(plan: Plan, part: Part) -> bool:
    """Whether it is our relay or built-in harness, with nothing that could change what it runs."""
    ours = part.image.manifest in OUR_CODE.get(
        "relay" if isinstance(part, Relay) else part.name, ()
    )
    settings = {BUILTIN_SETTINGS} if isinstance(part, Harness) else set()
    changed = part.command or part.workdir or part.env.keys() - settings
    return ours and not (changed or _own_inputs(plan, part))


def is_only_an_image(plan: Plan, part: Part) -> bool:
    """Whether the plan adds nothing that could change what the image does."""
    return not (part.command or part.workdir or part.env or _own_inputs(plan, part))


def _content(blob: Blob) -> str:
    return blob.manifest or blob.digest


def _own_inputs(plan: Plan, part: Part) -> dict[str, Blob]:
    """Public data reaches the harness as an input, but is no part of it."""
    data = PUBLIC_INPUT if plan.public and isinstance(part, Harness) else None
    return {name: blob for name, blob in part.inputs.items() if name != data}
