"""Runs a bundle's pinned plan again, as a new run."""

from pathlib import Path

from heldout import spool
from heldout.errors import InputError, ReasonError
from heldout.formats.plan import PUBLIC_INPUT, Plan, SealedInput
from heldout.reasons import explain
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import dataset_checks, named_offer, outbox, plan_version
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control import gate
from heldout_control.interface import NotFound


def submit(home: Home, path: Path, report: Reporter) -> int:
    """Nothing is signed or spent unless every pinned file is still there."""
    home.require_evaluator()
    verdict, checked = bundle_checks.verified(path, home.trust)
    if checked.plan is None:
        raise InputError(f"the gate refused run {verdict.run}, so its plan is unverified. Run one.")
    plan = checked.plan.body
    if plan.shard:
        raise InputError(
            f"run {verdict.run} is one shard of {plan.shard.total}. To repeat the evaluation, "
            "give `heldout run --shards` a new folder."
        )
    if plan.site != home.site.name:
        raise InputError(
            f"run {verdict.run} was planned for site {plan.site}, and this home's is "
            f"{home.site.name}. Run the plan's file here, and then use `heldout compare`."
        )
    dataset_checks.follow(home)
    plan_version.check_readable(home, plan)
    try:
        terms, _ = dataset_checks.checked(home, plan.ciphertext)
    except NotFound:
        if plan.public:
            raise InputError(
                f"run {verdict.run} was made in another home. Run the plan's file here, and then "
                "use `heldout compare`."
            ) from None
        raise InputError(
            f"this home did not seal the dataset {verdict.dataset} (sha256 {plan.ciphertext}). "
            "Use the home that made the run."
        ) from None
    if terms.body.key_holder == "evaluator":
        dataset_checks.check_confirmed(home)
    if plan.offer:
        _check_offer(home, plan, plan.offer)
    for what, digest in _files(plan).items():
        report(f"checking {what}", None)
        if fault := _fault(home, digest):
            raise InputError(
                f"{what} (sha256 {digest}) {fault}. Nothing was spent. If you still have it, "
                "`heldout run` on the plan's file sends it again."
            )
    return outbox.admit(home, plan)


def _check_offer(home: Home, plan: Plan, sealed: SealedInput) -> None:
    """A replay takes one of the offer's runs too, and the provider approves it as a new plan."""
    offer, evaluator = named_offer.registered(home, sealed.terms), home.key("evaluator").public.id
    try:
        gate.check_offer(plan, evaluator, offer.registered, home.trust)
    except ReasonError as error:
        raise InputError(
            f"the gate would refuse this replay ({error.code}): "
            f"{explain(error.code, error.detail)}. Nothing was spent."
        ) from None
    # A joined home cannot tell whether the provider has copied it straight to the spool.
    if not home.joined and (fault := _fault(home, sealed.ciphertext)):
        raise InputError(
            f"the offered model (sha256 {sealed.ciphertext}) {fault}. Nothing was spent. Send it "
            "again with `heldout send X.offer`."
        )


def _files(plan: Plan) -> dict[str, str]:
    found = {"the empty dataset" if plan.public else "the sealed dataset": plan.ciphertext}
    for role, part in plan.parts().items():
        if part.sealed:
            continue
        found[f"the {role}'s image"] = part.image.digest
        found |= {f"the {role}'s input '{name}'": blob.digest for name, blob in part.inputs.items()}
    if kernel := plan.tested.blobs().get("kernel"):
        found["the kernel"] = kernel.digest
    if plan.public and (data := found.pop(f"the harness's input '{PUBLIC_INPUT}'", None)):
        found["the public data"] = data
    return found


def _fault(home: Home, digest: str) -> str | None:
    """A joined home cannot read the spool. There the node finds a change, before any release."""
    if home.joined:
        there = (home.path / "sent" / digest).exists() or home.view.blobs.held(digest).whole
        return None if there else "is no longer at the control plane"
    if not home.view.blobs.held(digest).whole:
        return "is no longer in the site's spool"
    path = spool.blob(home.link.spool, digest)
    if home.link.transport.digest(path) != digest:
        home.link.transport.remove(path)
        return "was changed in the site's spool, and has been removed"
    return None
