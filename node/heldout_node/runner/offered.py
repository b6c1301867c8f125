"""What the runner itself must keep to for a provider, whatever the data's broker answers."""

from heldout.crypto import age
from heldout.errors import ReasonError
from heldout.formats.base import Level
from heldout.formats.observed import Observed
from heldout.formats.plan import Plan, Served
from heldout.verdict import conditions, gpus


def check_confinement(plan: Plan, observed: Observed, level: Level) -> None:
    """Raises ReasonError unless every container is as the plan that the provider accepted has it.

    The evaluator may run the data's broker, so its answer says nothing for the weights.
    """
    if observed.other_jobs:
        raise ReasonError("node-shared")
    conditions.check_containers(plan, observed, level, plan.running)
    if fault := next(gpus.faults(plan, observed), None):
        raise ReasonError("sandbox-mismatch", fault)


def shared_out(
    part: Served, start_log: bytes, logs: dict[str, bytes], *, opened: bool, asked_for_data: bool
) -> tuple[bytes, dict[str, bytes]]:
    """Return the provider's sealed start-up log, and the logs that the evaluator may have.

    Until the data's key is asked for, the model and the runner can speak only of the weights.
    Afterwards the model could speak of both secrets, so the provider gets no more.
    """
    terms = part.offered
    assert terms
    kept = {name: log for name, log in logs.items() if name != part.name}
    if asked_for_data:
        kept |= {part.name: logs.get(part.name, b"")} if terms.log else {}
    elif opened:
        start_log += b"\nheldout: " + logs["runner"]
        kept["runner"] = b"the run ended while the model started; the provider has the log\n"
    return age.encrypt(terms.recipient, start_log) if opened else b"", kept
