"""A real `heldout serve`: who may do what, and that it behaves as the local control plane does."""

import base64
import os
import re
import secrets
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.checks import not_a_server_error

from heldout import bundle, statements
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.errors import HeldoutError, InputError, ReasonError
from heldout.formats.record import Member, Stop
from heldout.verdict import result
from heldout_control.client.remote import Denied
from heldout_control.console.browser import is_console
from heldout_control.evaluator_view import EvaluatorView as LocalView
from heldout_control.interface import NotFound, Report
from heldout_control.keys.broker import Broker
from heldout_control.service import app, evaluator_routes
from heldout_control.service.access import ACCESS
from heldout_control.storage import file_store
from office import Asker, Office, changed, denial, keys_given
from rig import Desk, until
from service_rig import Served

ROLES = ("operator", "evaluator", "courier", "auditor", "provider")
NOTHING = "0" * 64


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("service")))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    return office


@pytest.fixture(scope="module")
def served(office):
    with Served(office.home.path) as served:
        yield served


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def parties(office, served):
    """The evaluator is the owner of run 1."""
    parties = {role: served.party(f"the-{role}", role) for role in ROLES if role != "evaluator"}
    trust = office.home.path / "trust.toml"
    trust.write_text(trust.read_text().replace('name = "evaluator"', 'name = "alice"'))
    return parties | {"evaluator": served.party("alice", "evaluator", office.home.key("evaluator"))}


@pytest.fixture(scope="module")
def bob(served):
    return served.party("bob", "evaluator")


def register(office, party, **fields):
    """A plan for a new dataset of this evaluator's, whose key they hold themselves."""
    own = {"broker": party.broker.public.id, "key_holder": "evaluator"}
    own |= {"signers": [party.evaluator.public.id], "ciphertext": secrets.token_hex(32)}
    envelope = statements.sign(party.evaluator, changed(office.resolved.terms, **own | fields))
    view = party.desk.register(envelope, None)
    return changed(office.plan, terms=view.terms, ciphertext=view.ciphertext), envelope


def broker_of(office, party, envelope, folder):
    storage = age.generate_identity()
    broker = Broker(
        folder / "broker.sqlite", lambda: party.broker, lambda: office.home.trust, storage
    )
    broker.hold(envelope, age.encrypt(broker.recipient, b"the data key"))
    return broker


def test_every_route_is_in_the_table_and_few_are_open(http):
    assert sorted(route.key for router in app.ROUTERS for route in router.routes) == sorted(ACCESS)
    opened = {route for route, roles in ACCESS.items() if roles is None}
    assert opened == {"GET /openapi.json", "GET /v1/health", "POST /v1/sign-in"} | {
        "GET /",
        *(f"GET /console{rest}" for rest in ("", "/", "/sign-in", "/signed-out", "/static/{name}")),
    }
    assert [http.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]


def test_the_table_gives_each_role_no_more_than_its_part():
    may = {role: {r for r, roles in ACCESS.items() if role in (roles or ())} for role in ROLES}
    couriers = {route for route in ACCESS if " /v1/courier/" in route}
    assert may["courier"] == couriers | {"GET /v1/site"}
    assert not couriers & (may["operator"] | may["evaluator"] | may["auditor"])
    cosign = "POST /v1/ledger/cosignatures"
    changes = {route for route in may["auditor"] if not route.startswith("GET ")}
    assert changes == {cosign, "POST /v1/console/links", "POST /console/sign-out"}
    cancels = {f"POST /{front}/runs/{{number}}/cancel" for front in ("v1", "console")}
    assert may["operator"] == may["auditor"] | cancels
    assert may["auditor"] - may["evaluator"] == {cosign, "GET /v1/metrics"}
    assert may["evaluator"] - may["provider"] == cancels | {
        "POST /v1/runs",
        "GET /v1/offers/{terms}",
    }
    assert may["provider"] - may["evaluator"] == {"POST /v1/runs/{number}/approval"}


