"""What a verified record still does not establish, in plain words."""

from collections.abc import Iterator

from heldout.formats.plan import Plan
from heldout.formats.record import Record
from heldout.verdict import microvm, properties
from heldout.verdict.chain import Evidence
from heldout.verdict.containment import shared_user
from heldout.verdict.ledger_proof import Log
from heldout.verdict.metric_bits import metric_bits
from heldout.verdict.plan_rules import BUILTIN_SETTINGS
from heldout.verdict.programs import is_builtin

_BY_LEVEL = {
    None: "Anything about a node: no site signed anything.",
    "simulated": "SIMULATED: namespaces on one host, with no Slurm, no Apptainer and no centre. "
    "Whoever ran it could read the data and sign any result.",
    "operator": "OPERATOR'S WORD: the centre vouches for nothing. The submitting account holds the "
    "site's key, could read the data, and could sign any result. With no prolog or epilog, the "
    "node's settings and the wipe are the job's own report, and only the scheduler says that it "
    "was alone.",
    "centre": "Root on the node could read the data. The node's state rests on the centre's key, "
    "not on hardware.",
}

_WEIGHTS_READERS = {
    "simulated": "whoever ran the simulator",
    "operator": "the submitting account, or root on the node",
    "centre": "root on the node, or whoever holds the site's key",
}


def not_established(e: Evidence, record: Record) -> Iterator[str]:
    held = properties.held(e)
    on_hardware = e.level == "centre" and "tpm" in held
    yield "Root on the node could read the data." if on_hardware else _BY_LEVEL[e.level]
    if "tpm" in held:
        yield from _of_the_tpm(e, "measured-boot" in held)
    if e.site and e.site.kind == "lab":
        yield "The site is a throw-away lab on one host, not a centre."
    if e.site and e.site.unconfirmed:
        yield "That the site's key is the site's: the trust file has it from the operator."
    if e.terms and e.terms.body.key_holder == "evaluator":
        yield (
            "That the evaluator, who held the data key, used it only as the ledger shows, or that "
            "nobody else held it: that is what their terms say."
        )
    if e.terms and not e.terms.body.data.files:
        yield "That this was the only attempt: anybody can run on public data, in any home."
    else:
        yield "That no other run used this dataset: one bundle shows one run (see `heldout audit`)."
    if record.job and record.job.state == "UNKNOWN":
        yield "How the scheduler saw the job end: it had forgotten the job."
    if e.prolog and not e.receipt:
        yield "That node memory was wiped: there is no receipt."
    if e.receipt and e.receipt.body.run and not e.run:
        yield "How the run ended: the node saw a run statement that this bundle lacks."
    if e.offer and e.model_release:
        yield from _of_weights(e)
    if e.release and e.plan:
        yield from _programs(e.plan.body)
        yield from _on_public_data() if e.plan.body.public else _ways_out(e)
        borrowed = "the kernel and the CPU were"
        if e.observed and e.observed.microvm:
            borrowed = "the CPU beneath the guest was"
            yield from microvm.not_established(e.plan.body, e.observed.microvm)
        yield (
            f"That the result is correct, or would repeat elsewhere: {borrowed} "
            "the host's, and reproduced does not mean correct."
        )


def _of_the_tpm(e: Evidence, measured: bool) -> Iterator[str]:
    if e.site and e.site.kind == "lab":
        yield "That the TPM is hardware: a lab's TPMs are programs, certified by its own root."
    if not properties.is_pinned(e):
        yield (
            "That the TPM is one of the centre's: neither the trust file nor the terms pin "
            "endorsement keys, so `tpm` means some TPM of that maker, which the site's key named."
        )
    yield (
        "That the attestation key lies in that TPM, except on the word of the broker, which "
        "wrapped the key for the two together."
    )
    if measured:
        yield "That nothing changed after boot: the event log ends when the kernel starts."
    else:
        yield "What the node booted: the run lacks the property `measured-boot`."


def _of_weights(e: Evidence) -> Iterator[str]:
    """Who, beside the provider, could have learnt something of an offered model."""
    assert e.plan and e.plan.body.offered
    plan, offered = e.plan.body, e.plan.body.offered
    yield f"That the weights stayed secret from {who_could_read_weights(e)}."
    way_out = "and could pass them on to the evaluator"
    if offered.results == "metrics" and plan.harness.network == "none" and not plan.harness.allow:
        way_out = f"of which the metrics could carry {metric_bits(plan)} bits to the evaluator"
        way_out += ", and the counts of calls and the duration a few more"
    yield (
        f"That the replies told nothing of the weights: the harness could read "
        f"{plan.limits.reply_bytes} bytes of them, {way_out}."
    )
    if offered.log:
        yield "That the model's log told nothing of the weights: the evaluator could read it."
    yield "That the model is what its offer calls it: only the provider knows what was sealed."


