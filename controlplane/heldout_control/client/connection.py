"""HTTP to a control plane: verified TLS, no redirects, bounded replies, errors as local ones."""

import errno
import functools
import io
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_origin

import httpx
from pydantic import FailFast, TypeAdapter, ValidationError

from heldout import bounded_json
from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import Format, printable
from heldout_control.service.wire import Denied, Problem, is_loopback
from heldout_control.storage.file_store import Write

T = TypeVar("T")
MAX_REPLY_BYTES = 64 << 20
_MAX_REPLY_VALUES = 1_000_000
_MAX_PROBLEM_BYTES = 64 << 10
_PATIENCE = 150.0  # seconds of silence; the service may wait 60 for its database


class Connection:
    """Threads may share one."""

    def __init__(self, url: str, token: str | None = None, ca: Path | None = None) -> None:
        address = _checked(url)
        self.url = str(address).rstrip("/")
        if token is not None and not re.fullmatch("[!-~]+", token):
            raise Denied("the stored credential is damaged. Ask for a new invitation, and join.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._client = httpx.Client(
            base_url=f"{self.url}/v1",
            headers=headers | {"Accept-Encoding": "identity"},
            verify=_trusting(ca),
            follow_redirects=False,
            trust_env=not is_loopback(address.host),  # plain http must never go to a proxy
        )

    def close(self) -> None:
        self._client.close()

    def ask(
        self, kind: type[T], method: str, path: str, body: Format | None = None, **query: int
    ) -> T:
        """The JSON reply, as a `kind`."""
        reply = io.BytesIO()
        self.send(method, path, body, query, reply.write)
        try:
            said = bounded_json.read(reply.getvalue(), _MAX_REPLY_VALUES)
            value: T = _adapter(cast(Any, kind)).validate_python(said)
        except (EvidenceError, ValidationError):
            raise OSError(f"{self.url} did not answer as this release of heldout does") from None
        return value

    def send(
        self,
        method: str,
        path: str,
        body: Format | bytes | None = None,
        query: Mapping[str, int] = {},
        write: Write = len,
        *,
        limit: int = MAX_REPLY_BYTES,
        patience: float = _PATIENCE,
    ) -> None:
        """Passes the reply to `write`, piece by piece."""
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        try:
            with self._client.stream(
                method,
                path,
                params=query,
                content=body.model_dump_json() if isinstance(body, Format) else body,
                headers={} if body is None else {"Content-Type": kind},
                timeout=httpx.Timeout(patience, connect=15),
            ) as reply:
                if not reply.is_success:
                    raise self._refusal(reply)
                if not _copy(reply, write, limit):
                    raise OSError(f"{self.url} sent more than {limit} bytes in one reply")
        except httpx.HTTPError as error:
            said = printable(str(error), 200).rstrip(".") or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in said:
                raise InputError(
                    f"the certificate of {self.url} does not verify: {said}. Check the address "
                    "and this machine's clock. For a private CA, give its certificate with --ca."
                ) from None
            raise OSError(f"cannot reach {self.url}: {said}") from None

    def _refusal(self, reply: httpx.Response) -> Exception:
        status, body = reply.status_code, io.BytesIO()
        _copy(reply, body.write, _MAX_PROBLEM_BYTES)
        try:
            problem = Problem.parse(read_json(body.getvalue()))
        except EvidenceError:
            problem = None
        if status >= 500 or status in (408, 429):
            why = f": {problem.message.rstrip('.')}" if problem else ""
            said = f"{self.url} answered {status}{why}"
            return OSError(errno.ENOSPC, said) if status == 507 else OSError(said)
        if problem:
            return problem.raised()
        what = (
            "a redirect, which heldout does not follow" if status < 400 else "not as heldout does"
        )
        return InputError(f"{self.url} answered {status}, {what}. Check the address and any proxy.")


def _copy(reply: httpx.Response, write: Write, limit: int) -> bool:
    """Raw, so that nothing inflates past the limit. False if there was more."""
    for piece in reply.iter_raw():
        if (limit := limit - len(piece)) < 0:
            return False
        write(piece)
    return True


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    is_list = get_origin(kind) is list  # an error for each bad item could fill memory
    return TypeAdapter(Annotated[kind, FailFast()] if is_list else kind)


def _checked(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
        plain = address.host and not (address.userinfo or address.query or address.fragment)
        fits = plain and address.scheme in ("http", "https") and 0 <= (address.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        fits = False
    if not fits:
        raise InputError("that is not a control plane's address. Give it as https://HOST[:PORT].")
    if address.scheme == "http" and not is_loopback(address.host):
        raise InputError(
            f"plain http would show your credential on the way to {address.host}. Use https."
        )
    return address


def _trusting(ca: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(
            f"cannot use {ca} as a CA's certificate: {error.strerror}. Give a PEM file."
        ) from None
