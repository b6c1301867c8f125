"""Puts the application together. Every request is answered, logged and counted here."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heldout_control import logs
from heldout_control.console import browser, frame_routes, list_routes, rendering
from heldout_control.console.diagram import routes as run_routes
from heldout_control.console.sessions import Sessions
from heldout_control.service import courier_routes, evaluator_routes, service_routes, witness_routes
from heldout_control.service.access import ACCESS
from heldout_control.service.guard import GuardedRoute, Service, address
from heldout_control.service.metrics import Metrics
from heldout_control.service.problems import explained, reply_to

ROUTERS = (
    service_routes.router,
    evaluator_routes.router,
    evaluator_routes.blobs,
    witness_routes.router,
    courier_routes.router,
    courier_routes.results,
    frame_routes.router,
    list_routes.router,
    run_routes.router,
)


def build(
    service: Service, home: Path, routers: Sequence[APIRouter] = ROUTERS, *, tls: bool = False
) -> FastAPI:
    """Make the application. Raises LookupError if a route lacks the guard or its roles.

    `tls` says that browsers reach it over TLS, its own or a proxy's.
    """
    app = _Api(title="heldout", version="1", openapi_url=None, redirect_slashes=False)
    for route in (route for router in routers for route in router.routes):
        if not (isinstance(route, GuardedRoute) and route.key in ACCESS):
            raise LookupError(f"{route} must come from guard.router, and be listed in ACCESS")
        app.router.routes.append(route)
    app.state.service, app.state.metrics = service, Metrics(service, home)
    app.state.sessions, app.state.tls = Sessions(home, service.credentials), tls
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_middleware(_Watched, metrics=app.state.metrics)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if not browser.is_console(request.scope["path"]):
        return reply_to(error)
    status, problem = explained(error)
    message = problem.message
    if isinstance(error, HTTPException | RequestValidationError):  # those speak of the API
        message = "the console has no page for that request. Check the address."
    return rendering.refusal(request, status, message, getattr(error, "headers", None) or {})


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With each route's credential and roles, from the table that enforces them."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for method, operation in operations.items():
                if (roles := ACCESS[f"{method.upper()} {path}"]) is not None:
                    operation |= {"security": [{"token": []}], "x-roles": sorted(roles)}
        return schema


class _Watched:
    """Logs the route's pattern, never the path, a header or a body: any might hold a secret."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, state = time.monotonic(), 0, scope.setdefault("state", {})

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
                headers.update(browser.HEADERS)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            if status:  # half sent: the server cuts the connection, so that the client knows
                raise
            await (await _refuse(Request(scope), error))(scope, receive, watch)
        finally:
            route, seconds = state.get("route", "none"), time.monotonic() - began
            self._metrics.observe(route, status, seconds)
            fields = {"route": route, "status": status, "ms": round(seconds * 1000, 1)}
            if caller := state.get("caller"):
                fields |= {"caller": caller.name, "role": caller.role}
                number = scope["path_params"].get("number", "")
                fields |= {"run": int(number)} if number.isdecimal() and len(number) < 16 else {}
            logs.event("request", **fields, address=address(Request(scope)))