@pytest.mark.parametrize("route", [r for r in ACCESS if not is_console(r.split()[1])])
def test_each_route_with_each_role_and_with_none(http, parties, route):
    method, pattern = route.split()
    path, roles = (
        pattern.format(number=1, digest=NOTHING, ciphertext=NOTHING, terms=NOTHING),
        ACCESS[route],
    )
    callers = {role: party.headers for role, party in parties.items()}
    callers |= {"none": {}, "false": {"Authorization": "Bearer heldout_false"}}
    for role, headers in callers.items():
        status = http.request(method, path, headers=headers).status_code
        if roles is None or role in roles:
            assert status in (200, 404, 422), role
        else:
            assert status == (403 if role in ROLES else 401), role


def test_one_evaluator_neither_sees_nor_touches_anothers(office, parties, bob, tmp_path):
    alice = parties["evaluator"]
    plan, envelope = register(office, alice)
    asker = Asker(office, plan)
    assert asker.ask() is None
    (case,) = (case for case in alice.desk.key_cases() if case.run == asker.number)
    release = broker_of(office, alice, envelope, tmp_path).decide(case)
    own = bob.desk.admit(statements.sign(bob.evaluator, office.fresh(register(office, bob)[0])))
    before = office.plane.ledger.size()
    for attempt in (
        lambda desk: desk.status(asker.number),
        lambda desk: desk.cancel(asker.number),
        lambda desk: desk.write_bundle(1, tmp_path / "theirs.zip"),
        lambda desk: desk.dataset(plan.ciphertext),
        lambda desk: desk.revoke(plan.ciphertext),
        lambda desk: desk.resume(plan.ciphertext, office.resumption(plan.terms, 9)),
        lambda desk: desk.admit(statements.sign(bob.evaluator, office.fresh(plan))),
        lambda desk: desk.admit(office.plane.plan(1)),
        lambda desk: desk.log_answer(release, 0),
        lambda desk: desk.give_key(release, "AAAA"),
    ):
        with pytest.raises(NotFound):
            attempt(bob.desk)
    with pytest.raises(HeldoutError, match="not trusted"):
        bob.desk.register(envelope, None)
    assert office.plane.ledger.size() == before
    assert [status.run for status in bob.desk.runs()] == [own]
    assert (len(bob.desk.datasets()), bob.desk.key_cases()) == (1, [])
    assert own not in [status.run for status in alice.desk.runs()]
    assert "alice" not in bob.desk.site_view().model_dump_json()
    assert not (tmp_path / "theirs.zip").exists()

    assert {1, own} <= {status.run for status in parties["auditor"].desk.runs()}
    with pytest.raises(Denied, match="has the role auditor"):
        parties["auditor"].desk.cancel(own)
    assert parties["operator"].desk.cancel(own).reason == "cancelled"


def test_an_upload_resumes_and_is_the_senders_own(parties, bob):
    data = os.urandom(file_store.PIECE + 1000)
    digest, blobs = sha256(data), parties["evaluator"].desk.blobs
    blobs.append(digest, 0, data[:500])
    assert (blobs.held(digest).size, bob.desk.blobs.held(digest).size) == (500, 0)
    bob.desk.blobs.append(digest, 0, b"spoilt")
    with pytest.raises(InputError, match="changed on its way"):
        bob.desk.blobs.commit(digest)
    file_store.upload(blobs, digest, lambda write: write(data))
    read = parties["courier"].courier.read_blob
    assert read(digest, 0, len(data)) + read(digest, file_store.PIECE, len(data)) == data


def test_a_piece_sent_during_a_commit_cannot_change_the_file(office, bob):
    data = os.urandom(32 << 20)
    digest, blobs = sha256(data), bob.desk.blobs
    blobs.append(digest, 0, data)
    with ThreadPoolExecutor(1) as pool:
        committing = pool.submit(blobs.commit, digest)
        blobs.held(digest)  # lets the commit get ahead
        while not committing.done():
            blobs.append(digest, 0, b"other bytes")
    path = office.plane.blobs.path(digest)
    assert committing.exception() or sha256(path.read_bytes()) == digest


def outcome(call, plane):
    try:
        return call(plane)
    except HeldoutError as error:
        return type(error), str(error)


