"""Renders the console's templates. Every value is escaped, and a missing one is an error."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("heldout_control.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TITLES = {401: "Sign in", 403: "Not allowed", 404: "Not found", 429: "Too many requests"}


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _commands(text: str) -> Markup:
    """Messages are worded for a terminal, with commands in backticks."""
    pieces = re.split(r"`([^`]+)`", text)
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if n % 2 else escape(p) for n, p in enumerate(pieces))


templates.filters.update(when=_when, commands=_commands)


def page(request: Request, template: str, /, **context: Any) -> HTMLResponse:
    """Render a template with `context`, `path` and `session`, which is None if signed out."""
    shared = {"session": getattr(request.state, "session", None), "path": request.scope["path"]}
    return HTMLResponse(templates.get_template(template).render(shared | context))


def refusal(
    request: Request, status: int, message: str, headers: Mapping[str, str]
) -> HTMLResponse:
    """Render the page that says why a request was refused."""
    title = _TITLES.get(status, "That did not work")
    response = page(request, "refusal.html", status=status, title=title, message=message)
    response.status_code = status
    response.headers.update(headers)
    return response
