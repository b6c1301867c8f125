"""One run's course: which step is due, what the scheduler says of its job, and its deadlines."""

import math
from contextlib import suppress

from heldout import slurm, spool
from heldout.encoding import sha256
from heldout.formats.base import printable
from heldout.formats.record import Job, Member
from heldout_control.courier.collect import close
from heldout_control.courier.key_exchange import KeyExchange
from heldout_control.courier.retry import Backoff, SiteUnavailable
from heldout_control.courier.run_context import RunContext, job_seconds
from heldout_control.courier.staging import Missing
from heldout_control.courier.submission import Submission
from heldout_control.interface import AWAITS_BROKER, Deferred, Report
from heldout_control.scheduler.base import Ending, Rejected, Status

GRACE_SECONDS = 600  # for a job to end once it is overdue or cancelled, or a site to come back
_CANCEL_AGAIN_SECONDS = 30


class RunDriver:
    def __init__(self, context: RunContext, backoff: Backoff) -> None:
        self.context, self._backoff = context, backoff
        self._plane, self._watch = context.shared.plane, context.shared.watch
        self._submission, self._key_exchange = Submission(context), KeyExchange(context)
        self._status: Status | None = None
        self._site_gone = False  # its trouble has outlasted the grace
        self._outstayed = False  # this courier itself has watched the job for longer than its limit
        self._awaits_broker = False  # as seen in this step
        self._cancelled_at = -math.inf
        self._present: set[str] = set()
        self._ended: Job | None = None
        self.recorded = False

    @property
    def claimed(self) -> bool:
        """Whether there may be a job. A restored ledger may have lost the claim."""
        return "submitting" in self.context.run or self._restored

    @property
    def _restored(self) -> bool:
        stop = self.context.run.stop
        return bool(stop and stop.reason == "ledger-restored")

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
        return Member.RECEIPT in self._present and not self._ended

    def step(self, its_turn: bool) -> None:
        context, unsent = self.context, self._unsent
        if not unsent:
            self._see()
        # A deadline needs a step in which the scheduler was asked, which no pause may hide.
        if self._backoff.waiting and not (self._site_gone and self._watch.asked):
            return
        self._site_gone = self._awaits_broker = False
        try:
            if unsent:
                self._submission.step(its_turn)
            else:
                self._follow()
        except (Missing, Deferred) as error:
            self.failed(str(error))
        except SiteUnavailable as error:
            also = f"{AWAITS_BROKER}, and " if self._awaits_broker else ""
            context.say(f"{also}waiting for the site: {error}")
            if str(error) != self._watch.trouble:  # the watch has a pause of its own
                self._backoff.failed()
            # A courier that comes back before the site does must not end every overdue run.
            self._site_gone = context.waited("site", GRACE_SECONDS) and not unsent
            if self._site_gone:
                self._keep_deadlines()
        else:
            self._backoff.clear()
            context.stop_waiting("site")
            # Once the job has ended only the record is left, and the plane may take its time.
            if self._status and not (self._ended or self.recorded):
                self._keep_deadlines()

    def failed(self, words: str) -> None:
        self._backoff.failed()
        self.context.say(words)

    def tidy(self) -> None:
        """Once the run has a record. Blobs stay for the next run."""
        with suppress(SiteUnavailable):
            self.context.run_folder.remove()

    def _see(self) -> None:
        """Only an answer that is newer than our view of the run says that its job is absent."""
        context, run = self.context, self.context.run
        if "started" in run:
            self._outstayed = context.waited("job", job_seconds(context.plan) + GRACE_SECONDS)
        if self._watch.trouble:
            context.stop_waiting("submit")
        if not self._watch.fresh:
            return
        self._status = self._watch.statuses.get(self.context.plan.nonce)
        if not self._status and run.job:
            self._lose_sight(run.job)

    def _lose_sight(self, job: Job) -> None:
        if not self._ended:
            end = self._watch.recall(job, self.context.plan.nonce) or Ending("UNKNOWN", None)
            self._ended = job.model_copy(update={"state": end.state, "exit_code": end.exit_code})

    def _follow(self) -> None:
        context, status = self.context, self._status
        if status and self._watch.fresh:
            self._act_on(status)
        if job := self._ended:
            self._close(job, expect_evidence=bool(job.node) or not status)
            return
        if "started" in context.run:
            self._attend()
        elif status and status.state == "PENDING":
            why = None if status.reason == "None" else status.reason  # Slurm has not looked yet
            context.say(f"job {status.id} is queued" + (f" ({why})" if why else ""), why)
        elif status:
            context.say(f"job {status.id}: starting the containers")
        elif not context.run.job:
            self._look_for_job()
        if self._watch.trouble:
            raise SiteUnavailable(self._watch.trouble)

    def _close(self, job: Job, *, expect_evidence: bool) -> None:
        """A stopped run ends even if the control plane has no room for its sealed results."""
        context = self.context
        try:
            self.recorded = close(context, job, expect_evidence=expect_evidence)
        except OSError:
            # Without a key, the results hold only the logs of the start.
            patience = GRACE_SECONDS if "released" in context.run else 0
            if not (context.run.stop and context.waited("room", patience)):
                raise
            messages = context.run_folder.read(set(Member.FROM_NODE) - {Member.RESULTS})
            self._plane.close(context.run.number, messages, job)
            self.recorded = True

    def _act_on(self, status: Status) -> None:
        run, finished = self.context.run, slurm.is_finished(status.state)
        if run.stop and not finished and status.state != "COMPLETING":
            self._cancel()
        starts = status.state != "PENDING" and "started" not in run
        if self._ended or not (starts or finished or not run.job):
            return
        job = self._watch.describe(status, self.context.plan.nonce)
        # Node and exclusivity stay as they were read while the job ran.
        seen = run.job or job
        if not run.job:
            self._plane.note(run.number, "submitted", job=job)
        if starts and job.node:
            config = self._watch.configuration()
            seen = job.model_copy(update={"config": sha256(config)})
            self._plane.note(run.number, "started", {Member.SCHEDULER_CONFIG: config}, job=seen)
        if finished:
            self._ended = seen.model_copy(update={"state": job.state, "exit_code": job.exit_code})

    def _cancel(self) -> None:
        if self.context.now >= self._cancelled_at + _CANCEL_AGAIN_SECONDS:
            with suppress(SiteUnavailable):
                self._watch.cancel(self.context.plan.nonce)
                self._cancelled_at = self.context.now

    def _look_for_job(self) -> None:
        """After a crash the job is looked for by its nonce, and never submitted again."""
        context, error = self.context, self._submission.error
        context.say("looking for the job")
        if not self._watch.fresh:
            return
        overdue = context.waited("submit", context.shared.site.submit_seconds)
        if overdue or isinstance(error, Rejected) or self._restored:
            ran = Member.PROLOG in context.run_folder.sizes()
            self._cancel()
            context.stop("job-lost" if ran else "submit-failed", str(error or ""))
            self.recorded = close(context, None, expect_evidence=False)

    def _attend(self) -> None:
        """This needs no scheduler, so a job gets its key while the controller is down."""
        run, self._present = self.context.run, set(self.context.run_folder.sizes())
        stage = "evaluating" if "released" in run else "starting the containers"
        if Member.RUN in self._present or Member.RECEIPT in self._present:
            stage = "wiping"
        elif run.stop:
            stage = "stopping"
        else:
            stage = self._key_exchange.step(self._present) or stage
        self._awaits_broker = stage == AWAITS_BROKER
        assert run.job
        traffic = self.context.run_folder.traffic() if spool.TRAFFIC in self._present else None
        doing = printable(f"job {run.job.id}: {stage}")
        self.context.report = Report(doing=doing, wiping=stage == "wiping", traffic=traffic)

    def _keep_deadlines(self) -> None:
        """Act on a deadline that has passed, but only on what the site says in this very step."""
        context, run = self.context, self.context.run
        if not self._watch.asked:
            return
        if run.stop:
            if context.waited("stop", GRACE_SECONDS):
                job = self._ended or run.job
                self.recorded = close(context, job, expect_evidence=False, last_try=True)
        elif started := run.events.get("started"):
            if run.job and context.now > started.time + job_seconds(context.plan) + GRACE_SECONDS:
                self._end_overdue(run.job)
        elif context.past_queue_deadline:
            self._end_unstarted()

    def _end_overdue(self, job: Job) -> None:
        """The scheduler keeps the time limit, so a late clock alone proves nothing of the job."""
        context, status = self.context, self._status if self._watch.fresh else None
        if self._ended:
            if self._watch.fresh:
                context.stop("spool-error", context.report.doing)
        elif status and not slurm.is_finished(status.state):
            if self._outstayed:
                context.stop("job-timeout")
        elif (present := self._look_at_spool()) is not None:
            if Member.RECEIPT in present:
                self._lose_sight(job)  # it ended while the scheduler was away
            elif self._outstayed:
                context.stop("job-timeout")

    def _end_unstarted(self) -> None:
        context = self.context
        if self._watch.fresh and self._status:
            just_started = self._status.state != "PENDING"
        elif (present := self._look_at_spool()) is not None:
            just_started = Member.PROLOG in present
        else:
            return
        if not just_started or context.waited("start", GRACE_SECONDS):
            context.stop("queue-timeout", context.report.doing)

    def _look_at_spool(self) -> set[str] | None:
        """The messages that are there now, or None if the spool does not answer."""
        try:
            return set(self.context.run_folder.sizes())
        except SiteUnavailable:
            return None
