"""Drives one run: notes what the site says of it, and carries out what `decisions` decides."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import assert_never

from heldout import slurm, spool
from heldout.encoding import sha256
from heldout.formats.base import printable
from heldout.formats.exchange import EXCHANGES
from heldout.formats.record import Job, Member
from heldout_control.courier import decisions
from heldout_control.courier.collect import close
from heldout_control.courier.decisions import GRACE_SECONDS, Action, Do, Seen, TimeLimits
from heldout_control.courier.key_exchange import KeyExchange
from heldout_control.courier.retry import Backoff, SiteUnavailable
from heldout_control.courier.run_context import RunContext, job_seconds
from heldout_control.courier.staging import Missing
from heldout_control.courier.submission import Submission
from heldout_control.interface import AWAITS, Deferred, Report
from heldout_control.scheduler.base import Ending, Rejected

_CANCEL_AGAIN_SECONDS = 30


class RunDriver:
    """Takes one open run a step further at each call of `step`."""

    def __init__(self, context: RunContext, backoff: Backoff) -> None:
        self.context, self._backoff = context, backoff
        self._plane, self._poll = context.shared.plane, context.shared.poll
        self._submission = Submission(context)
        # In the order in which the job asks.
        self._keys = [KeyExchange(context, EXCHANGES[s.name]) for s in context.plan.sealed[::-1]]
        site = context.shared.site
        limits = TimeLimits(site.queue_seconds, site.submit_seconds, job_seconds(context.plan))
        self._seen = Seen(limits=limits)
        self._cancelled_at = -math.inf
        self._has_receipt = False
        self._stage = ""  # of the job, if it was attended to in this step

    @property
    def recorded(self) -> bool:
        """Whether this driver has had the run recorded."""
        return self._seen.recorded

    @property
    def claimed(self) -> bool:
        """Whether there may be a job. A restored ledger may have lost the claim."""
        return "submitting" in self.context.run or decisions.was_restored(self.context.run)

    @property
    def _unsent(self) -> bool:
        in_doubt = self._submission.in_doubt and "submitted" not in self.context.run
        return not self._submission.over and (in_doubt or not self.claimed)

    @property
    def takes_room(self) -> bool:
        """Whether it counts towards `max_jobs`: it is claimed, or on its way to that."""
        if not self._unsent:
            return not self.recorded
        return not (self.context.run.stop or self._backoff.waiting or self._submission.deferred)

    @property
    def about_to_end(self) -> bool:
        """Whether the job has left its receipt, and the scheduler has yet to say that it ended."""
        return self._has_receipt and not self._seen.ended

    def step(self, its_turn: bool) -> None:
        """Do what can be done for the run now. A job is submitted only if it is `its_turn`."""
        context, run = self.context, self.context.run
        self._observe()
        # A deadline needs a step in which the scheduler was asked, which no pause may hide.
        if self._backoff.waiting and not (self._seen.site == "gone" and self._poll.asked):
            return
        self._seen, self._stage = replace(self._seen, site="answers"), ""
        try:
            for action in decisions.status_actions(run, self._latest()):
                self._do(action)
            action = decisions.next_action(run, self._latest())
            self._do(action, its_turn)
            if self._poll.trouble and action.do not in (Do.SUBMIT, Do.COLLECT):
                raise SiteUnavailable(self._poll.trouble)
        except (Missing, Deferred) as error:
            self.failed(str(error))
            return
        except SiteUnavailable as error:
            self._site_failed(error)
        else:
            self._backoff.clear()
            context.stop_waiting("site")
        self._do(decisions.deadline_action(run, self._latest(), context.now))

    def failed(self, words: str) -> None:
        """Report a failure, and pause before the next try."""
        self._backoff.failed()
        self.context.say(words)

    def tidy(self) -> None:
        """Remove the run's folder from the spool, once it has a record. Blobs stay."""
        with suppress(SiteUnavailable):
            self.context.run_folder.remove()

    def _observe(self) -> None:
        """Take in the scheduler's answer, if it gave one in this step."""
        context, run = self.context, self.context.run
        rejected = isinstance(self._submission.error, Rejected)
        self._seen = replace(self._seen, unsent=self._unsent, rejected=rejected)
        if self._seen.unsent:
            return
        if "started" in run:
            outstayed = context.waited("job", self._seen.limits.job + GRACE_SECONDS)
            self._seen = replace(self._seen, outstayed=outstayed)
        if self._poll.trouble:
            context.stop_waiting("submit")
        # Only an answer that is newer than our view of the run says that its job is absent.
        if self._poll.fresh:
            self._seen = replace(self._seen, status=self._poll.statuses.get(context.plan.nonce))
            if not self._seen.status:
                self._assume_ended()

    def _latest(self) -> Seen:
        """Any call of the scheduler may find it down, so its state is read before each decision."""
        return replace(self._seen, asked=self._poll.asked, fresh=self._poll.fresh)

    def _site_failed(self, error: SiteUnavailable) -> None:
        also = f"{self._stage}, and " if self._stage in AWAITS.values() else ""
        self.context.say(f"{also}waiting for the site: {error}")
        if str(error) != self._poll.trouble:  # the poll has a pause of its own
            self._backoff.failed()
        gone = self.context.waited("site", GRACE_SECONDS) and not self._seen.unsent
        self._seen = replace(self._seen, site="gone" if gone else "fails")

    def _do(self, action: Action, its_turn: bool = False) -> None:
        context = self.context
        if action.do in (Do.LOOK_FOR_JOB, Do.GIVE_UP_ON_JOB):
            context.say("looking for the job")
        if action.after and not context.waited(action.after.cause, action.after.seconds):
            return
        match action.do:
            case Do.NOTHING | Do.LOOK_FOR_JOB:
                pass
            case Do.SUBMIT:
                self._submission.step(its_turn)
            case Do.CANCEL:
                self._cancel()
            case Do.LOG_JOB:
                self._log_job()
            case Do.REPORT_STATUS:
                self._report_status()
            case Do.GIVE_UP_ON_JOB:
                self._give_up_on_job()
            case Do.ATTEND:
                self._attend()
            case Do.COLLECT:
                self._collect()
            case Do.LOOK_AT_SPOOL:
                self._look_at_spool()
            case Do.ASSUME_ENDED:
                self._assume_ended()
            case Do.STOP:
                # The last report says what held the run up, unless the job itself ran on.
                detail = "" if action.reason == "job-timeout" else context.report.doing
                context.stop(action.reason, detail)
            case Do.RECORD_NOW:
                self._close(self._seen.ended or context.run.job, last_try=True)
            case _:
                assert_never(action.do)

    def _cancel(self) -> None:
        if self.context.now >= self._cancelled_at + _CANCEL_AGAIN_SECONDS:
            with suppress(SiteUnavailable):
                self._poll.cancel(self.context.plan.nonce)
                self._cancelled_at = self.context.now

    def _log_job(self) -> None:
        run, status = self.context.run, self._seen.status
        assert status
        job = self._poll.describe(status, self.context.plan.nonce)
        # Node and exclusivity stay as they were read while the job ran.
        logged = run.job or job
        if not run.job:
            self._plane.note(run.number, "submitted", job=job)
        if decisions.newly_started(run, status) and job.node:
            config = self._poll.configuration()
            logged = job.model_copy(update={"config": sha256(config)})
            self._plane.note(run.number, "started", {Member.SCHEDULER_CONFIG: config}, job=logged)
        if slurm.is_finished(status.state):
            self._note_end(logged, Ending(job.state, job.exit_code))

    def _assume_ended(self) -> None:
        if (job := self.context.run.job) and not self._seen.ended:
            end = self._poll.recall(job, self.context.plan.nonce)
            self._note_end(job, end or Ending("UNKNOWN", None))

    def _note_end(self, job: Job, end: Ending) -> None:
        ended = job.model_copy(update={"state": end.state, "exit_code": end.exit_code})
        self._seen = replace(self._seen, ended=ended)

    def _report_status(self) -> None:
        status = self._seen.status
        assert status
        if status.state == "PENDING":
            why = None if status.reason == "None" else status.reason  # Slurm has not looked yet
            self.context.say(f"job {status.id} is queued" + (f" ({why})" if why else ""), why)
        else:
            self.context.say(f"job {status.id}: starting the containers")

    def _give_up_on_job(self) -> None:
        ran = Member.PROLOG in self.context.run_folder.sizes()
        self._cancel()
        self.context.stop("job-lost" if ran else "submit-failed", str(self._submission.error or ""))
        self._close(None)

    def _attend(self) -> None:
        run, present = self.context.run, set(self.context.run_folder.sizes())
        self._has_receipt = Member.RECEIPT in present
        stage = "evaluating" if "released" in run else "starting the containers"
        if Member.RUN in present or self._has_receipt:
            stage = "wiping"
        elif run.stop:
            stage = "stopping"
        else:
            stage = next(filter(None, (key.step(present) for key in self._keys)), stage)
        self._stage = stage
        assert run.job
        traffic = self.context.run_folder.traffic() if spool.TRAFFIC in present else None
        doing = printable(f"job {run.job.id}: {stage}")
        self.context.report = Report(doing=doing, wiping=stage == "wiping", traffic=traffic)

    def _collect(self) -> None:
        """A stopped run ends even if the control plane has no room for its sealed results."""
        context, job = self.context, self._seen.ended
        assert job
        try:
            self._close(job, expect_evidence=bool(job.node) or not self._seen.status)
        except OSError:
            # Without a key, the results hold only the logs of the start.
            seconds = GRACE_SECONDS if "released" in context.run else 0
            if not (context.run.stop and context.waited("room", seconds)):
                raise
            messages = context.run_folder.read(set(Member.FROM_NODE) - {Member.RESULTS})
            self._plane.close(context.run.number, messages, job)
            self._seen = replace(self._seen, recorded=True)

    def _close(
        self, job: Job | None, expect_evidence: bool = False, last_try: bool = False
    ) -> None:
        recorded = close(self.context, job, expect_evidence=expect_evidence, last_try=last_try)
        self._seen = replace(self._seen, recorded=recorded)

    def _look_at_spool(self) -> None:
        try:
            messages = frozenset(self.context.run_folder.sizes())
        except SiteUnavailable:
            return  # a silent spool says nothing of the job
        seen = replace(self._latest(), messages=messages)
        self._do(decisions.deadline_action(self.context.run, seen, self.context.now))