def who_could_read_weights(e: Evidence) -> str:
    """Those who could have read an offered model on the node, by the run's level."""
    return _WEIGHTS_READERS[e.level or "simulated"]


def _programs(plan: Plan) -> Iterator[str]:
    if not is_builtin(plan, plan.relay):
        yield _relay(plan)
    if BUILTIN_SETTINGS in plan.harness.env and not is_builtin(plan, plan.harness):
        yield (
            "That the harness is heldout's built-in one: the plan gives it that harness's "
            f"settings in {BUILTIN_SETTINGS}, but its image, command, environment or inputs "
            "were the evaluator's choice."
        )
    if any(part.label for part in plan.containers if not part.sealed):
        yield "That a label is true: the evaluator chose it. Only the digests say what ran."


def _relay(plan: Plan) -> str:
    did = "passed each call to the model and ran the probes" if plan.model else "ran the probes"
    return (
        f"That the relay {did} honestly: its image was the evaluator's choice. Check that image, "
        "and require it with `heldout verify --relay`."
    )


def _on_public_data() -> Iterator[str]:
    yield "That any data was held out: this run's inputs were public."
    yield "That the harness computes its metrics, and does not merely print them."


def operators_word(e: Evidence, record: Record, log: Log) -> Iterator[str]:
    if e.terms and e.terms.body.key_holder == "operator" and e.terms.body.data.files:
        yield "The operator held the data key, and could have used it outside the ledger."
    if not log.witnesses:
        yield "That everybody is shown this same ledger: no trusted witness cosigned it."
    if record.job:
        yield "What the scheduler reported: the job's state, partition and configuration."
    if record.stop:
        yield "Why the run was stopped."
    if e.offer and not (e.model_release or e.model_denial or e.run):
        yield "That the model's key was not released: neither its broker nor the job says so here."
    if e.model_release and not (e.release or e.denial or e.run):
        yield "That the data's key was not released: neither the broker nor the job says so here."
    elif not (e.release or e.denial or e.model_denial or e.run):
        yield "That no key was released: neither the broker nor the job says so here."
    elif e.denial and not e.run and e.terms and e.terms.body.key_holder == "operator":
        yield "That the key was refused, and why: the job's own statement does not say so here."


def _ways_out(e: Evidence) -> Iterator[str]:
    if not (e.plan and e.prolog and e.observed):
        return
    plan, node = e.plan.body, e.prolog.body
    tested = plan.running[0]
    if not plan.model:
        yield "That the program was kept from the answers: it read the data and scored itself."
    yield (
        f"That nothing left the node: the {tested} can influence the metrics (at most "
        f"{metric_bits(plan)} bits), the reason code, the counts of calls during and after the "
        "run, the job's duration and "
        "the padded size of the sealed results."
    )
    # A forged snapshot could take over QEMU, and would then have a container's channels.
    confined = e.observed.microvm and not microvm.is_fork(plan)
    ways = "load, memory and timing" if confined else "load, memory and file locks"
    yield (
        f"That the {tested} sent no signal to somebody on the node: {ways} "
        "can carry data to the submitting account, or to anyone else who is logged in there."
    )
    if e.run and e.run.body.items:
        yield "That the signed count of items, and the list of their metrics, carry no signal."
    if plan.services:
        yield (
            "That a service kept the labels from the model: both could signal through the node's "
            "load, memory and file locks."
        )
    if plan.sandbox:
        yield (
            "That each item had a fresh sandbox: the harness chose when to take one. The runner "
            "checked each, and this record shows the first."
        )
    if plan.resources.gpus:
        yield f"That the GPU's driver kept the {tested} in: it could open its device files."
        yield f"That the {tested} computed on a GPU: it had one, and may have used the CPU."
    if e.receipt and e.receipt.body.quote:
        yield "That the job's duration is hidden: the TPM's two quotes give it in milliseconds."
    if properties.fault("cleared-memory", e):
        yield "That freed RAM or GPU memory was cleared: the receipt covers files and processes."
    else:
        yield "That GPU memory was cleared: `cleared-memory` covers the node's own RAM."
    yield "That the harness scores correctly, or that the model never saw the data elsewhere."
    if plan.harness.network == "node":
        yield "That the harness kept the data on the node: it had the node's network."
    if plan.harness.allow:
        reached = ", ".join(plan.harness.allow)
        yield f"That the harness kept the data on the node: it could reach {reached}."
    if shared_user(e.observed):
        yield "That the parts ran as separate users: they shared one, having no subordinate uids."
    hidden = node.processes_hidden and node.kernel_log_hidden and e.level == "centre"
    if not (hidden or confined):
        yield f"That other users of the host could not read the {tested}'s command line."
    if node.swap:
        yield "That no data reached a disk: the node had active swap."
    if node.core_dumps:
        yield "That no data reached a core dump: the node hands them to a program."
