"""The digits model, called directly over TCP with no part of heldout in between."""

import contextlib
import csv
import functools
import http.client
import json
import os
import socket
import subprocess
import time

from checkout import CHECKOUT

DIGITS = CHECKOUT / "examples" / "digits"


def read_rows(name):
    """The (pixels, label) pairs of one of the example's tables."""
    with (DIGITS / "data" / name).open(newline="") as file:
        return [
            ([int(row[f"p{index}"]) for index in range(64)], int(row["label"]))
            for row in csv.DictReader(file)
        ]


@contextlib.contextmanager
def running_model():
    """Start the model's image as a plain process, and give its port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    environment = {**os.environ, "HELDOUT_PORT": str(port)}
    with subprocess.Popen([DIGITS / "model" / "run"], env=environment) as model:
        try:
            deadline = time.monotonic() + 60
            while not _accepts(port):
                assert model.poll() is None, "the model ended"
                assert time.monotonic() < deadline, "the model never listened"
                time.sleep(0.02)
            yield port
        finally:
            model.kill()


def _accepts(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@functools.cache
def direct_accuracy() -> float:
    """The accuracy on the held-out rows, not rounded."""
    rows, correct = read_rows("heldout.csv"), 0
    with running_model() as port:
        model = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        for pixels, label in rows:
            model.request("POST", "/predict", json.dumps({"pixels": pixels}).encode())
            correct += json.load(model.getresponse())["digit"] == label
        model.close()
    return correct / len(rows)
