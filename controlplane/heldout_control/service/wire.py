"""What client and service agree on: the messages that `interface` lacks, and errors as replies."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field

from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import canonical, sha256
from heldout.errors import EvidenceError, HeldoutError, InputError, ReasonError
from heldout.formats.base import (
    Count,
    Digest,
    Format,
    KeyText,
    Positive,
    Reason,
    Text,
    Word,
    printable,
)
from heldout.formats.node import Answer
from heldout.formats.record import Job, Stop
from heldout_control.interface import Bytes, CourierEvent, Deferred, Logged, NotFound, Report

Role = Literal["operator", "evaluator", "courier", "auditor", "provider"]
# A provider's code says so, since `heldout join` must choose its key before it spends the code.
PROVIDER_CODE = "invite_provider_"
Members = Annotated[dict[Word, Bytes], Field(max_length=16)]
PAGE = 500  # the most runs in one reply


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Denied(InputError):
    """The credential or invitation is missing, spent or revoked, or its role may not do this."""


class Problem(Format):
    """The body of every refusal."""

    error: Literal["input", "unknown", "reason", "evidence", "denied", "limit", "unavailable"]
    message: Text
    reason: Reason | None = None

    @classmethod
    def of(cls, error: HeldoutError) -> tuple[int, Self]:
        if isinstance(error, ReasonError):
            return 409, cls(error="reason", message=printable(error.detail), reason=error.code)
        message = printable(str(error))
        if isinstance(error, Denied):
            return 401, cls(error="denied", message=message)
        if isinstance(error, Deferred):
            return 409, cls(error="unavailable", message=message)
        if isinstance(error, NotFound):
            return 404, cls(error="unknown", message=message)
        if isinstance(error, EvidenceError):
            return 422, cls(error="evidence", message=message)
        return 400, cls(error="input", message=message)

    def raised(self) -> HeldoutError:
        if self.reason:
            return ReasonError(self.reason, self.message)
        kinds = {
            "denied": Denied,
            "unknown": NotFound,
            "evidence": EvidenceError,
            "unavailable": Deferred,
        }
        return kinds.get(self.error, InputError)(self.message)


class Body(Format):
    """A request's. FastAPI warns of one that is built late."""

    model_config = ConfigDict(defer_build=False)


class ConsoleLink(Format):
    code: str = Field(pattern=r"^[0-9a-f]{40}$")


class Cosignature(Body):
    size: Count  # of the checkpoint
    line: str = Field(pattern=r"^— [!-*,-~]{1,200} [A-Za-z0-9+/]{102}==\n$")


class SignIn(Body):
    """The caller makes their own token and sends its digest, so a lost reply loses nothing.

    A provider gives their provider's key as `evaluator`.
    """

    code: Annotated[str, Field(pattern=r"^[!-~]{1,200}$")]
    token_digest: Digest
    evaluator: KeyText
    broker: KeyText
    evaluator_signature: Bytes
    broker_signature: Bytes

    @classmethod
    def signed(cls, code: str, token: str, evaluator: PrivateKey, broker: PrivateKey) -> Self:
        digest, first, second = sha256(token.encode()), evaluator.public.text, broker.public.text
        claim = _claim(code, digest, first, second)
        return cls(
            code=code,
            token_digest=digest,
            evaluator=first,
            broker=second,
            evaluator_signature=evaluator.sign(claim),
            broker_signature=broker.sign(claim),
        )

    def proves_both_keys(self) -> bool:
        claim = _claim(self.code, self.token_digest, self.evaluator, self.broker)
        signed = {self.evaluator: self.evaluator_signature, self.broker: self.broker_signature}
        return len(signed) == 2 and all(
            PublicKey.from_text(key).verifies(signature, claim) for key, signature in signed.items()
        )


def _claim(*parts: str) -> bytes:
    return canonical(["heldout sign-in v1", *parts])


class Welcome(Format):
    name: Word
    role: Role
    expires: Count  # Unix time


class Health(Format):
    status: Literal["ok"] = "ok"


class Envelope(Body):
    envelope: Bytes


class Registration(Envelope):
    data_key: Bytes | None


class Admitted(Format):
    run: Positive


class BrokerAnswer(Body):
    statement: Bytes
    since: Count


class Answered(Format):
    logged: Logged | None


class KeyGift(Body):
    release: Bytes
    wrapped_key: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]{1,4096}$")]


class Claim(Body):
    token: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]


class Note(Body):
    kind: CourierEvent
    documents: Members = {}
    job: Job | None = None
    stop: Stop | None = None


class Taken(Format):
    taken: bool


class RunReport(Format):
    run: Positive
    report: Report


class Reports(Body):
    reports: list[RunReport]


class KeyAsk(Body):
    members: Members


class KeyReply(Format):
    answer: Answer | None


class Closing(Body):
    from_node: Members
    job: Job | None
    stop: Stop | None = None
    results: Digest | None = None


class Approval(Body):
    approved: bool
