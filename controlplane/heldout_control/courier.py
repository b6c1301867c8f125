"""The courier: carries one run between control plane, scheduler and spool, until it has a record.

Its journal is the ledger. It keeps nothing else that matters, so another can take over at any step.
"""

import hashlib
import math
import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import PurePosixPath

from heldout import bundle, slurm, spool, statements
from heldout.encoding import sha256
from heldout.errors import ReasonError
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.formats.record import Job, Member, Stop
from heldout_control.filestore import upload
from heldout_control.plane import ControlPlane
from heldout_control.runs import stop_for
from heldout_control.scheduler import JobRequest, Rejected, Scheduler, Status
from heldout_control.state import Run
from heldout_control.transport import Transport

_JOB_LOG = "job.log"
_OVERHEAD_SECONDS = 900  # for the probes, the key, and sealing the results
_SLOWEST_COPY = 20 << 20  # bytes a second
_SUBMIT_SECONDS = 120  # for a submission to show in the queue
_ENDING_SECONDS = 600  # for a job to end once it is overdue or cancelled
_SPOOL_POLL = 0.02


def job_seconds(plan: Plan) -> int:
    """The job's time limit. The runner keeps the plan's own limits, so this is only a backstop."""
    copied = plan.data.size + sum(blob.size for blob in plan.blobs())
    own = plan.model.startup_seconds + plan.limits.seconds
    return own + _OVERHEAD_SECONDS + math.ceil(copied / _SLOWEST_COPY)


