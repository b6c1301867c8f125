"""The digits model: POST /predict takes {"pixels": [64 integers]} and gives {"digit": 0 to 9}."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import mul
from pathlib import Path

# Each line is a typical image, then its digit.
LINES = Path(__file__).with_name("weights.csv").read_text().splitlines()
ROWS = [[int(cell) for cell in line.split(",")] for line in LINES]
PROTOTYPES = [(row[:64], sum(pixel * pixel for pixel in row[:64]), row[64]) for row in ROWS]


def predict(pixels: list[int]) -> int:
    """The digit of the nearest typical image."""
    if len(pixels) != 64 or any(type(pixel) is not int for pixel in pixels):
        raise ValueError("not 64 integers")
    # The squared distance, less the part that is the same for every image.
    _, digit = min(
        (norm - 2 * sum(map(mul, image, pixels)), digit) for image, norm, digit in PROTOTYPES
    )
    return digit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        if self.path != "/predict":
            self.send_error(404)
            return
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps({"digit": predict(request["pixels"])}).encode()
        except (KeyError, TypeError, ValueError):
            self.send_error(400, explain='Send {"pixels": [64 integers]}')
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log errors only."""


class Server(ThreadingHTTPServer):
    def server_bind(self) -> None:
        # The inherited method also looks up the host's name, and there is no resolver to ask.
        self.socket.bind(self.server_address)


if __name__ == "__main__":
    Server(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
