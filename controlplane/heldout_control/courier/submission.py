"""Stages a run, claims it, and submits its job at most once."""

import secrets

from heldout.formats.record import Member
from heldout_control.courier.retry import SiteTrouble
from heldout_control.courier.run_context import Case, job_seconds
from heldout_control.courier.run_folder import JOB_LOG
from heldout_control.interface import Deferred, waiting_its_turn
from heldout_control.scheduler.base import JobRequest, Rejected


class Submission:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._token = secrets.token_hex(16)
        self._staged = False
        self.in_doubt = False  # we claimed the run, and the reply was lost
        self.deferred = False  # the control plane said "not yet" to our last claim
        self.over = False
        self.error: Rejected | SiteTrouble | None = None  # the job may exist all the same

    def step(self, its_turn: bool) -> None:
        case, watch = self._case, self._case.means.watch
        if case.run.stop:
            if "submitting" not in case.run or self._claim():
                case.means.plane.close(case.run.number, {}, None)
            else:
                self.over = True
        elif case.past_queue_deadline:
            case.stop("queue-timeout", case.report.doing)
        elif watch.trouble:
            raise SiteTrouble(watch.trouble)
        elif not its_turn:
            case.say(waiting_its_turn(case.means.site))
        elif watch.may_submit or not self._staged:
            copying = case.means.staging.under_way(case.plan)
            self._staged = not copying
            case.say(f"copying {copying} to the spool" if copying else "submitting")
            if self._staged and watch.may_submit:
                self._submit()

    def _claim(self) -> bool:
        self.in_doubt, self.deferred = True, False
        try:
            return self._case.means.plane.claim(self._case.run.number, self._token)
        except Deferred:
            self.in_doubt, self.deferred = False, True
            raise

    def _submit(self) -> None:
        case, plan = self._case, self._case.plan
        case.mailbox.put(Member.PLAN, case.envelope)  # first, to show that the spool takes files
        ours = self._claim()
        # A claim is also refused to a run that was stopped meanwhile, which the next step closes.
        self.in_doubt, self.over = False, ours
        if not ours:
            return
        sifs = any(blob.kind == "sif" for blob in plan.blobs())
        log = case.mailbox.path / JOB_LOG
        request = JobRequest(plan.nonce, job_seconds(plan), plan.resources, log, sifs)
        try:
            case.means.watch.submit(request)
        except (Rejected, SiteTrouble) as error:
            self.error = error
