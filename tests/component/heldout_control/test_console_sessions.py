"""Who gets into the console, what they see there, and what a browser cannot be made to do."""

import asyncio
import json
import re
import secrets
import time
from contextlib import suppress

import httpx
import pytest
from click.testing import CliRunner

from console_rig import CHANGES, PRIVATE, ROUTES, SAME_ORIGIN, address, csrf
from heldout import statements
from heldout.errors import InputError
from heldout_cli.commands.operator.service import console_command
from heldout_control.client.remote import Denied
from heldout_control.console import sessions
from heldout_control.service import app
from heldout_control.service.access import ACCESS
from heldout_control.service.guard import Service
from heldout_control.service.problems import Refusal
from office import Office, changed
from rig import Desk, until
from service_rig import Served


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("sessions")), name="alices-run")
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    return office


@pytest.fixture(scope="module")
def served(office):
    with Served(office.home.path) as served:
        yield served


@pytest.fixture(scope="module")
def parties(office, served):
    """The evaluator is the owner of run 1."""
    parties = {role: served.party(f"an-{role}", role) for role in ("operator", "auditor")}
    trust = office.home.path / "trust.toml"
    trust.write_text(trust.read_text().replace('name = "evaluator"', 'name = "alice"'))
    return parties | {"evaluator": served.party("alice", "evaluator", office.home.key("evaluator"))}


@pytest.fixture
def stranger(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=60) as client:
        yield client


def signed_in(client):
    return {200: True, 401: False}[client.get("/console/runs").status_code]


def cookie(client):
    ((name, value),) = client.cookies.items()
    return {"Cookie": f"{name}={value}"}


@pytest.mark.parametrize("route", PRIVATE)
def test_each_route_with_each_role_and_with_none(office, served, parties, stranger, route):
    method, path = route.split()[0], address(route, 1, office.plan.ciphertext)
    assert "courier" not in ACCESS[route]
    for role, party in parties.items():
        with served.console(party) as client:
            form = {"csrf": csrf(client)} if method == "POST" else None
            status = client.request(method, path, data=form, headers=SAME_ORIGIN).status_code
            assert status in ((200, 303) if role in ACCESS[route] else (403,)), role
    false = {"Cookie": f"heldout-{served.port}={'0' * 40}"}
    for headers in ({}, false, parties["operator"].headers):
        reply = stranger.request(method, path, headers=headers | SAME_ORIGIN)
        assert (reply.status_code, "<pre>heldout console</pre>" in reply.text) == (401, True)


def test_a_courier_gets_no_link(served):
    with pytest.raises(Denied, match="has the role courier"):
        served.console_link(served.party("carrier", "courier"))


def test_the_cookie_does_not_open_the_api(served, stranger):
    with served.console() as client:
        headers = cookie(client)
    assert stranger.get("/console/runs", headers=headers).status_code == 200
    as_token = {"Authorization": f"Bearer {headers['Cookie'].partition('=')[2]}"}
    for sent in (headers, as_token):
        assert stranger.get("/v1/runs", headers=sent).status_code == 401
        assert stranger.post("/v1/console/links", headers=sent).status_code == 401


def test_a_link_works_once_and_leaves_no_secret_behind(served, stranger):
    link = served.console_link(run=1)
    reply = stranger.get(link)
    assert (reply.status_code, reply.headers["location"]) == (303, "/console/runs/1")
    attributes = set(reply.headers["set-cookie"].split("; ")[1:])
    assert attributes == {"HttpOnly", "Max-Age=43200", "Path=/console", "SameSite=lax"}
    again = stranger.get(link)
    assert (again.status_code, "set-cookie" in again.headers) == (401, False)
    assert "wrong, used or expired" in again.text
    until(lambda: served.events()[-1].get("status") == 401)
    kept = (served.home / "sessions.sqlite").read_bytes() + served.log.read_bytes()
    for secret in (httpx.URL(link).params["code"], *stranger.cookies.values()):
        assert secret.encode() not in kept


def test_a_links_code_is_no_cookie(served, stranger):
    code = httpx.URL(served.console_link()).params["code"]
    stranger.headers["Cookie"] = f"heldout-{served.port}={code}"
    assert not signed_in(stranger)


