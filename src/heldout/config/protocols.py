"""The named protocols: which requests the relay admits, and how it tells that a model is ready.

Only inference and the read-only metadata that stock clients ask for are admitted. Routes that
load, unload, save or configure anything are not.
"""

import re
from typing import Literal

Protocol = Literal["openai", "kserve", "mlflow"]

# One path segment that no client would escape or resolve: the relay matches paths exactly.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def routes(protocol: Protocol, name: str | None) -> list[str]:
    """The admitted requests, with the main inference route first."""
    match protocol:
        case "openai":
            return [
                "POST /v1/chat/completions",
                "POST /v1/completions",
                "POST /v1/embeddings",
                "POST /v1/responses",
                "GET /v1/models",
            ]
        case "kserve":
            model = _kserve_path(name)
            return [
                f"POST {model}/infer",
                f"GET {model}",
                f"GET {model}/ready",
                "GET /v2",
                "GET /v2/health/live",
                "GET /v2/health/ready",
            ]
        case "mlflow":
            return ["POST /invocations", "GET /ping", "GET /health", "GET /version"]


def ready(protocol: Protocol, name: str | None) -> list[str]:
    """Paths that must all answer GET with 200. After "?", having no such route will do too."""
    match protocol:
        case "openai":
            # Some servers list their models while still loading, and some have neither route.
            return ["?/health", "?/v1/models"]
        case "kserve":
            return [f"{_kserve_path(name)}/ready"]
        case "mlflow":
            return ["/ping"]


def _kserve_path(name: str | None) -> str:
    if name is None:
        raise ValueError("the kserve protocol needs model.name, the name that the server gives it")
    if not _NAME.fullmatch(name):
        raise ValueError(
            "for kserve, model.name takes letters, digits, '_' and, after the first, '.' and '-'"
        )
    return f"/v2/models/{name}"
