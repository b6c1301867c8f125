"""The two ends of the relay's benchmark. Run as a program, this is the model: it echoes calls.

The lean ends do next to nothing, so that what stands between them shows. The stock ends are
Python's own `http.client` and `http.server`.
"""

import contextlib
import fcntl
import http.client
import http.server
import itertools
import os
import random
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median

BLOCK = random.Random(0).randbytes(2**20)  # a stream is this, over and over
WAIT_SECONDS = 0.01
ROUTES = ["POST /echo", "POST /up", "POST /down", "POST /chunks"]
Address = str | tuple[str, int]
Caller = Callable[[socket.socket, bytes], Callable[[], bytes]]

_REQUEST = (
    b"POST %b HTTP/1.1\r\nHost: model\r\nAccept: */*\r\nUser-Agent: bench\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)
_REPLY = b"HTTP/1.1 200 OK\r\nServer: bench\r\nContent-Type: application/json\r\n"
_SIZED = _REPLY + b"Content-Length: %d\r\n\r\n"
_NUMBER = b"\r\nX-Request-Id: "


def connect(address: Address) -> socket.socket:
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
    else:
        connection = socket.create_connection(address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def lean_call(connection: socket.socket, body: bytes) -> Callable[[], bytes]:
    request = _REQUEST % (b"/echo", len(body)) + body

    def call() -> bytes:
        connection.sendall(request)
        return _read_body(connection, *_read_head(connection)[1:])

    return call


def numbered_call(connection: socket.socket, body: bytes) -> Callable[[], bytes]:
    """A lean call whose heads never repeat, so that the relay has to parse each anew."""
    head, numbers = (_REQUEST % (b"/echo", len(body)))[:-4], itertools.count()

    def call() -> bytes:
        connection.sendall(b"%b%b%d\r\n\r\n%b" % (head, _NUMBER, next(numbers), body))
        return _read_body(connection, *_read_head(connection)[1:])

    return call


def stock_call(connection: socket.socket, body: bytes) -> Callable[[], bytes]:
    client = http.client.HTTPConnection("model")
    client.sock = connection

    def call() -> bytes:
        client.request("POST", "/echo", body, {"Content-Type": "application/json"})
        return client.getresponse().read()

    return call


def microseconds(caller: Caller, address: Address, body: bytes, calls: int) -> float:
    """The median time of a call."""
    times = []
    with connect(address) as connection:
        call = caller(connection, body)
        for _ in range(calls):
            started = time.perf_counter()
            reply = call()
            times.append(time.perf_counter() - started)
            if reply != body:
                sys.exit(f"a call to {address} was not echoed")
    return median(times) * 1e6


def once_listening(address: Address) -> Address:
    for _ in range(1000):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), connect(address):
            return address
        time.sleep(0.01)
    sys.exit(f"nothing listens at {address} after 10 s: see the peer's message above")


def calls_a_second(address: Address, body: bytes, connections: int, calls: int) -> float:
    """Each connection makes one call to warm up, and then so many more, one after another."""
    request = _REQUEST % (b"/echo", len(body)) + body
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(connect(address)) for _ in range(connections)]
        for connection in sockets:
            lean_call(connection, body)()
        left = dict.fromkeys(sockets, calls)
        started = time.perf_counter()
        for connection in sockets:
            connection.sendall(request)
        while left:
            for connection in select.select(left, [], [])[0]:
                if _read_body(connection, *_read_head(connection)[1:]) != body:
                    sys.exit(f"a call to {address} was not echoed")
                left[connection] -= 1
                if left[connection]:
                    connection.sendall(request)
                else:
                    del left[connection]
        return connections * calls / (time.perf_counter() - started)


def stream(address: Address, path: bytes, blocks: int) -> None:
    """Send the blocks to /up, or get them from /down or /chunks."""
    with connect(address) as connection:
        if path == b"/up":
            connection.sendall(_REQUEST % (path, blocks * len(BLOCK)))
            _repeat(connection, BLOCK, blocks)
        else:
            connection.sendall(_REQUEST % (path, len(b"%d" % blocks)) + b"%d" % blocks)
        connection.shutdown(socket.SHUT_WR)
        got = _discard(connection, sys.maxsize)
        if path != b"/up" and got < blocks * len(BLOCK):
            sys.exit(f"the stream ended after {got} bytes")


