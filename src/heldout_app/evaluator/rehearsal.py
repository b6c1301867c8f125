"""A whole run on sample data, in a throw-away home, so that nothing is spent or recorded."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from heldout import bundle, files
from heldout.config import planfile
from heldout.errors import InputError
from heldout.formats.plan import Allowance
from heldout.formats.record import Member
from heldout_app import output_paths
from heldout_app.evaluator import pin_plan, plaintext_guard, run_plan, sealing
from heldout_app.home import home
from heldout_app.progress import Reporter, silent
from heldout_app.provider import trial_offer


@dataclass(frozen=True)
class Rehearsal:
    result: run_plan.RunResult
    logs: dict[str, str]
    artifacts: list[str]
    without_gpus: bool
    offered: bool


def rehearse(plan: Path, sample: Path | None, keep: Path | None, report: Reporter) -> Rehearsal:
    typed = planfile.read(plan)
    pin_plan.keep_secrets_out(home.default_path(), typed, plan.parent)
    trial = None
    for offer in typed.offers():
        trial = trial_offer.read(home.default_path(), plan.parent / offer)
    if typed.sealed and not sample:
        raise InputError("the plan's data is sealed. Give --data a few made-up items.")
    if sample and not typed.sealed:
        raise InputError("the plan has no sealed data for a sample to replace. Leave out --data.")
    if sample and typed.sealed:
        plaintext_guard.refuse_as_sample(home.default_path(), sample, plan.parent / typed.sealed)
    if sample and sample.suffix == ".sealed":
        raise InputError(f"{sample} is sealed. Give --data a few made-up items, unsealed.")
    if keep:
        output_paths.check_folder_output(keep)
    # Not /tmp, which is often too small for a copy of the weights.
    with tempfile.TemporaryDirectory(prefix="heldout-rehearsal-", dir="/var/tmp") as name:
        scratch = Path(name)
        home.create(scratch / "home")
        stage = home.Home(scratch / "home")
        changes: dict[str, object] = {
            "resources": typed.resources.model_copy(update={"gpus": 0, "memory": None})
        }
        if sample:
            sealed = scratch / f"{sample.name or 'sample'}.sealed"
            sealing.seal(stage, sample, sealed, report, allow=get_args(Allowance))
            changes["dataset"] = planfile.Dataset(sealed=str(sealed))
        made = scratch / "trial.offer"
        if trial:
            trial.make(stage, made, report)
        if isinstance(typed.model, planfile.OfferedModel):
            changes["model"] = planfile.OfferedModel(offer=str(made))
        changes["services"] = {
            name: planfile.OfferedService(offer=str(made))
            if isinstance(service, planfile.OfferedService)
            else service.model_copy(update={"gpus": 0})
            for name, service in typed.services.items()
        }
        staged = typed.model_copy(update=changes)
        if trial:
            trial.check(stage, staged, plan.parent, report)
        number = run_plan.submit_typed(stage, staged, plan.parent, report)
        try:
            if trial:
                trial.approve(stage, number)
            result = run_plan.collect(stage, number, scratch / "bundle.zip", report)
        except KeyboardInterrupt:
            stage.view.cancel(number)
            run_plan.collect(stage, number, scratch / "bundle.zip", silent)
            raise
        opened = keep or scratch / "opened"
        read = bundle.read(result.bundle)
        if Member.RESULTS in read.digests:
            run_plan.open_results(stage, result.bundle, opened)
            if trial:  # the start of the model's log is sealed apart, to its provider
                log = opened / "logs" / f"{run_plan.start_logs_part(read)}.log"
                later = log.read_bytes() if log.exists() else b""
                files.write(log, run_plan.start_log(stage, read) + later, 0o600)
        services = map(planfile.container_of, typed.services)
        logs = {
            part: log.read_text(errors="replace")
            for part in ("model", *services, "relay", "harness", "runner")
            if (log := opened / "logs" / f"{part}.log").exists()
        }
        out = opened / "out"
        artifacts = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    return Rehearsal(
        result, logs, artifacts, without_gpus=typed.resources.gpus > 0, offered=bool(trial)
    )
