"""Checks a bundle's signatures and inclusion proofs, as docs/reference/formats.md describes them.

    python3 verify_bundle.py BUNDLE.zip TRUST.toml

It needs `cryptography` and `rfc8785`, and nothing of heldout. It is not a whole verifier: it leaves
out the links between statements, the terms, the node's state, the outcome and any time stamps. It
refuses a trust file that revokes keys or nodes, or that requires witnesses or a stamp.
"""

import hashlib
import json
import sys
import tomllib
import zipfile
from base64 import b64decode, b64encode

import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

UNLISTED = {"record.json", "checkpoint", "proof.json"}
STAMPS = {"stamped-checkpoint", "stamped-proof.json", *(f"stamp-{n}.tsr" for n in range(1, 5))}


def require(holds, fault):
    if not holds:
        sys.exit(f"REJECTED: {fault}")


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def blob(key):
    return b64decode(key.removeprefix("ssh-ed25519 "))


def signs(key, signature, message):
    try:
        Ed25519PublicKey.from_public_bytes(blob(key)[-32:]).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def statement(members, name, kind, keys):
    """The predicate, if one of these keys signed it. Empty if the bundle lacks the member."""
    if name not in members:
        return {}
    envelope = json.loads(members[name])
    (signature,) = envelope["signatures"]
    payload, sig = (b64decode(text, "-_") for text in (envelope["payload"], signature["sig"]))
    ids = {"SHA256:" + b64encode(sha256(blob(key))).decode().rstrip("="): key for key in keys}
    key = ids.get(signature["keyid"])
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload)
    require(key and signs(key, sig, message), f"{name} has no trusted signature")
    content = json.loads(payload)
    known = [f"urn:heldout:{kind}:v{version}" for version in (1, 2)]
    require(content["predicateType"] in known, f"{name} is of another kind or version")
    return content["predicate"]


def signed_record(members, trust):
    def role(name):
        return [entry["key"] for entry in trust["keys"] if entry["role"] == name]

    record = statement(members, "record.json", "record", role("operator"))
    digests = {name: sha256(members[name]).hex() for name in members.keys() - UNLISTED - STAMPS}
    require(record["members"] == digests, "the members are not those that the record names")
    statement(members, "terms.json", "terms", role("evaluator"))
    if not record["admitted"]:
        return record
    plan = statement(members, "plan.json", "plan", role("evaluator"))
    site = [entry["key"] for entry in trust["sites"] if entry["name"] == plan["site"]]
    certificate = statement(members, "node-cert.json", "node-certificate", site)
    node = [certificate["key"]] if certificate else []
    prolog = statement(members, "prolog.json", "prolog", node)
    job = [prolog["job_key"]] if prolog else []
    statement(members, "request.json", "key-request", job)
    statement(members, "release.json", "release", role("broker"))
    statement(members, "denial.json", "denial", role("broker"))
    statement(members, "run.json", "run", job)
    statement(members, "receipt.json", "receipt", node)
    return record


def signed_tree(checkpoint, trust):
    """The size and the root."""
    text, _, lines = checkpoint.decode().partition("\n\n")
    origin, size, root = text.split("\n")
    keys = [e["key"] for e in trust["keys"] if (e["role"], e["name"]) == ("ledger", origin)]
    require(keys, "the ledger is not trusted")
    key_id = sha256(origin.encode(), b"\n\x01", blob(keys[0])[-32:])[:4]
    start = f"— {origin} "
    named = [b64decode(line[len(start) :]) for line in lines.split("\n") if line.startswith(start)]
    signed = any(s[:4] == key_id and signs(keys[0], s[4:], f"{text}\n".encode()) for s in named)
    require(signed, "the checkpoint has no trusted signature")
    return int(size), b64decode(root)


def root_from(node, index, size, path):
    """RFC 6962's recursion, read backwards: the path ends with the root's other child."""
    require(0 <= index < size and bool(path) == (size > 1), "a path does not fit the tree")
    if size == 1:
        return node
    left, other = 1 << (size - 1).bit_length() - 1, bytes.fromhex(path[-1])
    if index < left:
        return sha256(b"\x01", root_from(node, index, left, path[:-1]), other)
    return sha256(b"\x01", other, root_from(node, index - left, size - left, path[:-1]))


def check_logged(members, record, size, root):
    expected = {"admitted" if record["admitted"] else "refused": "plan.json"}
    if "release.json" in members:
        expected["released"] = "release.json"
    expected["recorded"] = "record.json"
    entries = json.loads(members["proof.json"])["entries"]
    require([e["event"]["kind"] for e in entries] == list(expected), "an event is missing")
    terms, previous = sha256(members["terms.json"]), -1
    for entry, name in zip(entries, expected.values(), strict=True):
        event, index = entry["event"], entry["index"]
        tag = sha256(b"heldout dataset tag v1\n", bytes.fromhex(event["ciphertext"]))
        leaf = sha256(b"\x00", tag, sha256(bytes.fromhex(entry["salt"]), rfc8785.dumps(event)))
        require(root_from(leaf, index, size, entry["path"]) == root, f"{name} is not in the ledger")
        logged = event["run"], event["terms"], event["documents"].get(name)
        ours = record["run"], terms.hex(), sha256(members[name]).hex()
        require(logged == ours and index > previous, f"the ledger holds another {name}")
        previous = index


def main(bundle, trust_file):
    with open(trust_file, "rb") as file:
        trust = tomllib.load(file)
    beyond = ("revoked", "revoked_nodes", "witnesses", "require_time_stamp")
    require(not any(map(trust.get, beyond)), "use `heldout verify` for this")
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        require(len(members) == len(archive.namelist()), "a member is repeated")
    require(members.keys() >= UNLISTED, "the record, checkpoint or proof is missing")
    record = signed_record(members, trust)
    check_logged(members, record, *signed_tree(members["checkpoint"], trust))
    print(f"The signatures and inclusion proofs of run {record['run']} are good.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        sys.exit(f"REJECTED: cannot read it: {error!r}")
