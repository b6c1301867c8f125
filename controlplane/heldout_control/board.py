"""What couriers last said of the open runs. None of it is evidence, so losing it costs nothing."""

import time
from collections.abc import Mapping
from pathlib import Path

from heldout.encoding import read_json
from heldout_control.database import Database
from heldout_control.interface import Report

_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (run INTEGER PRIMARY KEY, report BLOB NOT NULL, time INTEGER);
"""


class Board:
    def __init__(self, path: Path) -> None:
        self._db = Database(path, _SCHEMA, durable=False)

    def post(self, reports: Mapping[int, Report]) -> None:
        with self._db.transaction():
            for number, report in reports.items():
                row = (number, report.encode(), int(time.time()))
                self._db.rows("REPLACE INTO reports VALUES (?, ?, ?)", *row)

    def read(self, number: int) -> tuple[Report | None, int | None]:
        """The report, and its age in seconds."""
        for report, posted in self._db.rows(
            "SELECT report, time FROM reports WHERE run = ?", number
        ):
            return Report.parse(read_json(report)), max(0, int(time.time()) - posted)
        return None, None

    def drop(self, number: int) -> None:
        self._db.rows("DELETE FROM reports WHERE run = ?", number)
