"""Runs the digits example through a site's own prolog, runner and epilog, and judges that run.

The broker's own conditions decide on the key, and the verifier's own code on the outcome. The
parties are throw-away keys, so that no ledger, home or listed operator key is needed.
"""

import secrets
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from heldout import slurm, spool, statements
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import sha256
from heldout.errors import HeldoutError, ReasonError
from heldout.formats.attestation import NodeTpm
from heldout.formats.base import HIGHEST_LEVEL, SiteKind, printable
from heldout.formats.exchange import DATA_KEY
from heldout.formats.node import Answer, Certificate, Denial, Release
from heldout.formats.plan import Allowance, Limits, Plan, Resources
from heldout.formats.policy import Policy
from heldout.formats.record import Job, Member
from heldout.formats.trust import Trust, TrustedSite
from heldout.reasons import explain
from heldout.statements import S, Signed
from heldout.verdict import chain, gpus
from heldout.verdict.conditions import CONDITIONS, Case
from heldout.verdict.summary import summarise
from heldout_app import demo
from heldout_app.centre.site_check.gather import watch
from heldout_app.centre.site_check.proof import Outcome
from heldout_app.evaluator import artifacts, pin_plan
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control.courier.retry import SiteUnavailable
from heldout_control.courier.run_context import job_seconds
from heldout_control.courier.run_folder import (
    JOB_LOG,
    RunFolder,
    lacking_for_key,
    lacking_for_record,
)
from heldout_control.keys import key_wrap
from heldout_control.scheduler.base import JobRequest, Rejected
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_control.site import Site
from heldout_control.transport.base import SpoolBlobs, Transport

_HARNESS_SECONDS = 60
_ENDING_SECONDS = 30  # for a cancelled job to write its last messages


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What to run, and where."""

    transport: Transport
    site: Site
    policy: Policy
    site_keys: list[TrustedSite]  # empty if the caller's home does not list the site
    allow: Sequence[Allowance]
    gpus: int

    def run(self, seconds: int, report: Reporter) -> Outcome:
        """Make the run, and wait up to `seconds` for it. Its job and messages do not outlive it."""
        level = HIGHEST_LEVEL[self.site.kind]
        try:
            with tempfile.TemporaryDirectory(prefix="heldout-check-") as scratch:
                return _Run(self, Path(scratch), report).carry_out(seconds)
        except (HeldoutError, OSError, Rejected, SiteUnavailable) as error:
            return Outcome(level, "unknown", f"the run could not be made: {error}")


def _stand_in(name: str, kind: SiteKind) -> TrustedSite:
    return TrustedSite(name=name, kind=kind, key=PrivateKey.generate().public.text)


def _any_certifier(kind: type[S], envelope: bytes, keys: Iterable[PublicKey]) -> Signed[S]:
    """Check every signature but the site's, whose key a node does not hold."""
    if issubclass(kind, Certificate | NodeTpm):
        return Signed(statements.unverified(kind, envelope), next(iter(keys)), sha256(envelope))
    return statements.verified(kind, envelope, keys)


