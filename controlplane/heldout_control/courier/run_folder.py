"""One run's folder in the spool, and whether the messages found there are whole.

A network file system may show a file late or in part. The checks here only decide whether to wait:
broker and recorder verify the signatures.
"""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar

from heldout import bundle, spool, statements
from heldout.encoding import read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.base import Statement
from heldout.formats.node import KeyRequest, Prolog, Receipt, RunStatement, Traffic
from heldout.formats.record import Member
from heldout_control.courier.retry import at_site
from heldout_control.courier.transfers import copy
from heldout_control.interface import Receiver
from heldout_control.transport.base import Transport

JOB_LOG = "job.log"
_PROBE, _PROBE_BYTES = "write-test", 4096  # more than a receipt takes
S = TypeVar("S", bound=Statement)


class RunFolder:
    """One run's folder in the spool. Its methods raise SiteUnavailable if the spool fails."""

    def __init__(self, transport: Transport, path: PurePosixPath) -> None:
        self._transport, self.path = transport, path
        self.had_outage = False  # since the job ended; the node may then deliver late

    def sizes(self) -> dict[str, int]:
        """Return the size of each message that is there, by name."""
        with at_site():
            return self._transport.sizes(self.path)

    def put(self, name: str, data: bytes) -> None:
        with at_site():
            self._transport.put(self.path / name, data)

    def write_fault(self) -> str | None:
        """Try a write, and return why it failed, or None if it worked. This never raises."""
        try:
            self._transport.put(self.path / _PROBE, os.urandom(_PROBE_BYTES))
            self._transport.remove(self.path / _PROBE)
        except OSError as error:
            return error.strerror or str(error)
        return None

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Read those of the named messages that are there and not empty."""
        present = filter(self.sizes().get, names)
        found = {name: self._piece(name, 0, bundle.MAX_MEMBER_BYTES) for name in present}
        return {name: data for name, data in found.items() if data}

    def traffic(self) -> Traffic | None:
        """Read the relay's unsigned counts so far, or None if they do not parse."""
        try:
            return Traffic.parse(read_json(self._piece(spool.TRAFFIC, 0, 1024)))
        except EvidenceError:
            return None

    def fetch_results(self, receiver: Receiver, only: str | None) -> str | None:
        """Send the sealed results to `receiver`, and return their digest, or None if none went.

        With `only`, results of any other digest are not sent.
        """
        size = self.sizes().get(Member.RESULTS, 0)
        if not 0 < size <= bundle.MAX_RESULTS_BYTES:
            return None
        with at_site():
            digest = self._transport.digest(self.path / Member.RESULTS)
        if only not in (None, digest):
            return None
        copy(partial(self._piece, Member.RESULTS), size, receiver, digest)
        return digest

    def remove(self) -> None:
        with at_site():
            self._transport.remove(self.path)

    def _piece(self, name: str, offset: int, size: int) -> bytes:
        with at_site():
            return self._transport.read(self.path / name, offset, size)


def lacking_for_key(messages: Mapping[str, bytes], name: str = Member.REQUEST) -> str | None:
    """Name the first message of a key request that is missing or not whole, if any."""
    if not (request := _parsed(KeyRequest, messages, name)):
        return name
    return _lacking_from_prolog(messages, request.prolog)


def lacking_for_record(messages: Mapping[str, bytes]) -> str | None:
    """Name the first message of an ended job that is missing or not whole, if any.

    The receipt leads to the rest. The sealed results are not looked at.
    """
    if not (receipt := _parsed(Receipt, messages, Member.RECEIPT)):
        return Member.RECEIPT
    named = {Member.RUN: receipt.run}
    if run := _parsed(RunStatement, messages, Member.RUN):
        named |= {Member.REQUEST: run.request, Member.START_LOG: run.start_log}
        named[Member.MODEL_REQUEST] = run.model_request
    return _lacking_from_prolog(messages, receipt.prolog) or _differing(messages, named)


def has_receipt(messages: Mapping[str, bytes]) -> bool:
    """Whether the messages hold a wipe receipt that parses."""
    return _parsed(Receipt, messages, Member.RECEIPT) is not None


def signed_results(messages: Mapping[str, bytes]) -> str | None:
    """Return the digest that the run statement gives for the sealed results, if any."""
    run = _parsed(RunStatement, messages, Member.RUN)
    return run.results if run else None


def _lacking_from_prolog(messages: Mapping[str, bytes], digest: str) -> str | None:
    if not (prolog := _parsed(Prolog, messages, Member.PROLOG)):
        return Member.PROLOG
    named = {Member.CERTIFICATE: prolog.certificate, Member.POLICY: prolog.policy}
    return _differing(messages, {Member.PROLOG: digest, **named})


def _differing(messages: Mapping[str, bytes], named: Mapping[str, str | None]) -> str | None:
    return next((n for n, d in named.items() if d and sha256(messages.get(n, b"")) != d), None)


def _parsed(kind: type[S], messages: Mapping[str, bytes], name: str) -> S | None:
    try:
        return statements.unverified(kind, messages.get(name, b""))
    except EvidenceError:
        return None
