"""What the console asks of a browser: its cookie, the policy of every page, and no forgery."""

import secrets
from typing import Any
from urllib.parse import parse_qs

from fastapi import Request, Response

from heldout_control.console.sessions import SESSION_SECONDS, Session
from heldout_control.service.problems import Refusal
from heldout_control.service.wire import Problem

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def is_console(path: str) -> bool:
    """Whether a path belongs to the console, which takes a cookie, and not to the API."""
    return path in ("/", "/console") or path.startswith("/console/")


def cookie(request: Request) -> str:
    """Return the session cookie that the browser sent, or an empty string."""
    return request.cookies.get(_attributes(request)["key"], "")


def remember(request: Request, response: Response, session: Session) -> None:
    """Set the session's cookie in the browser."""
    response.set_cookie(value=session.cookie, max_age=SESSION_SECONDS, **_attributes(request))


def forget(request: Request, response: Response) -> None:
    """Delete the session's cookie from the browser."""
    response.delete_cookie(**_attributes(request))


def _attributes(request: Request) -> dict[str, Any]:
    tls = request.app.state.tls
    # Browsers share cookies between ports, so two consoles on one host need two names.
    port = request.headers.get("host", "").rpartition(":")[2]
    name = f"heldout-{port}" if port.isascii() and port.isdecimal() else "heldout"
    return {
        "key": f"__Secure-{name}" if tls else name,
        "path": "/console",
        "secure": tls,
        "httponly": True,
        "samesite": "lax",  # "strict" would drop it after a link from any other site
    }


def refuse_forgery(request: Request, session: Session, body: bytes) -> None:
    """Raise Refusal unless the request came from one of our pages, with this session's token."""
    headers = request.headers
    # With no referrer, a form's Origin is "null". So the browser's own word comes first.
    if "sec-fetch-site" in headers:
        ours = headers["sec-fetch-site"] == "same-origin"
    else:
        scheme = "https" if request.app.state.tls else "http"
        ours = headers.get("origin") == f"{scheme}://{headers.get('host')}"
    given = parse_qs(body.decode(errors="replace")).get("csrf", [""])[0]
    if not (ours and secrets.compare_digest(given.encode(), session.csrf.encode())):
        message = (
            "that request did not come from a page of this session, so nothing was changed. "
            "Reload the page and try again."
        )
        raise Refusal(403, Problem(error="denied", message=message))