@pytest.mark.parametrize("options", [{"tls": True}, {}], ids=["tls", "proxy"])
def test_the_cookie_is_secure_under_tls(office, options):
    flags = [] if options else ["--behind-tls-proxy"]
    with Served(office.home.path, *flags, **options) as served, served.console() as client:
        (kept,) = client.cookies.jar
    assert kept.secure and kept.name.startswith("__Secure-")


def test_links_and_sessions_expire_and_do_not_pile_up(served, tmp_path, monkeypatch):
    store, now = sessions.Sessions(tmp_path, served.credentials), time.time()
    codes = [store.offer(sessions.OWN_HOME) for _ in range(sessions.MOST_HELD + 1)]
    assert [store.unused(code) for code in codes[:2]] == [False, True]
    session = store.begin(codes[-1])
    monkeypatch.setattr(time, "time", lambda: now + sessions.LINK_SECONDS + 60)
    with pytest.raises(Denied, match="expired"):
        store.begin(codes[1])
    assert store.check(session.cookie).caller.role == "operator"
    monkeypatch.setattr(time, "time", lambda: now + sessions.SESSION_SECONDS + 60)
    with pytest.raises(Denied, match="has ended"):
        store.check(session.cookie)


def test_a_session_and_a_link_end_with_their_credential_for_good(served, stranger):
    party = served.party("leaver", "auditor")
    link = served.console_link(party)
    with served.console(party) as client:
        assert signed_in(client)
        served.credentials.revoke("leaver")
        assert "was revoked" in client.get("/console/runs").text
        served.party("leaver", "auditor", party.evaluator, party.broker)
        assert not signed_in(client)
    assert stranger.get(link).status_code == 401


def test_signing_out_ends_that_session_alone(served, stranger):
    with served.console() as client, served.console() as other:
        stranger.headers.update(cookie(client))
        client.post("/console/sign-out", data={"csrf": csrf(client)}, headers=SAME_ORIGIN)
        assert (len(client.cookies), signed_in(stranger), signed_in(other)) == (0, False, True)


@pytest.mark.parametrize("route", CHANGES)
def test_a_forged_change_is_refused(office, served, route):
    number = office.admit(office.fresh())
    path, before = address(route, number, office.plan.ciphertext), office.plane.ledger.size()
    with served.console() as client, served.console() as other:
        token, ours = csrf(client), {"Origin": served.url}
        for given, headers in [
            ("", SAME_ORIGIN),
            ("é", SAME_ORIGIN),
            (csrf(other), SAME_ORIGIN),
            (token, {}),
            (token, {"Origin": "null"}),
            (token, {"Origin": "https://elsewhere.example"}),
            (token, ours | {"Sec-Fetch-Site": "cross-site"}),
            (token, ours | {"Sec-Fetch-Site": "same-site"}),
        ]:
            reply = client.post(path, data={"csrf": given}, headers=headers)
            assert (reply.status_code, "nothing was changed" in reply.text) == (403, True), headers
        assert client.get(path).status_code in (404, 405)
        assert signed_in(client) and office.plane.ledger.size() == before
        assert client.post(path, data={"csrf": token}, headers=ours).status_code == 303
        assert not signed_in(client) or office.plane.ledger.size() > before


def test_every_reply_has_the_policy_and_no_page_is_in_the_schema(office, served):
    paths = [address(route, 1, office.plan.ciphertext) for route in ROUTES] + ["/console/nothing"]
    with served.console() as client:
        for path in paths:
            headers = client.get(path).headers
            policy = dict(p.split(" ", 1) for p in headers["content-security-policy"].split("; "))
            assert set(policy.values()) == {"'none'", "'self'"}
            closed = {name for name, sources in policy.items() if sources == "'none'"}
            assert closed == {"default-src", "base-uri", "frame-ancestors"}
            assert headers["referrer-policy"] == "no-referrer"
        assert [p for p in client.get("/openapi.json").json()["paths"] if "/v1/" not in p] == []


@pytest.mark.parametrize(
    "path", ["nothing", "runs/x", "runs/99999", f"runs/{2**70}", "static/..%2Fbrowser.py"]
)
def test_a_wrong_address_gets_a_page_with_a_way_on(served, path):
    with served.console() as client:
        reply = client.get(f"/console/{path}")
    assert reply.status_code in (404, 422) and reply.headers["content-type"].startswith("text/html")
    assert "Go to the runs" in reply.text and "openapi" not in reply.text


