"""The site policy in records, at the gate, and between two runs."""

import json

from heldout import statements
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout_app.home.home import Home


def test_a_changed_policy_shows_in_records_and_in_a_diff(simulated):
    path, plan = simulated.home / "simulator/policy.toml", simulated.plan()
    first, before = simulated.run(plan), path.read_bytes()
    path.write_bytes(before.replace(b"memory_percent = 75", b"memory_percent = 70"))
    second, after = simulated.run(plan), path.read_bytes()
    stranger = PrivateKey.generate().public.id.encode()
    path.write_bytes(after.replace(b"operators = []", b'operators = ["%b"]' % stranger))
    refused = simulated.run(plan)
    assert refused.ending == (3, "refused", "site-policy")
    digests = [ran.record["policy"] for ran in (first, second, refused)]
    assert digests == [sha256(text) for text in (before, after, path.read_bytes())]

    def diff(other, *options):
        return simulated.heldout(
            "site", "diff", first.bundle, other, "--trust", simulated.trust, *options
        )

    changes = {"policy.sha256": digests[:2], "policy.memory_percent": [75, 70]}
    assert json.loads(diff(second.bundle, "--json").stdout) == {"differences": changes}
    assert "policy.memory_percent: 75 -> 70" in diff(second.bundle).stdout
    assert "the same" in diff(first.bundle).stdout
    assert (diff(refused.bundle).returncode, diff(plan).returncode) == (2, 4)


def test_a_node_whose_certificate_has_expired_gets_no_key(simulated):
    folder, site_key = simulated.home / "simulator", Home(simulated.home).key("simulator")
    key = PrivateKey.from_pem((folder / "node.key").read_bytes()).public
    named = {"site": "simulator", "node": "simulated-node", "key": key, "expires": 1}
    (folder / "node-cert.json").write_bytes(statements.certify_node(site_key, **named))
    assert simulated.run(simulated.plan()).ending == (3, "refused", "node-certificate-expired")
