"""Starts `heldout` commands as forks of a Python that has already imported heldout.

Imports are most of a short command's time. Each command is still a process of its own, with its
own environment, streams, signals and exit status. A test of start-up itself uses `subprocess`.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

HELDOUT = str(Path(sys.executable).with_name("heldout"))
NAMESPACES = ("net", "pid", "uts", "mnt")
# A Python reads these only as it starts, so a fork would ignore a change.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")
_LOCK = threading.Lock()


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


_FIRST_ENV = dict(os.environ)


def serves(program, env):
    """Whether a fork would behave as `program` does when it is started with `env`."""
    return program == HELDOUT and _read_at_start(env) == _read_at_start(_FIRST_ENV)


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__]
        process = subprocess.Popen(
            command, env=_FIRST_ENV, cwd="/", stdin=theirs, stdout=subprocess.DEVNULL
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Forked:
    """A running command, with the part of `subprocess.Popen` that the tests use.

    Its output comes as text through pipes, unless both streams go to the open file `log`.
    With `inside`, it runs in the namespaces of that process.
    """

    def __init__(self, arguments, env, cwd, inside=None, log=None):
        self.args, self.returncode = [HELDOUT, *map(str, arguments)], None
        self.stdout = self.stderr = self._reading = None
        umask = int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8)
        order = {"argv": self.args, "env": env, "cwd": str(cwd), "inside": inside, "umask": umask}
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ExitStack() as stack, theirs, _LOCK:
            if log:
                streams = [log.fileno()] * 2
            else:
                readers, streams = zip(os.pipe(), os.pipe(), strict=True)
                self.stdout, self.stderr = map(open, readers)
                for stream in streams:
                    stack.callback(os.close, stream)
            socket.send_fds(_server(), [json.dumps(order).encode()], [theirs.fileno(), *streams])
        self.pid = self._next_number()

    def _next_number(self):
        said = self._news.recv(32)
        assert said, f"the fork server lost {self.args}"
        return int(said)

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._news, select.POLLIN)
            if not waiting.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._next_number()
            self._news.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def communicate(self, timeout=None):
        if not self._reading:
            pool = ThreadPoolExecutor(2)
            self._reading = [pool.submit(_drain, pipe) for pipe in (self.stdout, self.stderr)]
            pool.shutdown(wait=False)
        try:
            self.wait(timeout)
        except BaseException:
            self.kill()  # or its readers would keep pytest from ending
            raise
        return tuple(reading.result(timeout) for reading in self._reading)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not self._reading:
            for pipe in filter(None, (self.stdout, self.stderr)):
                pipe.close()
        self.wait()


def _drain(pipe):
    with pipe:
        return pipe.read()


def _preload():
    import pydantic

    import heldout_cli.commands

    for module in pkgutil.walk_packages(heldout_cli.commands.__path__, "heldout_cli.commands."):
        importlib.import_module(module.name)
    importlib.import_module("heldout_cli.main")
    importlib.import_module("heldout_control.service.server")
    models = [pydantic.BaseModel]
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("heldout"):
            model.model_rebuild(raise_errors=False)
    assert threading.active_count() == 1, "a fork would lose the other threads"
    gc.freeze()


def _enter(pid):
    libc = ctypes.CDLL(None, use_errno=True)
    for descriptor in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in NAMESPACES]:
        if libc.setns(descriptor, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespaces of {pid}")
        os.close(descriptor)


def _serve():
    """Returns only in a fork, which is then ready to be the command that was ordered."""
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            message, descriptors, _, _ = socket.recv_fds(orders, 1 << 18, 3)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not message:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    order, (news, *streams) = json.loads(message), descriptors
    if order["inside"]:
        _enter(order["inside"])
    if pid := os.fork():
        _report(pid, news, streams)
    os.close(news)
    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, number)
        os.close(stream)
    # The old streams remember whether their files could seek.
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        new = open(old.fileno(), "w", 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        new.reconfigure(line_buffering=old.line_buffering)
        setattr(sys, name, new)
    os.chdir(order["cwd"])
    os.umask(order["umask"])
    os.environ.clear()
    os.environ.update(order["env"])
    sys.argv = order["argv"]


def _report(pid, news, streams):
    """As the command's parent, tell the test its process id, and then its exit status."""
    for stream in streams:
        os.close(stream)
    with suppress(BrokenPipeError):
        os.write(news, b"%d" % pid)
        os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    _preload()
    _serve()
    sys.modules["heldout_cli.main"].main()