def test_one_evaluator_sees_nothing_of_anothers_on_any_page(office, served, parties):
    bob, plan = served.party("bob", "evaluator"), office.plan
    fields = {"broker": bob.broker.public.id, "key_holder": "evaluator", "name": "bobs-data"}
    fields |= {"signers": [bob.evaluator.public.id], "ciphertext": secrets.token_hex(32)}
    terms = statements.sign(bob.evaluator, changed(office.resolved.terms, **fields))
    view = bob.desk.register(terms, None)
    his = changed(plan, name="bobs-run", terms=view.terms, ciphertext=view.ciphertext)
    own = bob.desk.admit(statements.sign(bob.evaluator, office.fresh(his)))
    hers = re.compile(
        f"alice|{office.resolved.terms.name}|{plan.ciphertext[:8]}|{plan.terms[:8]}|/runs/1\\b"
    )
    pages = [address(r, 1, plan.ciphertext) for r in PRIVATE if r.startswith("GET ")]
    compared = [f"/console/compare?run={a}&run={b}" for a, b in ((1, own), (own, 1))]
    pages += compared
    pages += [f"/console/runs?dataset={plan.ciphertext}", f"/console/runs/{own}"]
    with served.console(bob) as client, served.console(parties["evaluator"]) as alice:
        assert "bobs-run" in client.get("/console/runs").text
        assert "bobs-run" not in alice.get("/console/runs").text
        assert hers.search(alice.get("/console/runs").text)
        assert [client.get(path).status_code for path in compared] == [404, 404]
        for path in pages:
            reply = client.get(path)
            echoed = reply.text.replace(plan.ciphertext, "") if "dataset=" in path else reply.text
            assert not hers.search(echoed), path
        for route in (route for route in PRIVATE if "{" in route):  # the same as if there were none
            form = {"csrf": csrf(client)} if route in CHANGES else None
            for names in ((1, plan.ciphertext), (99999, "0" * 64)):
                path = address(route, *names)
                reply = client.request(route.split()[0], path, data=form, headers=SAME_ORIGIN)
                assert reply.status_code == 404, path


def test_twenty_tabs_may_poll_each_second_and_more_cannot_starve_the_api(office, served, parties):
    service, alice = Service(office.plane, served.credentials), parties["evaluator"]
    service.rates.console._clock = lambda: now
    for tick in range(20 * 300):
        now = tick / 20
        service.rates.console.spend("alice")
    with suppress(Refusal):
        while True:
            service.rates.console.spend("alice")
    in_process = httpx.ASGITransport(app.build(service, served.home))
    client = httpx.AsyncClient(transport=in_process, base_url=served.url, follow_redirects=True)
    refused = asyncio.run(client.get(served.console_link(alice)))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert asyncio.run(client.get("/v1/runs", headers=alice.headers)).status_code == 200


def test_a_signed_out_tab_keeps_hearing_why(stranger):
    assert {stranger.get("/console/runs").status_code for _ in range(130)} == {401}


def link_from(home, *options):
    env = {"HELDOUT_HOME": str(home)}
    done = CliRunner().invoke(
        console_command, [*options, "--json"], env=env, catch_exceptions=False
    )
    return json.loads(done.stdout)["link"]


def test_the_command_in_the_operators_home(served, stranger):
    assert link_from(served.home).startswith("http://127.0.0.1:8750/console/sign-in?code=")
    page = stranger.get(link_from(served.home, "--url", f"{served.url}/"), follow_redirects=True)
    assert "the operator" in page.text and "alices-run" in page.text
    with pytest.raises(InputError, match="Use https"):
        link_from(served.home, "--url", "http://console.example")


def test_the_command_in_a_joined_home(office, served, stranger, tmp_path, monkeypatch):
    monkeypatch.setattr(office.desk, "home", tmp_path / "joined")
    done = office.desk.heldout("join", served.url, "--code", served.invite("visitor", "auditor"))
    assert done.returncode == 0, done.stderr
    page = stranger.get(link_from(tmp_path / "joined"), follow_redirects=True)
    assert "visitor" in page.text and ">auditor<" in page.text
    with pytest.raises(InputError, match="Leave out --url"):
        link_from(tmp_path / "joined", "--url", served.url)
