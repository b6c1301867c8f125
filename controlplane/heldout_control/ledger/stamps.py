"""Has the ledger's checkpoints stamped by the time authorities that its trust file has URLs for.

No run waits for this: an authority that is down only makes a later stamp.
"""

import threading
import time
from base64 import b64decode

from heldout.errors import EvidenceError
from heldout.formats.record import Member
from heldout.formats.trust import TimeAuthority
from heldout_control import logs
from heldout_control.ledger.log import Ledger
from heldout_control.site import CurrentTrust

_TABLE = """CREATE TABLE IF NOT EXISTS stamps (
    size INTEGER, authority TEXT, reply BLOB NOT NULL, PRIMARY KEY (size, authority)
) WITHOUT ROWID"""
_LACKING = """SELECT DISTINCT size FROM stamps
    WHERE size NOT IN (SELECT size FROM stamps WHERE authority = ?) ORDER BY size DESC LIMIT 10"""
_LATEST_RECORD = """SELECT position + 1 FROM events
    WHERE kind IN ('recorded', 'model-recorded') ORDER BY position DESC LIMIT 1"""
_HEADERS = {"Content-Type": "application/timestamp-query", "Accept-Encoding": "identity"}
_SECONDS = 5  # for one request
_PAUSE_SECONDS = 30  # after one that failed


class Stamps:
    def __init__(self, ledger: Ledger, trust: CurrentTrust) -> None:
        self._ledger, self._db, self._trust = ledger, ledger.db, trust
        self._db.rows(_TABLE)
        self._asking = threading.Lock()
        self._down_until: dict[str, float] = {}

    def catch_up(self) -> None:
        """Have each authority stamp the latest record, and what only the others have stamped."""
        authorities = [each for each in self._trust().time_authorities if each.url]
        if not (authorities and self._asking.acquire(timeout=_SECONDS)):
            return
        try:
            latest = self._db.one(_LATEST_RECORD)
            for authority in authorities if latest else ():
                self._stamp_with(authority, latest)
        finally:
            self._asking.release()

    def members(self, covering: int) -> tuple[int, dict[str, bytes]] | None:
        """The size of the first stamped checkpoint that covers this many events, and its stamps."""
        if not (size := self._db.one("SELECT min(size) FROM stamps WHERE size >= ?", covering)):
            return None
        rows = self._db.rows("SELECT reply FROM stamps WHERE size = ? ORDER BY authority", size)
        return size, dict(zip(Member.STAMPS, (reply for (reply,) in rows), strict=False))

    def _stamp_with(self, authority: TimeAuthority, latest: int) -> None:
        name = authority.name
        if time.monotonic() < self._down_until.get(name, 0):
            return
        sizes = [size for (size,) in self._db.rows(_LACKING, name)]
        if not self._db.one("SELECT 1 FROM stamps WHERE size >= ?", latest):
            sizes.insert(0, latest)
        for size in sizes:
            try:
                reply = self._ask(authority, self._ledger.checkpoint(size))
            except (OSError, EvidenceError) as error:
                self._down_until[name] = time.monotonic() + _PAUSE_SECONDS
                logs.event("time-stamp-delayed", authority=name, cause=str(error))
                return
            self._db.rows("INSERT OR IGNORE INTO stamps VALUES (?, ?, ?)", size, name, reply)

    def _ask(self, authority: TimeAuthority, checkpoint: bytes) -> bytes:
        """Only a reply that verifies is kept, since a bad one would fail every bundle."""
        import httpx  # slow to import

        from heldout.crypto import time_stamps

        url, query = authority.url or "", time_stamps.request(checkpoint)
        reply, deadline = b"", time.monotonic() + _SECONDS
        try:
            with httpx.stream(
                "POST", url, content=query, headers=_HEADERS, timeout=_SECONDS
            ) as response:
                for piece in response.raise_for_status().iter_raw():
                    if len(reply := reply + piece) > time_stamps.MOST_BYTES:
                        raise OSError("its reply is too large")
                    if time.monotonic() > deadline:
                        raise OSError("its reply is too slow")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise OSError(str(error)) from None
        listed = (each for each in self._trust().time_authorities if each.name == authority.name)
        roots = [b64decode(each.certificate) for each in listed]
        if time_stamps.time_of(reply, checkpoint, roots) is None:
            raise EvidenceError("its stamp does not lead to its root in the trust file")
        return reply
