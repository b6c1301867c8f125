"""A control plane across the network, which behaves as the one in this process does."""

import io
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from heldout import bundle, files
from heldout.crypto.keys import PrivateKey
from heldout.formats.node import Answer
from heldout.formats.record import Job, Member, Stop, Summary
from heldout_control.client.connection import Connection
from heldout_control.interface import (
    Consistency,
    CourierEvent,
    DatasetView,
    Held,
    KeyCase,
    Logged,
    Offer,
    Receiver,
    Report,
    RunStatus,
    SignedNote,
    SiteView,
    Work,
)
from heldout_control.service import wire
from heldout_control.service.wire import Denied
from heldout_control.storage.file_store import PIECE

__all__ = [
    "Connection",
    "Denied",
    "RemoteCourier",
    "RemoteView",
    "RemoteWitness",
    "SignedIn",
    "sign_in",
]

_MAX_BUNDLE_BYTES = bundle.MAX_RESULTS_BYTES + bundle.MAX_MEMBERS * bundle.MAX_MEMBER_BYTES
_MAX_EXPORT_BYTES = 64 << 30


@dataclass(frozen=True)
class SignedIn:
    token: str = field(repr=False)
    role: wire.Role
    name: str
    expires: int  # Unix time


def sign_in(
    connection: Connection, code: str, evaluator: PrivateKey, broker: PrivateKey
) -> SignedIn:
    """The code may be used again by the holder of these keys, and by nobody else."""
    if not re.fullmatch("[!-~]{1,200}", code := code.strip()):
        raise Denied("that is not an invitation code. Copy it again, whole.")
    token = f"heldout_{secrets.token_hex(32)}"
    request = wire.SignIn.signed(code, token, evaluator, broker)

    def attempt() -> SignedIn:
        welcome = connection.ask(wire.Welcome, "POST", "/sign-in", request)
        return SignedIn(token, welcome.role, welcome.name, welcome.expires)

    with suppress(OSError):  # it may be only the reply that was lost
        return attempt()
    return attempt()


def _segment(digest: str) -> str:
    """Other text could change the path, so the service gets a stand-in to refuse."""
    return digest if re.fullmatch("[0-9a-f]{64}", digest) else "-"


class _Receiver:
    def __init__(self, connection: Connection, folder: str) -> None:
        self._to, self._folder = connection, folder

    def held(self, digest: str) -> Held:
        return self._to.ask(Held, "GET", f"{self._folder}/{_segment(digest)}")

    def append(self, digest: str, offset: int, piece: bytes) -> None:
        for start in range(0, len(piece) or 1, PIECE):
            part, where = piece[start : start + PIECE], {"offset": offset + start}
            self._to.send("PUT", f"{self._folder}/{_segment(digest)}", part, where)

    def commit(self, digest: str) -> None:
        # The service hashes the whole file before it answers.
        self._to.send("POST", f"{self._folder}/{_segment(digest)}/commit", patience=3600)


