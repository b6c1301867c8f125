"""What couriers last said of the open runs, and when each evaluator's broker was last seen.

None of it is evidence, so losing it costs nothing.
"""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from heldout.encoding import read_json
from heldout_control.database import Database, Schema
from heldout_control.interface import Report

_TABLES = """
CREATE TABLE IF NOT EXISTS reports (run INTEGER PRIMARY KEY, report BLOB NOT NULL, time INTEGER);
"""
_SCHEMA = Schema("status cache", _TABLES, migrations=[])
# Made on first use, because older databases of the same version lack it.
_BROKERS = "CREATE TABLE IF NOT EXISTS brokers (owner TEXT PRIMARY KEY, time INTEGER NOT NULL)"
_BROKER_SECONDS = 150  # `heldout broker` asks at least every 120


def seconds_since(moment: int) -> int:
    """Return the distance of a moment from now, in either direction.

    After the clock was set back, an old report must not pass for a new one.
    """
    return abs(int(time.time()) - moment)


class StatusCache:
    """The store of couriers' latest reports, and of when each broker was last seen."""

    def __init__(self, path: Path) -> None:
        self._db = Database(path, _SCHEMA, durable=False)

    def post(self, reports: Mapping[int, Report]) -> None:
        """Store each run's report, by its number, in place of the last one."""
        with self._db.transaction():
            for number, report in reports.items():
                row = (number, report.encode(), int(time.time()))
                self._db.rows("REPLACE INTO reports VALUES (?, ?, ?)", *row)

    def read(self, number: int) -> tuple[Report | None, int | None]:
        """Return a run's report and its age in seconds, or two Nones."""
        for report, posted in self._db.rows(
            "SELECT report, time FROM reports WHERE run = ?", number
        ):
            return Report.parse(read_json(report)), seconds_since(posted)
        return None, None

    def drop(self, number: int) -> None:
        """Forget a run's report."""
        self._db.rows("DELETE FROM reports WHERE run = ?", number)

    def expect_broker(self, owner: str) -> None:
        """Count this evaluator's broker as away until it is seen."""
        self._db.rows(_BROKERS)
        self._db.rows("INSERT OR IGNORE INTO brokers VALUES (?, 0)", owner)

    def see_broker(self, owner: str) -> None:
        """Note that this evaluator's broker has just asked for work."""
        with suppress(sqlite3.OperationalError):  # jobs that wait must get their keys all the same
            self._db.rows(_BROKERS)
            self._db.rows("REPLACE INTO brokers VALUES (?, ?)", owner, int(time.time()))

    def broker_is_away(self, owner: str) -> bool:
        """Whether this evaluator's broker is expected, and has not been seen lately.

        It is false for one that was never expected, since an older service notes no broker at all.
        """
        self._db.rows(_BROKERS)
        seen = self._db.one("SELECT time FROM brokers WHERE owner = ?", owner)
        return seen is not None and seconds_since(seen) > _BROKER_SECONDS
