"""The console's routes, as the table of roles lists them, and the addresses that they answer."""

import re

from heldout_control.console.browser import is_console
from heldout_control.service.access import ACCESS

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
