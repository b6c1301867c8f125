"""Stages a run, claims it, and submits its job at most once."""

import secrets

from heldout.formats.record import Member
from heldout_control.courier.retry import SiteUnavailable
from heldout_control.courier.run_context import RunContext, job_seconds
from heldout_control.courier.run_folder import JOB_LOG
from heldout_control.interface import Deferred, waiting_its_turn
from heldout_control.scheduler.base import JobRequest, Rejected


class Submission:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._token = secrets.token_hex(16)
        self._staged = False
        self.in_doubt = False  # we claimed the run, and the reply was lost
        self.deferred = False  # the control plane said "not yet" to our last claim
        self.over = False
        self.error: Rejected | SiteUnavailable | None = None  # the job may exist all the same

    def step(self, its_turn: bool) -> None:
        context, poll = self._context, self._context.shared.poll
        if context.run.stop:
            if "submitting" not in context.run or self._claim():
                context.shared.plane.close(context.run.number, {}, None)
            else:
                self.over = True
        elif context.past_queue_deadline:
            context.stop("queue-timeout", context.report.doing)
        elif poll.trouble:
            raise SiteUnavailable(poll.trouble)
        elif not its_turn:
            context.say(waiting_its_turn(context.shared.site))
        elif poll.may_submit or not self._staged:
            copying = context.shared.staging.under_way(context.plan)
            self._staged = not copying
            context.say(f"copying {copying} to the spool" if copying else "submitting")
            if self._staged and poll.may_submit:
                self._submit()

    def _claim(self) -> bool:
        self.in_doubt, self.deferred = True, False
        try:
            return self._context.shared.plane.claim(self._context.run.number, self._token)
        except Deferred:
            self.in_doubt, self.deferred = False, True
            raise

    def _submit(self) -> None:
        context, plan = self._context, self._context.plan
        context.run_folder.put(
            Member.PLAN, context.envelope
        )  # first, to show that the spool takes files
        ours = self._claim()
        # A claim is also refused to a run that was stopped meanwhile, which the next step closes.
        self.in_doubt, self.over = False, ours
        if not ours:
            return
        sifs = any(blob.kind == "sif" for blob in plan.blobs())
        log = context.run_folder.path / JOB_LOG
        guest = plan.tested.microvm is not None
        request = JobRequest(plan.nonce, job_seconds(plan), plan.resources, log, sifs, guest)
        try:
            context.shared.poll.submit(request)
        except (Rejected, SiteUnavailable) as error:
            self.error = error