class RemoteView:
    """An `EvaluatorPlane`."""

    def __init__(self, connection: Connection) -> None:
        self._to = connection
        self.blobs: Receiver = _Receiver(connection, "/blobs")

    def site_view(self) -> SiteView:
        view = self._to.ask(SiteView, "GET", "/site", versions=1)
        # A service that states none is of the first release.
        site = view.site.model_copy(update={"plan_versions": view.site.plan_versions or [1]})
        return view.model_copy(update={"site": site})

    def register(self, envelope: bytes, data_key: bytes | None) -> DatasetView:
        body = wire.Registration(envelope=envelope, data_key=data_key)
        return self._to.ask(DatasetView, "POST", "/datasets", body)

    def dataset(self, ciphertext: str) -> DatasetView:
        return self._to.ask(DatasetView, "GET", f"/datasets/{_segment(ciphertext)}")

    def datasets(self) -> list[DatasetView]:
        return self._to.ask(list[DatasetView], "GET", "/datasets", versions=1)

    def offer_named(self, terms: str) -> DatasetView:
        return self._to.ask(DatasetView, "GET", f"/offers/{_segment(terms)}")

    def plan(self, number: int) -> bytes:
        return self._to.ask(wire.Envelope, "GET", f"/runs/{number}/plan").envelope

    def approve(self, number: int, approved: bool) -> RunStatus:
        body = wire.Approval(approved=approved)
        return self._to.ask(RunStatus, "POST", f"/runs/{number}/approval", body)

    def revoke(self, ciphertext: str) -> DatasetView:
        return self._to.ask(DatasetView, "POST", f"/datasets/{_segment(ciphertext)}/revoke")

    def resume(self, ciphertext: str, envelope: bytes) -> DatasetView:
        body = wire.Envelope(envelope=envelope)
        return self._to.ask(DatasetView, "POST", f"/datasets/{_segment(ciphertext)}/resume", body)

    def admit(self, envelope: bytes) -> int:
        return self._to.ask(wire.Admitted, "POST", "/runs", wire.Envelope(envelope=envelope)).run

    def status(self, number: int) -> RunStatus:
        return self._to.ask(RunStatus, "GET", f"/runs/{number}", versions=1)

    def runs(self, before: int | None = None, limit: int = 50) -> list[RunStatus]:
        found: list[RunStatus] = []
        while (wanted := min(limit - len(found), wire.PAGE)) > 0:
            query = {"limit": wanted} | ({"before": before} if before else {})
            page = self._to.ask(list[RunStatus], "GET", "/runs", None, versions=1, **query)
            found += page
            if len(page) < wanted:
                break
            before = page[-1].run
        return found

    def cancel(self, number: int) -> RunStatus:
        return self._to.ask(RunStatus, "POST", f"/runs/{number}/cancel")

    def write_bundle(self, number: int, path: Path) -> None:
        with files.replacing(path) as file:
            self._to.send(
                "GET", f"/runs/{number}/bundle", write=file.write, limit=_MAX_BUNDLE_BYTES
            )

    def write_ledger(self, ciphertext: str | None, path: Path, *, head: bool = False) -> None:
        one = "" if ciphertext is None else f"/{_segment(ciphertext)}"
        with files.replacing(path) as file:
            self._to.send(
                "GET",
                f"/ledger/export{one}",
                query={"head": int(head)},
                write=file.write,
                limit=_MAX_EXPORT_BYTES,
            )

    def consistency(self, since: int) -> Consistency:
        return self._to.ask(Consistency, "GET", "/ledger/consistency", since=since)

    def cosigned(self, covering: int) -> bytes:
        return self._to.ask(SignedNote, "GET", "/ledger/cosigned", covering=covering).checkpoint

    def key_cases(self) -> list[KeyCase]:
        return self._to.ask(list[KeyCase], "GET", "/broker/cases")

    def log_answer(self, statement: bytes, since: int) -> Logged | None:
        body = wire.BrokerAnswer(statement=statement, since=since)
        return self._to.ask(wire.Answered, "POST", "/broker/answers", body).logged

    def give_key(self, release: bytes, wrapped_key: str) -> None:
        body = wire.KeyGift(release=release, wrapped_key=wrapped_key)
        self._to.send("POST", "/broker/keys", body)


class RemoteWitness:
    def __init__(self, connection: Connection) -> None:
        self._to = connection

    def offer(self, since: int) -> Offer:
        return self._to.ask(Offer, "GET", "/ledger/offer", since=since)

    def checkpoint(self, size: int) -> bytes:
        return self._to.ask(SignedNote, "GET", "/ledger/checkpoint", size=size).checkpoint

    def cosign(self, size: int, line: bytes) -> None:
        body = wire.Cosignature(size=size, line=line.decode())
        self._to.send("POST", "/ledger/cosignatures", body)


class RemoteCourier:
    """A `CourierPlane`."""

    def __init__(self, connection: Connection) -> None:
        self._to = connection
        self.results: Receiver = _Receiver(connection, "/courier/results")

    def work(self, only: int | None = None) -> Work:
        return self._to.ask(Work, "GET", "/courier/work", None, **({"only": only} if only else {}))

    def plan(self, number: int) -> bytes:
        return self._to.ask(wire.Envelope, "GET", f"/courier/runs/{number}/plan").envelope

    def read_blob(self, digest: str, offset: int, size: int) -> bytes:
        piece, query = io.BytesIO(), {"offset": offset, "size": min(size, PIECE)}
        path = f"/courier/blobs/{_segment(digest)}"
        self._to.send("GET", path, None, query, piece.write, limit=query["size"])
        return piece.getvalue()

    def claim(self, number: int, token: str) -> bool:
        body = wire.Claim(token=token)
        return self._to.ask(wire.Taken, "POST", f"/courier/runs/{number}/claim", body).taken

    def note(
        self,
        number: int,
        kind: CourierEvent,
        documents: Mapping[str, bytes] = {},
        *,
        job: Job | None = None,
        stop: Stop | None = None,
    ) -> bool:
        body = wire.Note(kind=kind, documents=dict(documents), job=job, stop=stop)
        return self._to.ask(wire.Taken, "POST", f"/courier/runs/{number}/events", body).taken

    def report(self, reports: Mapping[int, Report]) -> None:
        rows = [wire.RunReport(run=number, report=report) for number, report in reports.items()]
        self._to.send("POST", "/courier/reports", wire.Reports(reports=rows))

    def request_key(self, number: int, members: Mapping[str, bytes]) -> Answer | None:
        wanted = (*Member.FOR_KEY, Member.MODEL_REQUEST)
        body = wire.KeyAsk(members={n: members[n] for n in wanted if n in members})
        return self._to.ask(wire.KeyReply, "POST", f"/courier/runs/{number}/key", body).answer

    def close(
        self,
        number: int,
        from_node: Mapping[str, bytes],
        job: Job | None,
        stop: Stop | None = None,
        results: str | None = None,
    ) -> Summary:
        body = wire.Closing(from_node=dict(from_node), job=job, stop=stop, results=results)
        return self._to.ask(Summary, "POST", f"/courier/runs/{number}/close", body)
