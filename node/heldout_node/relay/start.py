"""The image's entry point: loads this folder as a package, whatever it is called, and runs it."""

import importlib
import os
import sys
import threading
from types import ModuleType, TracebackType

_COMMANDS = {"relay": "relay.server", "probe": "relay.probe"}


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in _COMMANDS:
        print("usage: run relay | run probe", file=sys.stderr)
        sys.exit(2)
    sys.excepthook = _die
    threading.excepthook = lambda failure: _die(failure.exc_type, None, failure.exc_traceback)
    _load_package()
    control = importlib.import_module("relay.control")
    try:
        importlib.import_module(_COMMANDS[sys.argv[1]]).main(control.Control())
    except control.ControlError as error:
        print(f"{sys.argv[1]}: {error}", file=sys.stderr)
        sys.exit(2)
    os._exit(0)  # Threads may still be waiting on a peer.


def _load_package() -> None:
    sys.modules["relay"] = package = ModuleType("relay")
    package.__path__ = [os.path.dirname(os.path.abspath(__file__))]


def _die(kind: type[BaseException], _error: object, trace: TracebackType | None) -> None:
    """End the whole process, naming the place but not the message, which could quote a call."""
    place = ""
    while trace is not None:
        place = f" at {os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}"
        trace = trace.tb_next
    try:
        print(f"{sys.argv[1]}: stopped by {kind.__name__}{place}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
