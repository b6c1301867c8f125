"""The routes about the service itself: schema, health, sign-in and metrics."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from heldout_control import logs
from heldout_control.service import guard, wire
from heldout_control.service.guard import Served

router = guard.router("", "service")


@router.get("/openapi.json", include_in_schema=False)
def schema(request: Request) -> Response:
    """Return the API's OpenAPI description."""
    return JSONResponse(request.app.openapi())


@router.get("/v1/health")
async def health() -> wire.Health:
    """Show that the process answers. This touches no storage."""
    return wire.Health()


@router.post("/v1/sign-in")
def sign_in(body: wire.SignIn, service: Served) -> wire.Welcome:
    """Exchange an invitation code for a credential.

    Both keys sign the canonical JSON of
    `["heldout sign-in v1", code, token_digest, evaluator, broker]`.
    """
    caller = service.credentials.sign_in(body)
    logs.event("signed-in", caller=caller.name, role=caller.role, expires=caller.expires)
    return wire.Welcome(name=caller.name, role=caller.role, expires=caller.expires)


@router.get("/v1/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(request.app.state.metrics.text(), media_type="text/plain; version=0.0.4")
