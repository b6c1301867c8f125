"""The routes round the pages: the way in, the way out, and the static files."""

from pathlib import Path
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from starlette.exceptions import HTTPException

from heldout.encoding import sha256
from heldout_control import logs
from heldout_control.console import browser, rendering
from heldout_control.service import guard, wire

router = guard.router("", "console")
_STATIC = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@router.post("/v1/console/links")
def link(request: Request) -> wire.ConsoleLink:
    """Make a code with which `/console/sign-in?code=CODE` signs one browser in, once.

    The session has the caller's role.
    """
    code = request.app.state.sessions.offer(sha256(guard.bearer(request).encode()))
    return wire.ConsoleLink(code=code)


@router.get("/")
@router.get("/console")
@router.get("/console/")
async def start() -> Response:
    """Redirect to the list of runs."""
    return RedirectResponse("/console/runs", 303)


@router.get("/console/sign-in")
def sign_in(request: Request, code: str = "", run: Annotated[int, Query(ge=0)] = 0) -> Response:
    """Exchange a link's code for a session, and redirect so that it leaves the address bar."""
    session = request.app.state.sessions.begin(code)
    request.app.state.sessions.end(browser.cookie(request))
    logs.event("console-signed-in", caller=session.caller.name, role=session.caller.role)
    response = RedirectResponse(f"/console/runs/{run}" if run else "/console/runs", 303)
    browser.remember(request, response, session)
    return response


@router.post("/console/sign-out")
def sign_out(request: Request) -> Response:
    request.app.state.sessions.end(request.state.session.cookie)
    response = RedirectResponse("/console/signed-out", 303)
    browser.forget(request, response)
    return response


@router.get("/console/signed-out")
def signed_out(request: Request) -> Response:
    return rendering.page(request, "refusal.html", status=401, title="Signed out", message="")


@router.get("/console/static/{name}")
def static(name: str) -> Response:
    """Serve one of the console's own style sheets, scripts or icons."""
    if not (path := _STATIC.get(name)):
        raise HTTPException(404)
    return FileResponse(path, media_type=_TYPES.get(path.suffix))
