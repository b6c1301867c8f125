"""A site reached through the system's `ssh`. Its end needs only a POSIX sh and GNU coreutils."""

import errno
import os
import re
import secrets
import shlex
import stat
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_control.site import SSH_HOST
from heldout_control.transport.base import KEPT_VARIABLES, SECONDS, Access, Entry
from heldout_control.transport.ssh_session import Session

_HASH_SECONDS = 6 * 3600  # ssh itself notices a dead connection meanwhile
_ERRORS = {os.strerror(code): code for code in errno.errorcode}
_REGULAR = 'k=$(stat -c %F "$p"); case $k in regular*) ;; *) echo "not a file" >&2; exit 1; esac'
_READ = 'dd if="$p" bs=1M status=none iflag=nofollow,nonblock,skip_bytes,count_bytes'
# Enters the folder, and only then looks where it is, so that no link can be swapped in later.
_ENTER = """ls -d "$p" >/dev/null; cd -P "${p%/*}/"; above=$(pwd -P)
    cd -P "./${p##*/}" 2>/dev/null || ls "$p/." >/dev/null
    [ "$(pwd -P)" = "${above%/}/${p##*/}" ] || { echo "link: Not a directory" >&2; exit 1; }"""


class Ssh:
    """A `Transport` over ssh. It keeps one connection for each thread that is busy at once."""

    def __init__(self, host: str) -> None:
        if not re.fullmatch(SSH_HOST, host):
            raise InputError(
                f"{host!r} is not an SSH host. Give [USER@]HOST, or a name from ~/.ssh/config."
            )
        self._host = host
        self._idle: list[Session] = []

    def run(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        kept = " ".join(f'${{{name}+"{name}=${name}"}}' for name in KEPT_VARIABLES)
        clean = f'env -i PATH="$PATH:/usr/bin:/bin" LC_ALL=C {kept}'
        # The input is part of the script, so that a lost connection cannot deliver half of it.
        script = f"printf %s {shlex.quote(stdin)} | {clean} {shlex.join(command)}"
        status, output, errors = self._call(script)
        return subprocess.CompletedProcess(command, status, output.decode(errors="replace"), errors)

    def put(self, path: PurePosixPath, data: bytes) -> None:
        script = f"""mkdir -p "${{p%/*}}/"; t="${{p%/*}}/.{secrets.token_hex(8)}.partial"
            trap 'rm -f "$t"' EXIT; dd of="$t" bs=1M conv=excl,fsync status=none
            [ "$(stat -c %s "$t")" = {len(data)} ]; mv -fT "$t" "$p"; sync "${{p%/*}}/" """
        self._on(path, script, data)

    def read(self, path: PurePosixPath, offset: int, size: int) -> bytes:
        return self._on(path, f"{_REGULAR}; {_READ} skip={offset:d} count={size:d}")

    def digest(self, path: PurePosixPath) -> str:
        # A pipe hides its first command's status, and a file read in part has another digest.
        script = f"{_REGULAR}; {{ {{ {_READ} || echo failed >&4; }} | sha256sum; }} 4>&1"
        found = re.fullmatch(rb"([0-9a-f]{64})  -\n", self._on(path, script, b"", _HASH_SECONDS))
        if not found:
            self.read(path, 0, 1)  # raises the cause, if it lasts
            raise OSError(f"cannot read {self._host}:{path}")
        return found[1].decode()

    def sizes(self, folder: PurePosixPath, prefix: str = "") -> dict[str, int]:
        script = f"""ls "$p/." >/dev/null; cd "$p"
            stat --printf '%f %s %n\\0' -- {shlex.quote(prefix)}* 2>/dev/null || [ $? = 1 ]"""
        try:
            listing = os.fsdecode(self._on(folder, script))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        rows = re.findall(r"([0-9a-f]{1,4}) ([0-9]{1,19}) ([^\0]+)\0", listing)
        return {name: int(size) for mode, size, name in rows if stat.S_ISREG(int(mode, 16))}

    def remove(self, path: PurePosixPath) -> None:
        self._on(path, 'rm -rf "$p"')

    def restrict(self, folder: PurePosixPath) -> Access | None:
        # The change fails for a link, for another account's folder, and on a read-only disk.
        script = f"""ls -d "$p/" >/dev/null; set +e
            (set -e; {_ENTER}
            case $(stat -c %A .) in
                ????????w?) ;; ?????w*) chmod o-rwx . ;; *) chmod go-rwx . ;;
            esac) 2>/dev/null
            stat -L -c "%a %u $(id -u)" "$p" """
        try:
            said = self._on(folder, script)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not (found := re.fullmatch(rb"([0-7]{1,4}) ([0-9]+) ([0-9]+)\n", said)):
            raise OSError(f"cannot read the mode of {self._host}:{folder}")
        return Access(int(found[1], 8), found[2] == found[3])

    def append(self, path: PurePosixPath, offset: int, piece: bytes, mode: int = 0o600) -> bool:
        script = f"""mkdir -p "${{p%/*/*}}/"; umask 077; mkdir -p "${{p%/*}}/"
            umask {0o777 & ~mode:o}
            if [ {offset:d} -gt 0 ] || [ -e "$p" ] || [ -h "$p" ]; then
                set -- $(stat -c '%h %s %F' "$p")
                [ "$1 $3" = "1 regular" ] && [ "$2" -ge {offset:d} ] || {{ echo unfit; exit; }}
            fi
            dd of="$p" bs=1M seek={offset:d} oflag=nofollow,nonblock,seek_bytes \\
                conv=notrunc{",nocreat" if offset else ""} status=none"""
        try:
            return not self._on(path, script, piece)
        except FileNotFoundError:
            return False

    def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        script = f"""{_REGULAR}; t={_quoted(target)}; sync "$p"
            if [ -d "$t" ]; then rm -rf "$t"; fi; mv -fT "$p" "$t"; sync "${{t%/*}}/" """
        self._on(path, script, b"", _HASH_SECONDS)

    def free(self, folder: PurePosixPath) -> int | None:
        try:
            said = self._on(folder, "stat -f -c '%b %a %S' \"$p\"")
        except FileNotFoundError:
            return None
        found = re.fullmatch(rb"[1-9][0-9]* ([0-9]+) ([0-9]+)\n", said)
        return int(found[1]) * int(found[2]) if found else None

    def entries(self, folder: PurePosixPath) -> dict[str, Entry]:
        script = f"""{_ENTER}; date +%s
            stat --printf '%f %s %Y %n\\0' -- * .[!.]* 2>/dev/null || [ $? = 1 ]"""
        try:
            now, _, listing = os.fsdecode(self._on(folder, script)).partition("\n")
        except FileNotFoundError:
            return {}
        rows = re.findall(r"([0-9a-f]{1,4}) ([0-9]{1,19}) (-?[0-9]{1,19}) ([^\0]+)\0", listing)
        return {
            name: Entry(int(mode, 16), int(size), int(now) - int(changed))
            for mode, size, changed, name in rows
        }

    def discard(self, folder: PurePosixPath, name: str) -> None:
        with suppress(FileNotFoundError):
            self._on(folder, f"{_ENTER}; rm -rf -- {shlex.quote(name)}", b"", _HASH_SECONDS)

    def _on(
        self, path: PurePosixPath, script: str, data: bytes = b"", seconds: float = SECONDS
    ) -> bytes:
        """Run a script about the file `$p`. It fails as the same call would here."""
        status, output, errors = self._call(f"set -e; p={_quoted(path)}\n{script}", data, seconds)
        if not status:
            return output
        if code := _ERRORS.get(errors.partition("\n")[0].rpartition(": ")[2]):
            raise OSError(code, os.strerror(code), f"{self._host}:{path}")
        raise OSError(f"{self._host}:{path}: {printable(errors, 300) or f'status {status}'}")

    def _call(
        self, script: str, data: bytes = b"", seconds: float = SECONDS
    ) -> tuple[int, bytes, str]:
        """Never tried twice: the script may have run although its reply was lost."""
        try:
            while not (session := self._idle.pop()).alive:
                pass
        except IndexError:
            session = Session(self._host)
        result = session.call(script, data, seconds)
        self._idle.append(session)
        return result


def _quoted(path: PurePosixPath) -> str:
    if not path.is_absolute():  # so that none is read as an option
        raise InputError(f"{path} is not an absolute path. Give the spool's whole path.")
    return shlex.quote(str(path))
