"""What a request passes before its handler runs: size, credential, rate, role and nesting.

The API takes a bearer token alone. The console takes its cookie alone, and refuses forged changes.
"""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError
from heldout_control import logs
from heldout_control.console import browser
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.plane import ControlPlane
from heldout_control.service import limits
from heldout_control.service.access import ACCESS
from heldout_control.service.credentials import Credential, Credentials
from heldout_control.service.problems import Refusal
from heldout_control.service.wire import Denied, Problem, Role

_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused"},
    "5XX": {"model": Problem, "description": "Repeat the request later"},
}


@dataclass(frozen=True)
class Service:
    """What the routes work on: the control plane, the credentials and the rate limits."""

    plane: ControlPlane
    credentials: Credentials
    rates: limits.Rates = field(default_factory=limits.Rates)


def router(prefix: str, tag: str) -> APIRouter:
    """Make a router whose every route is guarded."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=GuardedRoute,
        responses=_REFUSALS,
        generate_unique_id_function=lambda route: f"{tag}_{route.name}",
    )


class GuardedRoute(APIRoute):
    """A route whose handler runs only once the request has passed every check."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.include_in_schema &= not browser.is_console(path)

    @property
    def key(self) -> str:
        """The route's name in `ACCESS`, the log and the metrics."""
        return " ".join([*sorted(self.methods or ()), self.path])

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            request.state.route = self.key
            return await handle(await self._admitted(request))

        return guarded

    async def _admitted(self, request: Request) -> Request:
        roles, rates = ACCESS[self.key], request.app.state.service.rates
        console = browser.is_console(self.path)
        limit = limits.body_limit(request.method, self.path, open_to_all=roles is None)
        # Strangers cannot make us hold much: a body is small, or is read after authentication.
        body, chunked = None, "transfer-encoding" in request.headers
        if int(request.headers.get("content-length", 0)) > limit:
            raise limits.too_large(limit)
        if chunked and (body := await limits.read_body(request, limits.SMALL_BODY)) is None:
            raise limits.too_large(limits.SMALL_BODY, "a body without Content-Length")
        if roles is None:
            (rates.public if request.method == "GET" else rates.sign_in).spend(address(request))
        else:
            await _authorise(request, roles, console)
        if body is None and (body := await limits.read_body(request, limit)) is None:
            raise limits.too_large(limit)
        if console and request.method != "GET":
            browser.refuse_forgery(request, request.state.session, body)
        content = await run_in_threadpool(_parsed, body) if self.body_field and body else None
        return _Read(request, body, content)


class _Read(Request):
    """A request whose body has been read within the limits."""

    def __init__(self, request: Request, body: bytes, content: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._checked = body, content

    async def body(self) -> bytes:
        return self._checked[0]

    async def json(self) -> Any:
        return self._checked[1]


def _parsed(body: bytes) -> Any:
    try:
        return read_json(body)
    except EvidenceError as error:
        raise InputError(f"the body is refused: {error}. See /openapi.json.") from None


def address(request: Request) -> str:
    """Return the caller's network address, or an empty string."""
    return request.client.host if request.client else ""


def bearer(request: Request) -> str:
    """Return the request's bearer token. Raises Denied if it has none."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Denied("this needs a credential. Get an invitation, and run `heldout join`.")
    return token.strip()


async def _authorise(request: Request, roles: frozenset[Role], console: bool) -> None:
    service: Service = request.app.state.service
    try:
        if console:
            check = request.app.state.sessions.check
            request.state.session = await run_in_threadpool(check, browser.cookie(request))
            caller = request.state.session.caller
        else:
            caller = await run_in_threadpool(service.credentials.check, bearer(request))
    except Denied:
        # Only failures count, so a stranger cannot lock out others at the same address.
        # A signed-out tab may go on asking, and must go on hearing why it is refused.
        (service.rates.public if console else service.rates.failures).spend(address(request))
        raise
    except InputError as error:
        logs.event("trust-file-unusable", cause=str(error).partition("\n")[0])
        raise OSError("its trust file needs correcting") from None
    request.state.caller = caller
    (service.rates.console if console else service.rates.credential).spend(caller.name)
    if caller.role not in roles:
        message = (
            f"this is for the role {' or '.join(sorted(roles))}, and {caller.name} has the role "
            f"{caller.role}. Use a home that joined with that role."
        )
        raise Refusal(403, Problem(error="denied", message=message))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(request: Request) -> Credential:
    caller: Credential = request.state.caller
    return caller


Served = Annotated[Service, Depends(_service)]
Caller = Annotated[Credential, Depends(_caller)]


async def _plane(service: Served) -> ControlPlane:
    return service.plane


async def _view(service: Served, caller: Caller) -> EvaluatorView:
    """Other roles see everything, on the routes that `ACCESS` gives them."""
    return EvaluatorView(service.plane, caller.owner)


Plane = Annotated[ControlPlane, Depends(_plane)]
CallersView = Annotated[EvaluatorView, Depends(_view)]
