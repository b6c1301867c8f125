"""The relay beside nginx, socat, no relay and SHA-256; then again at ten times the size."""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import relay_ends as ends
import relay_ways as ways
from beside import in_turn, report

_STREAMS = {b"/up": "request", b"/down": "reply", b"/chunks": "chunked reply"}
_MOST_MEGABYTES = 100
expected = cache(ways.digest)


class Size(NamedTuple):
    rounds: int
    kibibytes: int  # of a call's body, each way
    calls: int  # in one round; a fortieth as many on each connection at 10 ms a call
    mebibytes: int  # of a stream

    @property
    def body(self) -> bytes:
        return ends.BLOCK[: self.kibibytes * 1024]


class Row(NamedTuple):
    work: str
    peer: str
    samples: tuple[list[float], list[float]]
    unit: str
    target: float | None  # None: shown, but not judged
    memory: tuple[float, float | None]
    seconds_a_byte: list[float]  # ours, for each round
    at_least: bool = False


def microseconds(caller: ends.Caller, address: ends.Address, size: Size) -> float:
    return ends.microseconds(caller, address, size.body, size.calls)


def echoing_relay(port: int, size: Size, calls: int) -> AbstractContextManager[ways.Way]:
    return ways.relay(port, calls * size.rounds, ways.digest(size.body), ways.digest(size.body))


def latency(size: Size, caller: ends.Caller) -> Row:
    with (
        ways.model("lean") as port,
        echoing_relay(port, size, size.calls) as relay,
        ways.nginx(port) as nginx,
    ):

        def added(way: ways.Way) -> float:
            direct = microseconds(caller, ("127.0.0.1", port), size)
            return microseconds(caller, way.address, size) - direct

        samples = in_turn(partial(added, relay), partial(added, nginx), size.rounds)
        memory = relay.megabytes(), nginx.megabytes()
    work = f"Latency added to a {size.kibibytes} KiB call"
    costs = [each / 1e6 / len(size.body) for each in samples[0]]
    if caller is ends.numbered_call:
        return Row(f"{work} whose heads never repeat", "nginx", samples, "µs", 1.5, memory, costs)
    return Row(work, "nginx", samples, "µs", 1.75, memory, costs)


def whole_call(size: Size) -> list[Row]:
    with (
        ways.model("stock") as port,
        echoing_relay(port, size, size.calls) as relay,
        ways.socat(port) as socat,
    ):
        timed = partial(microseconds, ends.stock_call, size=size)
        samples = in_turn(partial(timed, relay.address), partial(timed, socat.address), size.rounds)
        memory = relay.megabytes(), socat.megabytes()
    work = f"A whole {size.kibibytes} KiB call"
    costs = [each / 1e6 / len(size.body) for each in samples[0]]
    return [Row(work, "socat", samples, "µs", 1.25, memory, costs)]


def rate(size: Size, connections: int) -> Row:
    calls = size.calls // 40
    timed = partial(ends.calls_a_second, body=size.body, connections=connections, calls=calls)
    with ways.model("slow") as port, echoing_relay(port, size, (calls + 1) * connections) as relay:
        direct = "127.0.0.1", port
        samples = in_turn(partial(timed, relay.address), partial(timed, direct), size.rounds)
        memory = relay.megabytes(), None
    work = f"{size.kibibytes} KiB calls at 10 ms, {connections} at a time"
    costs = [1 / each / len(size.body) for each in samples[0]]
    target = 0.96 if connections == 1 else 0.97
    return Row(work, "no relay", samples, "a second", target, memory, costs, at_least=True)


def stream(size: Size, path: bytes) -> Row:
    def seconds(work: Callable[[], object]) -> float:
        started = perf_counter()
        work()
        return perf_counter() - started

    hashing = partial(ways.digest, ends.BLOCK, size.mebibytes)
    if path == b"/up":
        digests = expected(ends.BLOCK, size.mebibytes), ways.digest(b"")
    else:
        digests = ways.digest(b"%d" % size.mebibytes), expected(ends.BLOCK, size.mebibytes)
    with ways.model("lean") as port, ways.relay(port, size.rounds, *digests) as relay:
        ours = partial(seconds, partial(ends.stream, relay.address, path, size.mebibytes))
        samples = in_turn(ours, partial(seconds, hashing), size.rounds)
        memory = relay.megabytes(), None
    work = f"A streamed {size.mebibytes / 1024:g} GiB {_STREAMS[path]}"
    costs = [each / size.mebibytes / 2**20 for each in samples[0]]
    return Row(work, "SHA-256", samples, "s", 1.3 if path == b"/down" else 1.5, memory, costs)


ROWS: dict[str, Callable[[Size], list[Row]]] = {
    "latency": lambda size: [latency(size, each) for each in (ends.lean_call, ends.numbered_call)],
    "call": whole_call,
    "rate": lambda size: [rate(size, connections) for connections in (1, 32)],
    "stream": lambda size: [stream(size, path) for path in _STREAMS],
}


def show(row: Row) -> bool:
    if row.target is not None:
        met = report(*row[:4], row.target, at_least=row.at_least, memory=row.memory)
    else:
        met = True
        print(f"{row.work}: {median(row.samples[0]) / median(row.samples[1]):.3g} times")
        ours, theirs = (f"{median(each):.4g} {row.unit}" for each in row.samples)
        print(f"    heldout: {ours}, peak {row.memory[0]:.0f} MB; {row.peer}: {theirs}")
    if row.memory[0] >= _MOST_MEGABYTES:
        print(f"    MISSED: the relay must stay under {_MOST_MEGABYTES} MB")
        return False
    return met


def show_growth(small: Row, large: Row) -> bool:
    """Linear growth gives 1 exactly, so noise is allowed for, by the smaller size's spread."""
    flat = show(large._replace(target=None))
    before, after = small.seconds_a_byte, median(large.seconds_a_byte)
    met = after <= max(before) + (max(before) - min(before))
    growth = f"{after / median(before):.3g} times the time a byte of the smaller size"
    print(f"    {growth}: {'met' if met else 'MISSED'}", flush=True)
    return met and flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", choices=ROWS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=2000, help="in one round")
    parser.add_argument("--mebibytes", type=int, default=1024, help="of a stream")
    parser.add_argument("--no-tenfold", action="store_true", help="skip the larger sizes")
    given = parser.parse_args()
    if min(given.rounds, given.calls // 40, given.mebibytes) < 1:
        parser.error("give at least 1 round, 40 calls and 1 mebibyte")
    size = Size(given.rounds, 1, given.calls, given.mebibytes)
    tenfold = Size(max(size.rounds // 5, 1), 10, size.calls * 10, size.mebibytes * 10)
    met = []
    for name in given.row or ROWS:
        rows = ROWS[name](size)
        met += map(show, rows)
        if not given.no_tenfold:
            met += map(show_growth, rows, ROWS[name](tenfold))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