def _repeat(connection: socket.socket, block: bytes, times: int) -> None:
    """Like `_discard`, this copies nothing, and so leaves the cores to the relay."""
    with open(os.memfd_create("block"), "w+b", buffering=0) as file:
        file.write(block)
        for _ in range(times):
            at = 0
            while at < len(block):
                at += os.sendfile(connection.fileno(), file.fileno(), at, len(block) - at)


def _discard(connection: socket.socket, most: int) -> int:
    """How many bytes came, up to `most` or the connection's end."""
    outlet, inlet = os.pipe()
    with open(outlet), open(inlet, "w"), open(os.devnull, "w") as nowhere:
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, len(BLOCK))
        got = 0
        while size := os.splice(connection.fileno(), inlet, min(most - got, len(BLOCK))):
            got += os.splice(outlet, nowhere.fileno(), size)
        return got


def _read_head(connection: socket.socket) -> tuple[bytes, int, bytes]:
    """The head, the length that it declares, and what came after it."""
    data = b""
    while (end := data.find(b"\r\n\r\n")) < 0:
        if not (more := connection.recv(65536)):
            raise EOFError("the connection closed before a head")
        data += more
    head = data[:end]
    length = head.partition(b"Content-Length: ")[2].partition(b"\r")[0]
    return head, int(length or 0), data[end + 4 :]


def _read_body(connection: socket.socket, length: int, start: bytes) -> bytes:
    if len(start) < length:
        start += connection.recv(length - len(start), socket.MSG_WAITALL)
    return start


def _serve_lean(connection: socket.socket) -> None:
    while True:
        head, length, start = _read_head(connection)
        path = head.split(b" ", 2)[1]
        if path == b"/up":
            _discard(connection, length - len(start))
            connection.sendall(_SIZED % 0)
            continue
        body = _read_body(connection, length, start)
        if path == b"/down":
            connection.sendall(_SIZED % (int(body) * len(BLOCK)))
            _repeat(connection, BLOCK, int(body))
        elif path == b"/chunks":
            connection.sendall(_REPLY + b"Transfer-Encoding: chunked\r\n\r\n")
            _repeat(connection, b"%x\r\n%b\r\n" % (len(BLOCK), BLOCK), int(body))
            connection.sendall(b"0\r\n\r\n")
        elif number := head.partition(_NUMBER)[2].partition(b"\r")[0]:
            connection.sendall((_SIZED % length)[:-4] + _NUMBER + number + b"\r\n\r\n" + body)
        else:
            connection.sendall(_SIZED % length + body)


def _serve_slowly(listener: socket.socket) -> None:
    """Echo each call after WAIT_SECONDS, on any number of connections, in one thread."""
    sockets = [listener]
    due: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        pause = max(due[0][0] - time.monotonic(), 0) if due else None
        for ready in select.select(sockets, [], [], pause)[0]:
            if ready is listener:
                sockets.append(listener.accept()[0])
                continue
            try:
                body = _read_body(ready, *_read_head(ready)[1:])
                due.append((time.monotonic() + WAIT_SECONDS, ready, body))
            except EOFError:
                sockets.remove(ready)
                ready.close()
        while due and due[0][0] <= time.monotonic():
            _, connection, body = due.popleft()
            connection.sendall(_SIZED % len(body) + body)


class _Stock(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = 65536  # head and body leave in one write

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _serve(kind: str, connection: socket.socket, address: tuple[str, int]) -> None:
    with connection, contextlib.suppress(EOFError, ConnectionError):
        if kind == "lean":
            _serve_lean(connection)
        else:
            _Stock(connection, address, None)  # type: ignore[arg-type]


def serve(kind: str, listener: socket.socket) -> None:
    """Be the lean, slow or stock model, without end."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if kind == "slow":
        _serve_slowly(listener)
    while True:
        threading.Thread(target=_serve, args=(kind, *listener.accept())).start()


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=0))
