"""Which roles may use each route. The service does not start with a route that is not listed."""

from typing import get_args

from heldout_control.service.wire import Role

Roles = frozenset[Role] | None  # None: no credential is needed

_OPEN: Roles = None
_ANY: Roles = frozenset(get_args(Role))
_READERS: Roles = frozenset({"evaluator", "provider", "operator", "auditor"})
_OVERSEERS: Roles = frozenset({"operator", "auditor"})
_EVALUATOR: Roles = frozenset({"evaluator"})
_OWNERS: Roles = frozenset({"evaluator", "provider"})  # of datasets, and of offers
_COURIER: Roles = frozenset({"courier"})

ACCESS: dict[str, Roles] = {
    "GET /openapi.json": _OPEN,
    "GET /v1/health": _OPEN,
    "POST /v1/sign-in": _OPEN,
    "GET /": _OPEN,
    "GET /console": _OPEN,
    "GET /console/": _OPEN,
    "GET /console/sign-in": _OPEN,
    "GET /console/signed-out": _OPEN,
    "GET /console/static/{name}": _OPEN,
    "POST /console/sign-out": _READERS,
    "GET /console/runs": _READERS,
    "GET /console/runs/{number}": _READERS,
    "GET /console/runs/{number}/live": _READERS,
    "GET /console/runs/{number}/members/{name}": _READERS,
    "GET /console/runs/{number}/events/{kind}": _READERS,
    "GET /console/runs/{number}/report": _READERS,
    "GET /console/runs/{number}/bundle": _READERS,
    "POST /console/runs/{number}/cancel": frozenset({"evaluator", "operator"}),
    "GET /console/datasets": _READERS,
    "GET /console/datasets/{ciphertext}": _READERS,
    "GET /console/compare": _READERS,
    "GET /console/ledger": _READERS,
    "GET /console/sites": _READERS,
    "POST /v1/console/links": _READERS,
    "GET /v1/site": _ANY,
    "GET /v1/metrics": _OVERSEERS,
    "GET /v1/ledger/consistency": _READERS,
    "GET /v1/ledger/export": _READERS,
    "GET /v1/ledger/export/{ciphertext}": _READERS,
    "GET /v1/ledger/checkpoint": _READERS,
    "GET /v1/ledger/cosigned": _READERS,
    "GET /v1/ledger/offer": _READERS,
    "POST /v1/ledger/cosignatures": _OVERSEERS,
    "GET /v1/datasets": _READERS,
    "POST /v1/datasets": _OWNERS,
    "GET /v1/datasets/{ciphertext}": _READERS,
    "POST /v1/datasets/{ciphertext}/revoke": _OWNERS,
    "POST /v1/datasets/{ciphertext}/resume": _OWNERS,
    "GET /v1/offers/{terms}": frozenset({"evaluator", "operator", "auditor"}),
    "GET /v1/runs": _READERS,
    "POST /v1/runs": _EVALUATOR,
    "GET /v1/runs/{number}": _READERS,
    "POST /v1/runs/{number}/cancel": frozenset({"evaluator", "operator"}),
    "GET /v1/runs/{number}/plan": _READERS,
    "POST /v1/runs/{number}/approval": frozenset({"provider"}),
    "GET /v1/runs/{number}/bundle": _READERS,
    "GET /v1/blobs/{digest}": _OWNERS,
    "PUT /v1/blobs/{digest}": _OWNERS,
    "POST /v1/blobs/{digest}/commit": _OWNERS,
    "GET /v1/broker/cases": _OWNERS,
    "POST /v1/broker/answers": _OWNERS,
    "POST /v1/broker/keys": _OWNERS,
    "GET /v1/courier/work": _COURIER,
    "POST /v1/courier/reports": _COURIER,
    "GET /v1/courier/blobs/{digest}": _COURIER,
    "GET /v1/courier/runs/{number}/plan": _COURIER,
    "POST /v1/courier/runs/{number}/claim": _COURIER,
    "POST /v1/courier/runs/{number}/events": _COURIER,
    "POST /v1/courier/runs/{number}/key": _COURIER,
    "POST /v1/courier/runs/{number}/close": _COURIER,
    "GET /v1/courier/results/{digest}": _COURIER,
    "PUT /v1/courier/results/{digest}": _COURIER,
    "POST /v1/courier/results/{digest}/commit": _COURIER,
}
