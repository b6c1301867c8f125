"""The demo in the console: the service, and a courier slow enough to watch."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stderr, suppress

from heldout_app import demo
from heldout_app.home.home import Home
from heldout_cli.output import progress
from heldout_control import logs
from heldout_control.console import sessions
from heldout_control.service import guard, server
from heldout_control.service.credentials import Credentials

HOLD_SECONDS = 15
_FIRST_LOOK_SECONDS = 3  # from the link's use to the courier's first step
_STEP_SECONDS = 1


def serve(home: Home, credentials: Credentials, announce: Callable[[str, int], None]) -> None:
    """Submit the demo, and serve the console until SIGINT or SIGTERM.

    `announce` gets the sign-in link and the run's number.
    """
    server.check_private([home.path])
    listening = server.Listening("127.0.0.1", 0, None, None, False)
    links, stop = sessions.Sessions(home.path, credentials), threading.Event()
    with progress.shown() as report:
        number = demo.submit(home, report)
    code = links.offer(sessions.OWN_HOME)

    def end_on_failure(courier_task: Future[None]) -> None:
        if courier_task.exception() and not stop.is_set():
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        listening.bind() as listener,
        (home.path / "demo.log").open("w") as log,
        redirect_stderr(log),
        ThreadPoolExecutor(1) as pool,
    ):
        logs.configure()
        service = guard.Service(home.plane, credentials)
        config = server.configured(service, home.path, listening)
        courier_task = pool.submit(_carry, home, number, lambda: not links.unused(code), stop)
        try:
            with suppress(KeyboardInterrupt):
                courier_task.add_done_callback(end_on_failure)
                announce(sessions.link(listening.url(listener), code, number), number)
                server.run(config, listener)
        finally:
            stop.set()
    courier_task.result()


def _carry(home: Home, number: int, opened: Callable[[], bool], stop: threading.Event) -> None:
    """The run is real throughout: it only waits for its courier."""
    deadline = time.monotonic() + HOLD_SECONDS
    while time.monotonic() < deadline and not opened() and not stop.wait(0.1):
        pass
    courier = home.courier(number)
    pause = _FIRST_LOOK_SECONDS if opened() else 0
    while not stop.wait(pause):
        if not courier.step():
            return
        pause = _STEP_SECONDS
    if home.view.status(number).state != "recorded":  # leave no job waiting for its key
        home.view.cancel(number)
        courier.follow(lambda doing: None)