class Courier:
    def __init__(
        self,
        plane: ControlPlane,
        scheduler: Scheduler,
        transport: Transport,
        folder: PurePosixPath,
        number: int,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._plane, self._scheduler, self._transport = plane, scheduler, transport
        self._spool, self._number, self._clock = folder, number, clock
        self._envelope = plane.ledger.document(plane.runs.get(number).documents[Member.PLAN])
        self._plan = statements.unverified(Plan, self._envelope)
        self._mailbox = spool.mailbox(folder, self._plan.nonce)
        self._status: Status | None = None
        self._asked = self._news_at = -math.inf
        self._messages: set[str] = set()
        self._ended_at: float | None = None
        self._answered = False

    def follow(self, report: Callable[[str], None]) -> None:
        started = time.monotonic()
        while words := self.step():
            report(words)
            time.sleep(min(0.5, _SPOOL_POLL + (time.monotonic() - started) / 200))

    def step(self) -> str | None:
        """Do what can be done now. Returns the run's state in words, or None once recorded."""
        run = self._plane.runs.get(self._number)
        if "recorded" in run:
            return None
        try:
            return self._advance(run) if "submitting" in run else self._submit(run)
        except OSError as error:
            self._status = None
            self._keep_deadlines()
            time.sleep(min(self._scheduler.poll_seconds, 1))
            return f"waiting for the site: {error}"

    def _submit(self, run: Run) -> str:
        if run.stop:
            self._plane.close(self._number, {}, None)
            return "cancelled"
        try:
            self._transport.put(self._mailbox / Member.PLAN, self._envelope)
        except OSError as error:
            self._give_up("submit-failed", f"cannot write the spool: {error}")
            return "not submitted"
        # Whoever logs this event submits, once. After a crash the job is looked for by its nonce.
        if self._plane.claim(self._number, secrets.token_hex(16)):
            plan = self._plan
            sifs = any(blob.kind == "sif" for blob in plan.blobs())
            request = JobRequest(
                plan.nonce, job_seconds(plan), plan.resources, self._mailbox / _JOB_LOG, sifs
            )
            try:
                self._scheduler.submit(request)
            except (Rejected, FileNotFoundError) as error:
                with suppress(OSError):
                    self._status = self._scheduler.observe([plan.nonce]).get(plan.nonce)
                if self._status is None:
                    self._give_up("submit-failed", str(error))
        return "submitting"

    def _advance(self, run: Run) -> str:
        messages = set(self._transport.sizes(self._mailbox))
        status = self._observe(messages)
        if status is None and "submitted" not in run:
            if self._clock() > run.events["submitting"].time + _SUBMIT_SECONDS:
                self._give_up("submit-failed" if Member.PROLOG not in messages else "job-lost")
            return "looking for the job"
        if status and "submitted" not in run:
            self._plane.note(self._number, "submitted", job=self._describe(status))
            return "submitted"
        if status is None or slurm.is_finished(status.state):
            return self._finish(run, status, messages)
        answered = self._answered and spool.ANSWER in messages
        if status.state != "PENDING" and "started" not in run:
            self._note_start(status)
        elif "started" in run and Member.REQUEST in messages and not (run.stop or answered):
            self._carry_key_request()
        self._keep_deadlines()
        if status.state == "PENDING":
            return f"job {status.id} is queued ({status.reason})"
        stage = "evaluating" if "released" in run else "starting the containers"
        return f"job {status.id}: {'wiping' if Member.RUN in messages else stage}"

    def _observe(self, messages: set[str]) -> Status | None:
        """Ask at the site's rate, and sooner for a moment after news from the node."""
        now, pause = self._clock(), self._scheduler.poll_seconds
        if messages != self._messages:
            self._messages, self._news_at = messages, now
        if Member.PROLOG in messages:
            pause = min(pause, 0.05 + (now - self._news_at) / 2)
        if self._status is None or now - self._asked >= pause:
            self._asked = now
            self._status = self._scheduler.observe([self._plan.nonce]).get(self._plan.nonce)
            if self._status and self._plane.runs.get(self._number).stop:
                with suppress(OSError):
                    self._scheduler.cancel(self._plan.nonce)
        return self._status

    def _describe(self, status: Status) -> Job:
        return self._scheduler.describe(status.id, self._plan.nonce)

    def _note_start(self, status: Status) -> None:
        if (job := self._describe(status)).node:
            config = self._scheduler.configuration()
            job = job.model_copy(update={"config": sha256(config)})
            self._plane.note(self._number, "started", {Member.SCHEDULER_CONFIG: config}, job=job)

    def _carry_key_request(self) -> None:
        try:
            answer = self._plane.request_key(self._number, self._read(Member.FOR_KEY))
        except ReasonError as error:
            self._plane.note(self._number, "stopping", stop=stop_for(error))
            return
        if answer:
            self._transport.put(self._mailbox / spool.ANSWER, answer.encode())
            self._answered = True

    def _keep_deadlines(self) -> None:
        run = self._plane.runs.get(self._number)
        now, events = self._clock(), run.events
        if "stopping" in run:
            if now > events["stopping"].time + _ENDING_SECONDS:
                self._close(run.job, last_try=True)
        elif "started" in run:
            if now > events["started"].time + job_seconds(self._plan) + _ENDING_SECONDS:
                self._plane.note(self._number, "stopping", stop=Stop(reason="job-timeout"))
        elif now > events["admitted"].time + self._plane.site.queue_seconds:
            self._plane.note(self._number, "stopping", stop=Stop(reason="queue-timeout"))

    def _finish(self, run: Run, status: Status | None, messages: set[str]) -> str:
        if status and "started" not in run:
            self._note_start(status)
        seen = self._plane.runs.get(self._number).job
        assert seen  # from the submitted event at least
        self._ended_at = self._ended_at or self._clock()
        patient = self._clock() < self._ended_at + self._plane.site.receipt_seconds
        if Member.RECEIPT not in messages and patient and (seen.node or status is None):
            return "waiting for the wipe receipt"
        # Node and exclusivity stay as they were read while the job ran.
        last = self._describe(status) if status else None
        ending = {"state": last.state if last else "UNKNOWN", "exit_code": last and last.exit_code}
        self._close(seen.model_copy(update=ending))
        return "recording"

    def _close(self, job: Job | None, last_try: bool = False) -> None:
        """A record is final, so only the last try goes without what the spool fails to give."""
        messages: dict[str, bytes] = {}
        results = None
        with suppress(OSError) if last_try else nullcontext():
            small = (name for name in Member.FROM_NODE if name != Member.RESULTS)
            messages = self._read((*small, _JOB_LOG))
            results = self._fetch_results()
        log, stop = messages.pop(_JOB_LOG, b""), None
        if (
            log
            and Member.REQUEST not in messages
            and Member.RUN not in messages
            and job
            and job.state == "FAILED"
        ):
            reason = "runner-died" if Member.PROLOG in messages else "no-node-evidence"
            stop = Stop(reason=reason, detail=printable(log[-500:].decode(errors="replace")))
        self._plane.close(self._number, messages, job, stop, results)
        self._tidy()

    def _give_up(self, reason: str, detail: str = "") -> None:
        with suppress(OSError):
            self._scheduler.cancel(self._plan.nonce)
        self._plane.note(
            self._number, "stopping", stop=Stop(reason=reason, detail=printable(detail))
        )
        self._close(None, last_try=True)

    def _read(self, names: tuple[str, ...]) -> dict[str, bytes]:
        sizes, found = self._transport.sizes(self._mailbox), {}
        for name in filter(sizes.get, names):
            if data := self._transport.read(self._mailbox / name, 0, bundle.MAX_MEMBER_BYTES):
                found[name] = data
        return found

    def _fetch_results(self) -> str | None:
        size = self._transport.sizes(self._mailbox).get(Member.RESULTS, 0)
        if not 0 < size <= bundle.MAX_RESULTS_BYTES:
            return None

        def produce(write: Callable[[bytes], object]) -> None:
            for offset in range(0, size, 1 << 20):
                write(self._transport.read(self._mailbox / Member.RESULTS, offset, 1 << 20))

        digest = hashlib.sha256()
        produce(digest.update)
        upload(self._plane.results, digest.hexdigest(), produce)
        return digest.hexdigest()

    def _tidy(self) -> None:
        """Blobs stay for the next run, unless one of them was found changed."""
        record = self._plane.runs.record(self._plane.runs.get(self._number))
        with suppress(OSError):
            self._transport.remove(self._mailbox)
            if record.summary.reason in ("image-mismatch", "ciphertext-mismatch"):
                for digest in (self._plan.ciphertext, *(b.digest for b in self._plan.blobs())):
                    self._transport.remove(spool.blob(self._spool, digest))
