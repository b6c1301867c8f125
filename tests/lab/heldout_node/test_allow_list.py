"""The allow-list's proxy on an installed node, where the runner is not root."""

import json

from heldout_simulate.lab import layout
from rig import CLIENT

LISTED = f"{layout.PROBE_NAME}:{layout.PROBE_TCP_PORT}"
OTHER = f"{layout.LOGIN_ADDRESS}:{layout.PROBE_TCP_PORT}"
TUNNELS = f"""{CLIENT}
import socket
for name in {LISTED, OTHER}:
    port = int(os.environ["https_proxy"].rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as proxy:
        proxy.sendall(b"CONNECT %b HTTP/1.1\\r\\n\\r\\n" % name.encode())
        proxy.recv(100)
score(1)
"""


def test_a_listed_name_is_reached_and_the_record_is_whole(in_lab):
    sealed = in_lab.seal("--allow=allow-list")
    plan = in_lab.plan(harness_program=TUNNELS, sealed=sealed, harness={"allow": [LISTED]})
    ran = in_lab.run(plan)
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert ran.record["summary"]["wipe"]["clean"]
    record = json.loads((in_lab.open(ran.bundle) / "network.json").read_text())
    verdicts = {entry["destination"]: entry["verdict"] for entry in record["requests"]}
    assert verdicts == {LISTED: "passed", OTHER: "refused"}
    assert "incomplete" not in record