class _Run:
    def __init__(self, trial: Trial, scratch: Path, report: Reporter) -> None:
        site = trial.site
        assert site.slurm
        self._trial, self._report, self._level = trial, report, HIGHEST_LEVEL[site.kind]
        self._home = home = self._make_home(scratch / "home")
        sites = trial.site_keys or [_stand_in(site.name, site.kind)]
        self._trust = Trust(version=1, keys=home.trust.keys, sites=sites)
        typed = demo.prepare(home, scratch, report, trial.allow)
        wishes = {
            "limits": Limits(seconds=_HARNESS_SECONDS),
            "resources": Resources(gpus=trial.gpus),
        }
        resolved = pin_plan.resolve(home, typed.model_copy(update=wishes), scratch, report)
        self._sources = resolved.sources
        self._plan: Plan = resolved.plan.model_copy(update={"nonce": secrets.token_hex(16)})
        (terms,) = home.broker.envelopes()
        plan = statements.sign(home.key("evaluator"), self._plan)
        self._ours = {Member.TERMS: terms, Member.PLAN: plan}
        self._spool = PurePosixPath(site.spool)
        self._folder = RunFolder(trial.transport, spool.run_folder(self._spool, self._plan.nonce))
        self._scheduler = SlurmCommands(trial.transport, site.slurm)
        self._refusals: list[ReasonError] = []

    def _make_home(self, path: Path) -> Home:
        """A home in which the plan is pinned. It reaches no site."""
        creation.create(path)
        site = self._trial.site
        changes: dict[str, object] = {"policy": "policy.toml", "plan_versions": site.nodes_read}
        # Without Slurm, images are pinned as folders. From version 2 a node runs those on its own
        # base image, so this host need not be able to build a SIF.
        if max(site.nodes_read) > 1:
            changes["slurm"] = None
        creation.write_toml(path / "site.toml", site.model_copy(update=changes))
        creation.write_toml(path / "policy.toml", self._trial.policy)
        return Home(path)

    def carry_out(self, seconds: int) -> Outcome:
        transport, plan = self._trial.transport, self._plan
        with ExitStack() as undo:
            # The other blobs stay, since real runs share them.
            undo.callback(transport.remove, spool.blob(self._spool, plan.ciphertext))
            undo.callback(self._folder.remove)
            for source in self._sources:
                artifacts.send(SpoolBlobs(transport, self._spool), source, self._report)
            self._folder.put(Member.PLAN, self._ours[Member.PLAN])
            undo.callback(self._end_job)
            log = self._folder.path / JOB_LOG
            request = JobRequest(plan.nonce, job_seconds(plan), plan.resources, log, needs_sif=True)
            self._scheduler.submit(request)
            state = "not listed"
            for status in watch(self._scheduler, plan.nonce, seconds, self._report):
                state = f"{status.state} ({status.reason})"
                if slurm.is_finished(status.state):
                    return self._judge(self._scheduler.describe(status.id, plan.nonce))
                if status.state == "RUNNING":
                    self._answer_request(status.id)
        detail = f"after {seconds} s the run's job was {state}, so it was cancelled"
        return Outcome(self._level, "unknown", detail)

    def _end_job(self) -> None:
        """Cancel the job if it is still there, or it would write to a folder that is gone."""
        nonce = self._plan.nonce
        if Member.RECEIPT not in self._folder.sizes():
            self._scheduler.cancel(nonce)
        if self._scheduler.observe([nonce]):
            for status in watch(self._scheduler, nonce, _ENDING_SECONDS, self._report):
                if slurm.is_finished(status.state):
                    break

    def _evidence(self, from_node: dict[str, bytes]) -> tuple[chain.Evidence, list[str]]:
        """Link the run's statements as broker and verifier do, and list the links that failed."""
        content = from_node | self._ours
        digests = {name: sha256(data) for name, data in content.items()}
        verified = statements.verified if self._trial.site_keys else _any_certifier
        evidence = chain.Evidence(self._trust, content, digests, verified=verified)
        return evidence, list(chain.follow_all(evidence).values())

    def _answer_request(self, job_id: str) -> None:
        if Member.RELEASE in self._ours or Member.DENIAL in self._ours:
            return
        messages = self._folder.read(Member.FOR_KEY)
        if lacking_for_key(messages):
            return
        evidence, faults = self._evidence(messages)
        if faults:
            self._refusals.append(ReasonError("bad-key-request", faults[0]))
        else:
            self._apply_conditions(evidence, self._scheduler.describe(job_id, self._plan.nonce))
        answer = self._answer(evidence)
        self._folder.put(DATA_KEY.answer, answer.encode())

    def _apply_conditions(self, evidence: chain.Evidence, job: Job) -> None:
        """Note each of the broker's conditions that fails, and not only the first."""
        case = Case.of(evidence, job, 1, int(time.time()))
        # The site's list of operators says nothing about the node, and cannot name our key.
        case = replace(case, operators=case.policy.operators)
        for condition in CONDITIONS.values():
            try:
                condition(case)
            except ReasonError as error:
                self._refusals.append(error)

    def _answer(self, evidence: chain.Evidence) -> Answer:
        digests, home = evidence.digests, self._home
        version, request, plan = self._plan.version, digests[Member.REQUEST], digests[Member.PLAN]
        if self._refusals:
            reason = self._refusals[0].code
            denial = Denial(version=version, request=request, plan=plan, reason=reason, detail="")
            statement = self._ours[Member.DENIAL] = statements.sign(home.key("broker"), denial)
            return Answer(statement=statement.decode(), wrapped_key=None)
        terms, now = digests[Member.TERMS], int(time.time())
        key = home.broker.data_key(terms)
        assert key
        wrapped, challenge = key_wrap.wrapped(key, evidence, DATA_KEY)
        release = Release(
            version=version,
            request=request,
            plan=plan,
            terms=terms,
            number=1,
            time=now,
            tpm_challenge=challenge,
        )
        statement = self._ours[Member.RELEASE] = statements.sign(home.key("broker"), release)
        return Answer(statement=statement.decode(), wrapped_key=wrapped)

    def _last_messages(self) -> dict[str, bytes]:
        """Read what the job left. A network file system may show it late."""
        deadline = time.monotonic() + self._trial.site.receipt_seconds
        while True:
            messages = self._folder.read(Member.FROM_NODE)
            if not lacking_for_record(messages) or time.monotonic() > deadline:
                return messages
            time.sleep(0.2)

    def _judge(self, job: Job) -> Outcome:
        evidence, faults = self._evidence(self._last_messages())
        summary = summarise(evidence, job, None)
        where = f"job {job.id} on {job.node}"
        reasons = [(error.code, error.detail) for error in self._refusals]
        if faults and not reasons:
            reasons.append(("evidence-damaged", faults[0]))
        if summary.reason and not reasons:
            reasons.append((summary.reason, summary.detail or self._job_log(evidence)))
        if not reasons and summary.level != self._level:
            reasons.append(("level-too-low", f"it had level {summary.level}"))
        if reasons:
            said = "; ".join(f"{code}: {explain(code, detail)}" for code, detail in reasons)
            return Outcome(self._level, "failed", f"{where}: {said}", bool(evidence.run))
        seen = evidence.observed and gpus.in_words(self._plan, evidence.observed)
        had = f", with {seen}" if seen else ""
        unchecked = "" if self._trial.site_keys else "; the site's signature was not checked"
        if self._trial.policy.operators:
            unchecked += "; the policy's list of operators was not tested"
        return Outcome(self._level, "passed", f"{where} got its key and succeeded{had}{unchecked}")

    def _job_log(self, evidence: chain.Evidence) -> str:
        """The last words of a job or a model that ended early. The data is public."""
        log = self._folder.read([JOB_LOG]).get(JOB_LOG) or evidence.content.get(Member.START_LOG)
        return printable((log or b"")[-300:].decode(errors="replace").strip())
