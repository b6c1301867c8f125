"""Turns whatever stopped a request into a reply that names the cause."""

import sqlite3
from collections.abc import Mapping

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from heldout.errors import HeldoutError
from heldout.formats.base import printable
from heldout_control import logs
from heldout_control.service.wire import Problem
from heldout_control.storage.file_store import OverQuota, is_full


class Refusal(Exception):
    """Ends a request with this HTTP status, problem and headers."""

    def __init__(self, status: int, problem: Problem, headers: Mapping[str, str] = {}) -> None:
        self.status, self.problem, self.headers = status, problem, headers


def reply_to(error: Exception) -> Response:
    """Return the API's JSON reply to an error."""
    status, problem = explained(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(problem.model_dump_json(), status, headers, "application/json")


def explained(error: Exception) -> tuple[int, Problem]:
    """Return an error's HTTP status and problem. A storage fault or a bug is also logged."""
    if isinstance(error, Refusal):
        return error.status, error.problem
    if isinstance(error, OverQuota):
        return 413, Problem(error="limit", message=str(error))
    if isinstance(error, HeldoutError):
        return Problem.of(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        said = printable(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", 300)
        return 422, Problem(error="input", message=f"{said}. See /openapi.json.")
    if isinstance(error, HTTPException):  # not `unknown`, which speaks of a run or a dataset
        message = "the service has no such route. Check the address, and see /openapi.json."
        return error.status_code, Problem(error="input", message=message)
    if isinstance(error, OSError):
        return _storage(error.strerror or str(error), is_full(error))
    if isinstance(error, sqlite3.Error) and type(error) in (
        sqlite3.OperationalError,
        sqlite3.DatabaseError,
    ):
        return _storage(str(error), error.sqlite_errorcode == sqlite3.SQLITE_FULL)
    logs.event("bug", **logs.fault(error))
    message = "this is a bug in heldout. The operator's log says where."
    return 500, Problem(error="unavailable", message=message)


def _storage(cause: str, full: bool) -> tuple[int, Problem]:
    logs.event("storage-failed", cause=cause)
    message = (
        f"the control plane cannot use its storage ({printable(cause, 200)}). "
        "Repeat the request later, and tell the operator if it lasts."
    )
    return 507 if full else 503, Problem(error="unavailable", message=message)
