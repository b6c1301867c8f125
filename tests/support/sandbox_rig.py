"""Plans with a sandbox or a service, and harnesses that use them."""

import json

from checkout import CHECKOUT
from rig import CLIENT

# Python for a harness: use `Sandbox`, `sh` and `report` after it.
TOOLS = (
    (CHECKOUT / "containers/heldout_sandbox.py").read_text()
    + CLIENT
    + """
def sh(sandbox, script, **options):
    done = sandbox.run(["sh", "-c", script], **options)
    return done.stopped or done.status, (done.stdout + done.stderr).decode(errors="replace").strip()
def report(**found):
    pathlib.Path("/out/found.json").write_text(json.dumps(found))
    score(1)
"""
)
# And this after CLIENT, for one with a service.
SERVICE_CLIENT = """
def ask(name, body):
    link = http.client.HTTPConnection("service")
    link.sock = socket.socket(socket.AF_UNIX)
    link.sock.connect(os.environ[f"HELDOUT_SERVICE_{name}_SOCKET"])
    link.request("POST", "/predict", body)
    reply = link.getresponse()
    return reply.status, reply.read()
"""


def sandbox(desk, **limits):
    return {"image": str(desk.image("#!/bin/sh\n")), **limits}


def service(desk, program, **keys):
    return {"image": str(desk.image(program)), "routes": ["POST /predict"], **keys}


def found(desk, ran):
    """What the harness of a run that succeeded gave to `report`."""
    opened = desk.open(ran.bundle)
    logs = [(opened / f"logs/{name}.log").read_text() for name in ("harness", "runner")]
    assert ran.ending == (0, "succeeded", None), logs
    return json.loads((opened / "out/found.json").read_text())
