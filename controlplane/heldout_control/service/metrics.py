"""Prometheus metrics. No label holds anything that a caller chose."""

import collections
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from heldout.formats.base import Outcome
from heldout_control.ledger.run_state import State
from heldout_control.service.guard import Service


class Metrics(Collector):
    """Counts requests, and reads the control plane's gauges when it is scraped."""

    def __init__(self, service: Service, home: Path) -> None:
        self._service, self._home = service, home
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests = Counter(
            "heldout_requests", "Requests answered.", ["route", "status"], registry=self._registry
        )
        self._seconds = Histogram(
            "heldout_request_seconds", "Time to answer.", ["route"], registry=self._registry
        )

    def observe(self, route: str, status: int, seconds: float) -> None:
        """Count one answered request, and the time that it took."""
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Read the gauges from the databases, so that they hold across restarts and processes."""
        plane, db = self._service.plane, self._service.plane.ledger.db
        runs = plane.runs.open()
        states = collections.Counter(str(run.state) for run in runs)
        unended = [state for state in get_args(State) if state != "recorded"]
        yield _split("open_runs", "Runs with no record yet.", "state", unended, states)
        ended = dict(db.rows("SELECT outcome, count(*) FROM runs GROUP BY outcome"))
        yield _split("recorded_runs", "Runs with a record.", "outcome", get_args(Outcome), ended)
        held = dict(db.rows("SELECT standing, count(*) FROM datasets GROUP BY standing"))
        yield _split("datasets", "Datasets.", "standing", ("open", "frozen", "revoked"), held)
        releases = db.one("SELECT total(releases) FROM datasets")
        yield _gauge("key_releases", "Key releases over all datasets.", releases)
        yield _gauge("ledger_events", "Events in the ledger.", plane.ledger.size())
        free = shutil.disk_usage(self._home).free
        yield _gauge("disk_free_bytes", "Free space under the home.", free)
        ages = [
            (plane.status_cache.read(run.number)[1], time.time() - run.first.time) for run in runs
        ]
        silent = max((waited if age is None else age for age, waited in ages), default=0)
        about = "The longest that an open run has gone without a courier's report."
        yield _gauge("courier_silent_seconds", about, silent)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"heldout_{name}", about, value=value)


def _split(
    name: str, about: str, label: str, values: Iterable[str], counts: Mapping[str, int]
) -> Metric:
    family = GaugeMetricFamily(f"heldout_{name}", about, labels=[label])
    for value in values:
        family.add_metric([value], counts.get(value, 0))
    return family
