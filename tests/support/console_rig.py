"""The console's routes, as the table of roles lists them, and the addresses that they answer."""

import re
import secrets

from starlette.testclient import TestClient

from heldout.crypto.keys import PrivateKey
from heldout_cli.commands.operator.service import credentials_of
from heldout_control.console import sessions
from heldout_control.console.browser import is_console
from heldout_control.service import app, guard
from heldout_control.service.access import ACCESS
from heldout_control.service.wire import SignIn

ROUTES = [route for route in ACCESS if is_console(route.split()[1])]
PRIVATE = [route for route in ROUTES if ACCESS[route] is not None]
CHANGES = [route for route in ROUTES if not route.startswith("GET ")]
SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}


def address(route, number, ciphertext):
    """A route with a new kind of parameter fails here, until it is given a value."""
    name = "console.css" if "/static/" in route else "plan.json"
    return route.split()[1].format(number=number, ciphertext=ciphertext, name=name, kind="admitted")


def csrf(client):
    return re.search(r'name="csrf" value="(\w+)"', client.get("/console/runs").text)[1]


def signed_in(home, name=None, role="evaluator", key=None):
    """The operator's own home, unless a name is given."""
    credentials = credentials_of(home)
    built = app.build(guard.Service(home.plane, credentials), home.path)
    client = TestClient(built, base_url="http://127.0.0.1", follow_redirects=False)
    if name:
        token, keys = secrets.token_hex(32), (key or PrivateKey.generate(), PrivateKey.generate())
        credentials.sign_in(SignIn.signed(credentials.invite(name, role, 1), token, *keys))
        asked = client.post("/v1/console/links", headers={"Authorization": f"Bearer {token}"})
        code = asked.json()["code"]
    else:
        code = built.state.sessions.offer(sessions.OWN_HOME)
    assert client.get(sessions.link("http://127.0.0.1", code, None)).status_code == 303
    return client
