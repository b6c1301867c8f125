"""The meter of a short body, and of a long one, whose hashing thread the test holds up."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

from heldout_node.relay import meter


def test_a_body_has_its_digest_at_each_size_as_it_stops_being_short():
    found, body = meter.Meter(), b""
    for piece in (b"", b"a", b"b" * (meter.SHORT_BYTES - 1), b"", b"c", b"", b"d"):
        found.add(piece)
        body += piece
        assert found.read() == (found.size, hashlib.sha256(body).hexdigest().encode())
        assert found.size == len(body)


def test_a_body_waits_for_the_hashing_thread_and_so_does_its_digest():
    first, pieces = bytes(meter.LONG_BYTES), [b"%d" % number for number in range(100)]
    short, long = meter.Meter(), meter.Meter()
    for piece in (first, b"!"):
        short.add(piece)
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(short.read)
        adding = pool.submit(lambda: [long.add(piece) for piece in (first, *pieces)])
        early = wait([reading, adding], 0.2).done
        threading.Thread(target=meter.hash_long_bodies, daemon=True).start()
    assert not early
    for found, body in (reading.result(), first + b"!"), (long.read(), first + b"".join(pieces)):
        assert found == (len(body), hashlib.sha256(body).hexdigest().encode())
