"""The digits harness: asks the model about each held-out image, and keeps the labels to itself."""

import csv
import http.client
import json
import os
import socket
from pathlib import Path


class Relay(http.client.HTTPConnection):
    """HTTP over the relay's Unix socket."""

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(os.environ["HELDOUT_RELAY_SOCKET"])


def ask(relay: Relay, pixels: list[int]) -> int | None:
    """The model's digit. Any other reply is None and counts as wrong: skipping gains nothing."""
    request = json.dumps({"pixels": pixels}).encode()
    relay.request("POST", "/predict", request, {"Content-Type": "application/json"})
    reply = relay.getresponse()
    body = reply.read()
    try:
        digit = json.loads(body)["digit"]
    except (KeyError, TypeError, ValueError):
        return None
    return digit if reply.status == 200 and type(digit) is int and 0 <= digit <= 9 else None


def score(data: Path, out: Path) -> None:
    with data.open(newline="") as file:
        _header, *rows = csv.reader(file)
    relay = Relay("model")
    results = [(int(row[-1]), ask(relay, [int(pixel) for pixel in row[:-1]])) for row in rows]
    relay.close()
    with (out / "predictions.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["item", "label", "prediction"])
        writer.writerows((item, *result) for item, result in enumerate(results, 1))
    accuracy = sum(label == prediction for label, prediction in results) / len(results)
    (out / "metrics.json").write_text(json.dumps({"accuracy": accuracy}) + "\n")


if __name__ == "__main__":
    score(Path("/data/heldout.csv"), Path("/out"))