def test_the_remote_desk_answers_as_the_local_one(office, parties, tmp_path, monkeypatch):
    monkeypatch.setattr("heldout_control.service.wire.PAGE", 2)
    alice, plan = parties["evaluator"], office.dataset()
    local = LocalView(office.plane, alice.evaluator.public.id)
    signed = [statements.sign(alice.evaluator, office.fresh(plan)) for _ in range(3)]
    numbers = [alice.desk.admit(envelope) for envelope in signed]
    calls = [
        lambda desk: desk.site_view(),
        lambda desk: desk.datasets(),
        lambda desk: desk.dataset(plan.ciphertext),
        lambda desk: desk.dataset("../runs"),
        lambda desk: desk.admit(signed[0]),
        lambda desk: desk.admit(b"{}"),
        lambda desk: desk.register(b"", None),
        lambda desk: desk.runs(),
        lambda desk: desk.runs(numbers[-1], 3),
        lambda desk: desk.status(1),
        lambda desk: desk.status(-1),
        lambda desk: desk.status(2**70),
        lambda desk: desk.cancel(numbers[0]),
        lambda desk: desk.write_bundle(numbers[0], tmp_path / "early.zip"),
        lambda desk: desk.consistency(1),
        lambda desk: desk.consistency(10**9),
        lambda desk: desk.key_cases(),
        lambda desk: desk.log_answer(b"junk", 0),
        lambda desk: desk.blobs.held("junk"),
        lambda desk: desk.blobs.append(NOTHING, 9, b"gap"),
        lambda desk: desk.blobs.commit(NOTHING),
        lambda desk: desk.resume(plan.ciphertext, office.resumption(plan.terms, 3)),
        lambda desk: desk.resume(plan.ciphertext, office.resumption(plan.terms, 2)),
        lambda desk: desk.revoke(plan.ciphertext),
    ]
    for index, call in enumerate(calls):
        assert outcome(call, alice.desk) == outcome(call, local), index


def test_the_remote_courier_answers_as_the_local_one(office, parties):
    remote, asker = parties["courier"].courier, Asker(office, office.dataset())
    number, request, other = asker.number, asker.request(), asker.request()
    calls = [
        lambda plane: plane.work().runs,
        lambda plane: plane.work(number).runs,
        lambda plane: plane.work(10**6),
        lambda plane: plane.plan(number),
        lambda plane: plane.read_blob(NOTHING, 0, 1),
        lambda plane: plane.claim(number, "first"),
        lambda plane: plane.claim(number, "second"),
        lambda plane: plane.note(number, "submitted"),
        lambda plane: plane.note(1, "submitted", job=asker.job),
        lambda plane: plane.request_key(number, request),
        lambda plane: plane.request_key(number, other),
        lambda plane: plane.close(number, {}, asker.job, None, NOTHING),
    ]
    for index, call in enumerate(calls):
        assert outcome(call, remote) == outcome(call, office.plane), index
    remote.report({number: Report(doing="waiting", pending_reason="Priority")})
    assert office.home.view.status(number).report.pending_reason == "Priority"
    assert remote.note(number, "stopping", stop=Stop(reason="cancelled"))
    with pytest.raises(ReasonError) as stopped:
        remote.request_key(number, request)
    assert stopped.value.code == "cancelled"
    assert remote.close(number, request, asker.job) == office.plane.close(number, {}, None)


def test_a_fetched_bundle_verifies(office, parties, tmp_path):
    parties["auditor"].desk.write_bundle(1, tmp_path / "remote.zip")
    office.home.view.write_bundle(1, tmp_path / "local.zip")
    read = bundle.read(tmp_path / "remote.zip")
    assert read == bundle.read(tmp_path / "local.zip")
    verdict = result.verify(read.content, read.digests, office.home.trust)
    assert (verdict.verified, verdict.outcome) == (True, "succeeded")


def test_a_large_bundle_is_never_held_whole(tmp_path):
    with (tmp_path / "results").open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    sent = sum(map(len, evaluator_routes._zipped({Member.RESULTS: tmp_path / "results"})))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20 < 64 << 20 < sent


def test_an_evaluators_broker_releases_through_the_service(office, parties, tmp_path):
    alice, courier = parties["evaluator"], parties["courier"].courier
    plan, envelope = register(office, alice)
    asker, broker = Asker(office, plan), broker_of(office, alice, envelope, tmp_path)
    request = asker.request()
    assert courier.request_key(asker.number, request) is None
    (case,) = (case for case in alice.desk.key_cases() if case.run == asker.number)
    broker.deliver(alice.desk, broker.decide(case))
    wrapped = base64.b64decode(courier.request_key(asker.number, request).wrapped_key)
    assert age.decrypt(asker.identity, wrapped) == b"the data key"


