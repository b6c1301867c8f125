"""Runs the built-in harness's reader, or all of it, in this process."""

import http.server
import io
import json
import socketserver
import tempfile
import threading
from pathlib import Path

import openpyxl
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet

from heldout.config import config_files
from heldout.config.builtin_harness import Builtin, Served
from heldout_node.harness import dataset
from heldout_node.harness.evaluate import evaluate
from heldout_node.harness.settings import Settings

USUAL = {"input": "text", "label": "label", "request": "{input}", "answer": "label"}
FOLDERS = {"input": [], "label": None, "files": "text"}
SERVICES = {
    "judge": Served(["POST /v1/chat/completions"], "big"),
    "other": Served(["POST /a"], None),
}


def settings(metric="accuracy", **keys):
    table = Builtin(**{"input": "text", "label": "label"} | keys)
    return table.settings(["POST /invocations"], "mlflow", None, [metric])


def streams(files):
    return [(n, io.BytesIO(c.encode() if isinstance(c, str) else c)) for n, c in files.items()]


def parquet(columns):
    kinds = {
        str: DataType.string(),
        int: DataType.int64(),
        float: DataType.float64(),
        bytes: DataType.binary(),
    }
    file = io.BytesIO()
    write_parquet(
        Table.from_pydict({n: Array(c, kinds[type(c[0])]) for n, c in columns.items()}), file
    )
    return file.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()  # It starts with one empty sheet.
    for at, rows in enumerate(sheets, 1):
        sheet = book.create_sheet(f"Part {at}")
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def read(files, /, **keys):
    items = dataset.read(Settings(**settings(**keys)), streams(files))
    return [(item.file or item.inputs[0], item.label.text) for item in items]


def plan_settings(metrics=("accuracy",), protocol=None, routes=("GET /a", "POST /b"), **keys):
    typed = {key: value for key, value in (USUAL | keys).items() if value is not None}
    table = config_files.validate(Builtin, typed, "the plan")
    return table.settings(list(routes), protocol, "tiny", list(metrics), SERVICES)


def ok(body, status=b"200 OK"):
    return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


ONE = ok(b'{"label": 1}')


def run(files, /, reply=lambda body: ONE, shard=None, out=None, **keys):
    """The scores, the items' results and the bodies sent. `reply` gives a whole HTTP reply.

    It stands for the judge too. `out` is a folder in which to leave what the harness writes.
    """
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            sent.append(body := self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(whole := reply(body))
            self.close_connection = not whole.startswith(b"HTTP") or whole.endswith(b"cut")

    with tempfile.TemporaryDirectory() as name:
        folder, relay = Path(name), f"{name}/relay"
        out = out or folder
        for file, content in files.items():
            (folder / "data" / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / "data" / file).write_bytes(content.encode(errors="surrogateescape"))
        with socketserver.ThreadingUnixStreamServer(relay, Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                evaluate(
                    Settings(**plan_settings(**keys)), folder / "data", out, relay, relay, shard
                )
            finally:
                server.shutdown()
        items = [json.loads(line) for line in (out / "items.jsonl").read_bytes().splitlines()]
        return json.loads((out / "metrics.json").read_text()), items, sent
