"""One run's course: which step is due, what the scheduler says of its job, and its deadlines."""

import math
from contextlib import suppress

from heldout import slurm, spool
from heldout.encoding import sha256
from heldout.formats.base import printable
from heldout.formats.record import Job, Member
from heldout_control.courier.case import Case, job_seconds
from heldout_control.courier.closing import close
from heldout_control.courier.keying import Keying
from heldout_control.courier.staging import Missing
from heldout_control.courier.submission import Submission
from heldout_control.courier.trouble import Backoff, SiteTrouble
from heldout_control.interface import Report
from heldout_control.scheduler import Ending, Rejected, Status

GRACE_SECONDS = 600  # for a job to end once it is overdue or cancelled, or a site to come back
_CANCEL_AGAIN_SECONDS = 30


class Errand:
    def __init__(self, case: Case, backoff: Backoff) -> None:
        self.case, self._backoff = case, backoff
        self._plane, self._watch = case.means.plane, case.means.watch
        self._submission, self._keying = Submission(case), Keying(case)
        self._status: Status | None = None
        self._unseen_at: int | None = None
        self._unseen_seconds = 0
        self._cancelled_at = -math.inf
        self._present: set[str] = set()
        self._ended: Job | None = None
        self.recorded = False

    @property
    def claimed(self) -> bool:
        """Whether there may be a job. A restored ledger may have lost the claim."""
        return "submitting" in self.case.run or self._restored

    @property
    def _restored(self) -> bool:
        stop = self.case.run.stop
        return bool(stop and stop.reason == "ledger-restored")

    @property
    def _unsent(self) -> bool:
        in_doubt = self._submission.in_doubt and "submitted" not in self.case.run
        return not self._submission.over and (in_doubt or not self.claimed)

    @property
    def wants_room(self) -> bool:
        """Whether it is on its way into the scheduler's queue."""
        return self._unsent and not self.case.run.stop and not self._backoff.waiting

    @property
    def about_to_end(self) -> bool:
        return Member.RECEIPT in self._present and not self._ended

    def step(self, its_turn: bool) -> None:
        case, unsent = self.case, self._unsent
        if not unsent:
            self._see()
        if self._backoff.waiting:
            return
        try:
            if unsent:
                self._submission.step(its_turn)
            else:
                self._follow()
        except Missing as error:
            self.failed(str(error))
        except SiteTrouble as error:
            case.say(f"waiting for the site: {error}")
            if str(error) != self._watch.trouble:  # the watch has a pause of its own
                self._backoff.failed()
            # A courier that comes back before the site does must not end every overdue run.
            if case.waited("site", GRACE_SECONDS) and not unsent:
                self._keep_deadlines()
        else:
            self._backoff.clear()
            case.stop_waiting("site")
            # Once the job has ended only the record is left, and the plane may take its time.
            if self._status and not (self._ended or self.recorded):
                self._keep_deadlines()

    def failed(self, words: str) -> None:
        self._backoff.failed()
        self.case.say(words)

    def tidy(self) -> None:
        """Once the run has a record. Blobs stay for the next run."""
        with suppress(SiteTrouble):
            self.case.mailbox.remove()

    def _see(self) -> None:
        """Only an answer that is newer than our view of the run says that its job is absent."""
        run, now = self.case.run, self.case.now
        if self._watch.trouble:
            self._unseen_at = None
        if not self._watch.fresh:
            return
        self._status = self._watch.statuses.get(self.case.plan.nonce)
        if not self._status:
            self._unseen_seconds += max(0, now - (self._unseen_at or now))
            self._unseen_at = now
            if run.job:
                self._lose_sight(run.job)

    def _lose_sight(self, job: Job) -> None:
        if not self._ended:
            end = self._watch.recall(job, self.case.plan.nonce) or Ending("UNKNOWN", None)
            self._ended = job.model_copy(update={"state": end.state, "exit_code": end.exit_code})

    def _follow(self) -> None:
        case, status = self.case, self._status
        if status and self._watch.fresh:
            self._act_on(status)
        if job := self._ended:
            self.recorded = close(case, job, expect_evidence=bool(job.node) or not status)
            return
        if "started" in case.run:
            self._attend()
        elif status and status.state == "PENDING":
            why = None if status.reason == "None" else status.reason  # Slurm has not looked yet
            case.say(f"job {status.id} is queued" + (f" ({why})" if why else ""), why)
        elif status:
            case.say(f"job {status.id}: starting the containers")
        elif not case.run.job:
            self._look_for_job()
        if self._watch.trouble:
            raise SiteTrouble(self._watch.trouble)

    def _act_on(self, status: Status) -> None:
        run, finished = self.case.run, slurm.is_finished(status.state)
        if run.stop and not finished and status.state != "COMPLETING":
            self._cancel()
        starts = status.state != "PENDING" and "started" not in run
        if self._ended or not (starts or finished or not run.job):
            return
        job = self._watch.describe(status, self.case.plan.nonce)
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
        if self.case.now >= self._cancelled_at + _CANCEL_AGAIN_SECONDS:
            with suppress(SiteTrouble):
                self._watch.cancel(self.case.plan.nonce)
                self._cancelled_at = self.case.now

    def _look_for_job(self) -> None:
        """After a crash the job is looked for by its nonce, and never submitted again."""
        case, error = self.case, self._submission.error
        case.say("looking for the job")
        overdue = self._unseen_seconds >= case.means.site.submit_seconds
        if self._watch.fresh and (overdue or isinstance(error, Rejected) or self._restored):
            ran = Member.PROLOG in case.mailbox.sizes()
            self._cancel()
            case.stop("job-lost" if ran else "submit-failed", str(error or ""))
            self.recorded = close(case, None, expect_evidence=False)

    def _attend(self) -> None:
        """This needs no scheduler, so a job gets its key while the controller is down."""
        run, self._present = self.case.run, set(self.case.mailbox.sizes())
        stage = "evaluating" if "released" in run else "starting the containers"
        if Member.RUN in self._present or Member.RECEIPT in self._present:
            stage = "wiping"
        elif run.stop or self._overdue:
            stage = "stopping"
        else:
            stage = self._keying.step(self._present) or stage
        assert run.job
        traffic = self.case.mailbox.traffic() if spool.TRAFFIC in self._present else None
        doing = printable(f"job {run.job.id}: {stage}")
        self.case.report = Report(doing=doing, wiping=stage == "wiping", traffic=traffic)

    @property
    def _overdue(self) -> bool:
        started, limit = self.case.run.events.get("started"), job_seconds(self.case.plan)
        return bool(started and self.case.now > started.time + limit + GRACE_SECONDS)

    def _keep_deadlines(self) -> None:
        case, run, status = self.case, self.case.run, self._status
        if run.stop:
            if case.waited("stop", GRACE_SECONDS):
                job = self._ended or run.job
                self.recorded = close(case, job, expect_evidence=False, last_try=True)
        elif self._overdue and self._ended:
            case.stop("spool-error", case.report.doing)
        elif self._overdue and run.job and self.about_to_end and self._watch.trouble:
            self._lose_sight(run.job)  # it ended while the scheduler was away
        elif self._overdue:
            case.stop("job-timeout")
        elif case.past_queue_deadline and "started" not in run:
            just_started = self._watch.fresh and status and status.state != "PENDING"
            if not just_started or case.waited("start", GRACE_SECONDS):
                case.stop("queue-timeout", case.report.doing)
