"""One long-lived `ssh`, with a loop at its far end that runs one script after another.

A request is a line (the script's size, the input's size and a random tag), the script, and its
input. The reply is `TAG output TAG status errors TAG`. Whatever else a login prints is ignored.
"""

import os
import secrets
import select
import shlex
import subprocess
import tempfile
import weakref
from typing import IO

from heldout.formats.base import printable
from heldout_control.transport.base import SECONDS

# One line with no `!`, since the login shell that passes it on may be a csh.
_LOOP = (
    'export LC_ALL=C; umask 022; cd /; printf "%s%s%s" $0 $0 $0; while read -r n m tag; do '
    's=$(head -c $n); printf %s $tag; { e=$(head -c $m | { (eval "$s") 2>&1 >&3 3>&-; r=$?; '
    'cat >/dev/null; exit $r; }); r=$?; } 3>&1; printf "%s%s %s%s" $tag $r "$e" $tag; done'
)
_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ConnectTimeout=30",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RemoteCommand=none",
    "ServerAliveInterval=15",
)
_MAX_REPLY = 64 << 20


class Session:
    """One connection to a host, for one thread at a time. Making it raises OSError if ssh fails."""

    def __init__(self, host: str) -> None:
        self._host, greeting = host, secrets.token_hex(8)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the session)
        options = [f"-o{option}" for option in _OPTIONS]
        try:
            self._process = subprocess.Popen(
                ["ssh", "-T", *options, "--", host, f"exec sh -c {shlex.quote(_LOOP)} {greeting}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C must not cut a submission in half
            )
        except FileNotFoundError:
            self._errors.close()
            raise OSError("there is no `ssh` on PATH: install OpenSSH's client") from None
        self._close = weakref.finalize(self, _end, self._process, self._errors)
        # Nothing is sent before the loop runs, since a login script might read it.
        self._exchange(b"", greeting.encode(), SECONDS)

    @property
    def alive(self) -> bool:
        """Whether the `ssh` process still runs."""
        return self._process.poll() is None

    def call(self, script: str, data: bytes, seconds: float) -> tuple[int, bytes, str]:
        """Run a script with `data` as its input, and return its status, output and errors.

        After an OSError the session is closed.
        """
        tag = secrets.token_hex(16).encode()
        whole = os.fsencode(f"{{\n{script}\n}}")  # in braces, a script cut short does not run
        request = b"%d %d %b\n%b%b" % (len(whole), len(data), tag, whole, data)
        output, ending = self._exchange(request, tag, seconds)
        status, _, errors = ending.decode(errors="replace").partition(" ")
        if not status.isdecimal():
            self._close()
            raise ConnectionError(f"ssh {self._host}: something else wrote into a reply")
        return int(status), output, errors

    def _exchange(self, request: bytes, tag: bytes, seconds: float) -> tuple[bytes, bytes]:
        try:
            _, output, ending, _ = self._talk(memoryview(request), tag, seconds).split(tag, 3)
        except BaseException:
            self._close()
            raise
        return output, ending

    def _talk(self, unsent: memoryview, tag: bytes, seconds: float) -> bytes:
        assert self._process.stdin and self._process.stdout
        out, back = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(out, False)
        reply, tags, searched = bytearray(), 0, 0
        while tags < 3:
            readable, writable, _ = select.select([back], [out] if unsent else [], [], seconds)
            if readable:
                if not (piece := os.read(back, 1 << 20)):
                    raise self._lost()
                reply += piece
                while (found := reply.find(tag, searched)) >= 0:
                    tags, searched = tags + 1, found + len(tag)
                searched = max(searched, len(reply) - len(tag))
                if len(reply) > _MAX_REPLY:
                    raise ConnectionError(f"ssh {self._host}: the reply has no end")
            elif writable:
                try:
                    unsent = unsent[os.write(out, unsent) :]
                except BrokenPipeError:
                    raise self._lost() from None
            else:
                raise TimeoutError(f"ssh {self._host} gave no answer in {seconds} s")
        return bytes(reply)

    def _lost(self) -> ConnectionError:
        descriptor = self._errors.fileno()
        tail = os.pread(descriptor, 1000, max(0, os.fstat(descriptor).st_size - 1000))
        said = printable((tail.decode(errors="replace").strip().splitlines() or [""])[-1], 300)
        return ConnectionError(
            f"the connection to {self._host} failed ({said or 'it was closed'}). "
            f"Check that `ssh {self._host} true` works without a prompt"
        )


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    with process, errors:
        process.kill()