def test_fifty_racing_requests_for_the_last_release_give_one_key(office, parties):
    plan, courier = office.dataset(max_runs=2), parties["courier"].courier
    first, *racers = (Asker(office, plan) for _ in range(51))
    assert courier.request_key(first.number, first.request()).wrapped_key
    start = threading.Barrier(len(racers))

    def ask(asker):
        request = asker.request()
        start.wait()
        return courier.request_key(asker.number, request)

    with ThreadPoolExecutor(len(racers)) as pool:
        answers = list(pool.map(ask, racers))
    refused = [denial(answer) for answer in answers if not answer.wrapped_key]
    assert (len(refused), len(set(refused))) == (49, 1)
    assert keys_given(office.home, plan.terms) == (2, 2)


def test_the_log_holds_no_token_code_or_key(office, served, http, parties):
    code, alice = served.invite("carol", "auditor"), parties["evaluator"]
    data_key = age.encrypt(office.home.broker.recipient, b"a secret")
    terms = changed(office.resolved.terms, ciphertext=secrets.token_hex(32))
    alice.desk.register(statements.sign(alice.evaluator, terms), data_key)
    asker = Asker(office, office.dataset())
    wrapped = parties["courier"].courier.request_key(asker.number, asker.request()).wrapped_key
    replies = [
        http.post("/v1/sign-in", json={"code": code}),
        http.get(f"/v1/runs/{alice.token}?token={code}", headers=alice.headers),
        http.get(f"/{code}", headers={"User-Agent": alice.token}),
    ]
    until(lambda: served.events()[-1].get("route") == "none")
    seen = served.log.read_text() + "".join(reply.text for reply in replies)
    seen += http.get("/v1/metrics", headers=parties["auditor"].headers).text
    for secret in (wrapped, base64.b64encode(data_key).decode()):
        assert secret[60:90] not in seen
    assert not re.search("(heldout|invite)_[0-9a-f]{16}|AGE-SECRET|PRIVATE KEY", seen)
    wanted = {"route": "POST /v1/courier/runs/{number}/key", "run": asker.number, "status": 200}
    assert any(wanted.items() <= event.items() for event in served.events())


def test_metrics_follow_the_ledger(office, http, parties):
    def scrape():
        text = http.get("/v1/metrics", headers=parties["operator"].headers).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {(s.name.removeprefix("heldout_"), *s.labels.values()): s.value for s in samples}

    before = scrape()
    Asker(office, office.dataset()).ask()
    after = scrape()
    for name in (("open_runs", "running"), ("key_releases",), ("datasets", "open")):
        assert after[name] == before[name] + 1
    assert after["ledger_events",] == office.plane.ledger.size()
    assert after["recorded_runs", "succeeded"] == 1
    assert after["requests_total", "GET /v1/metrics", "200"] >= 1


@pytest.fixture(scope="module")
def schema(http):
    return schemathesis.openapi.from_dict(http.get("/openapi.json").json())


@pytest.mark.parametrize("route", [route for route in ACCESS if "/v1/" in route])
def test_schemathesis_finds_no_500(office, served, parties, schema, route):
    method, path = route.split()
    role = "evaluator" if "evaluator" in (ACCESS[route] or ROLES) else min(ACCESS[route])
    operation, statuses = schema[path][method], []
    # Generated names are nearly all unknown, so every other case gets a real one.
    real = {"ciphertext": (plan := office.dataset()).ciphertext, "digest": secrets.token_hex(32)}
    real["number"] = Asker(office, plan).number
    real["terms"] = plan.terms
    valid, invalid = (
        operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
    )
    takes_input = "requestBody" in operation.definition.raw or "{number}" in path

    @seed(5)
    @settings(
        max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(valid | invalid if takes_input else valid)
    def attempt(case):
        if len(statuses) % 2 and case.path_parameters:
            case.path_parameters = {name: real[name] for name in case.path_parameters}
        reply = case.call(base_url=served.url, headers=parties[role].headers)
        statuses.append(reply.status_code)
        case.validate_response(reply, checks=[not_a_server_error])

    attempt()
    assert set(statuses) - {401, 403, 429}
