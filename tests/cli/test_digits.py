"""The digits example: its data, its training, and its two images."""

import contextlib
import csv
import json
import runpy
import subprocess
import sys

import pytest

from digits_direct import DIGITS, direct_accuracy, read_rows, running_model
from relay_rig import Model, Relay


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Runs the harness through the relay against a port, and gives its accuracy."""

    def run(port):
        with contextlib.closing(Relay(port)) as relay:
            monkeypatch.setenv("HELDOUT_RELAY_SOCKET", relay.path)
            harness = runpy.run_path(DIGITS / "harness" / "score.py")
            harness["score"](DIGITS / "data" / "heldout.csv", tmp_path)
        return json.loads((tmp_path / "metrics.json").read_text())["accuracy"]

    return run


def test_no_held_out_image_is_in_the_training_data():
    train, heldout = read_rows("train.csv"), read_rows("heldout.csv")
    assert (len(train), len(heldout)) == (1438, 359)
    assert not {tuple(pixels) for pixels, _ in train} & {tuple(pixels) for pixels, _ in heldout}


def test_training_reproduces_the_weights(tmp_path):
    subprocess.run([sys.executable, DIGITS / "train.py", tmp_path / "weights.csv"], check=True)
    assert (tmp_path / "weights.csv").read_bytes() == (DIGITS / "model/weights.csv").read_bytes()


def test_the_harness_scores_as_the_direct_calls_do(score, tmp_path):
    with running_model() as port:
        assert score(port) == direct_accuracy() > 0.95
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(row["label"] == row["prediction"] for row in rows) / 359 == direct_accuracy()


@pytest.mark.parametrize(
    ("status", "body"), [(500, b'{"digit": 1}'), (200, b'{"digit": true}'), (200, b"[")]
)
def test_the_model_gets_pixels_alone_and_gains_nothing_by_failing(score, status, body):
    reply = b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
    with contextlib.closing(Model(reply)) as model:
        assert score(model.port) == 0
    sent = [json.loads(request) for _, request, _ in model.requests]
    assert sent == [{"pixels": pixels} for pixels, _ in read_rows("heldout.csv")]


def test_the_model_refuses_a_malformed_request():
    with running_model() as port, contextlib.closing(Relay(port)) as relay:
        for body in (b"[", b"[]", b"{}", b'{"pixels": [1]}'):
            assert relay.client().call(body=body)[0] == 400
