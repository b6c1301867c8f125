"""What an auditor may require beyond a true record. Each demand adds a check and removes none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from heldout.errors import InputError
from heldout.formats.base import LEVELS, PROPERTIES, Level, Property, Role, SiteKind
from heldout.formats.plan import Blob
from heldout.verdict import programs, properties
from heldout.verdict.chain import Evidence, need, require


@dataclass(frozen=True, kw_only=True)
class Demands:
    """The site policy, images, inputs and the sealed dataset are given by their SHA-256.

    A folder may be given by the digest of its manifest too, and a model or harness by its whole
    digest. `harness` and `relay` may be `"builtin"`.
    """

    level: Level | None = None
    site: str | None = None
    site_kind: SiteKind | None = None
    policy: str | None = None
    model: str | None = None
    model_inputs: Mapping[str, str] = field(default_factory=dict)
    harness: str | None = None
    relay: str | None = None
    dataset: str | None = None
    max_releases: int | None = None
    node_release: str | None = None
    properties: Sequence[Property] = ()

    def __post_init__(self) -> None:
        if not set(self.properties) <= set(PROPERTIES):
            raise InputError(f"properties is a list of any of {', '.join(PROPERTIES)}.")

    def checks(self) -> dict[str, Callable[[Evidence], str]]:
        asked = {name: value for name, value in vars(self).items() if value not in (None, {})}
        found = {name: partial(_property, name) for name in asked.pop("properties")}
        found |= {name: partial(_CHECKS[name], value) for name, value in asked.items()}
        return {f"required-{name.replace('_', '-')}": check for name, check in found.items()}


def _same(what: str, found: object, wanted: object) -> str:
    require(found == wanted, f"{what} is {found}, not {wanted}")
    return f"{what} is {found}"


def _level(wanted: Level, e: Evidence) -> str:
    level = need(e.level, "the prolog's statement")
    require(LEVELS.index(level) >= LEVELS.index(wanted), f"the level is {level}, below {wanted}")
    return f"the level is {level}"


def _property(name: Property, e: Evidence) -> str:
    fault = properties.fault(name, e)
    require(fault is None, f"the run lacks the property {name}: {fault}")
    return f"the run has the property {name}"


def _image(role: Role, wanted: str, e: Evidence) -> str:
    plan = need(e.plan, "the plan").body
    part = need(plan.parts().get(role), f"a {role} in the plan")
    if wanted == programs.BUILTIN:
        require(plan.version > 1, f"a plan of version 1 cannot show that its {role} is heldout's")
        fault = f"the {role} is not heldout's own, unchanged, in any release that this one knows"
        require(programs.is_builtin(plan, part), fault)
        return f"the {role} is heldout's own"
    if wanted == programs.whole_digest(plan, part):
        return f"the whole {role} is {wanted}"
    more = ", ".join(n for n in ("command", "workdir", "env", "inputs") if getattr(part, n))
    pinned = _same(f"the {role}'s image", _digest_like(wanted, part.image), wanted)
    return f"{pinned}; the plan also sets its {more}" if more else pinned


def _inputs(wanted: Mapping[str, str], e: Evidence) -> str:
    inputs = need(need(e.plan, "the plan").body.model, "a model in the plan").inputs
    found = {name: _digest_like(wanted.get(name, ""), blob) for name, blob in inputs.items()}
    return _same("the model's input", found, dict(wanted))


def _digest_like(wanted: str, blob: Blob) -> str:
    """A folder has two digests, and the node checks both. Either may have been pinned."""
    return wanted if wanted == blob.manifest else blob.digest


def _dataset(wanted: str, e: Evidence) -> str:
    """Never met by a run on public data, whose signer could give a sealed file as that data."""
    terms = need(e.terms, "the terms").body
    require(terms.data.files, "the run was on public data")
    return _same("the dataset", terms.ciphertext, wanted)


def _releases(most: int, e: Evidence) -> str:
    number = need(e.release, "a key release").body.number
    require(number <= most, f"this was release {number} of the dataset's key, past {most}")
    return f"this was release {number}; only the ledger shows any later ones"


_CHECKS: dict[str, Callable[..., str]] = {
    "level": _level,
    "site": lambda name, e: _same("the site", need(e.site, "a site").name, name),
    "site_kind": lambda kind, e: _same("the site's kind", need(e.site, "a site").kind, kind),
    "policy": lambda d, e: _same("the site policy", need(e.prolog, "a node").body.policy, d),
    "node_release": lambda d, e: _same("the node's release", need(e.prolog, "a node").body.code, d),
    "model": partial(_image, "model"),
    "model_inputs": _inputs,
    "harness": partial(_image, "harness"),
    "relay": partial(_image, "relay"),
    "dataset": _dataset,
    "max_releases": _releases,
}
