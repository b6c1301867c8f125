"""Each version of each format in the manual's table has a frozen sample, and no kind is left out.

The versions are read from the samples' own bytes. tests/lab/heldout/test_frozen*.py open them.
"""

import base64
import io
import json
import re
import shutil
import sqlite3
import tarfile
import tomllib
import zipfile
from contextlib import closing

import pytest

from checkout import CHECKOUT
from heldout import schemas
from heldout.crypto import age
from heldout.formats.base import Statement

MANUAL = (CHECKOUT / "docs/reference/formats.md").read_text()
TABLE = MANUAL.partition("\n## Versions\n")[2].partition("\n## ")[0]
ROWS = dict(re.findall(r"^\| (.+?) \| (\d[\d., ]*) \|", TABLE, re.MULTILINE))
BUNDLES = ("succeeded.zip", "lab.zip", "blind/acme.zip")


def files(pattern):
    return lambda sample: [path.read_bytes() for path in sample.glob(pattern)]


def members(name, zips=BUNDLES):
    def find(sample):
        for path in filter(zipfile.is_zipfile, (sample / each for each in zips)):
            with zipfile.ZipFile(path) as archive:
                yield from (archive.read(n) for n in archive.namelist() if n == name)

    return find


def sealed(name, find, identity):
    """The file of this name within each age file that `find` gives."""

    def within(sample):
        for data in find(sample):
            plain = age.decrypt(identity(sample), data)
            with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
                yield archive.extractfile(name).read()

    return within


def key(name):
    return lambda sample: (sample / "home/keys" / name).read_text().strip()


def backup_key(sample):
    return age.derive_identity(key("storage.key")(sample), b"heldout backup v1")


def export_lines(sample):
    exports = [*sample.glob("*.jsonl"), *sample.glob("blind/*.jsonl")]
    return [json.loads(line) for path in exports for line in path.read_text().splitlines()]


def payloads(sample):
    """Of every signed statement, including those that lie within a key request."""
    found = [base64.b64decode(n["document"]) for n in export_lines(sample) if "document" in n]
    for name in ("request.json", "receipt.json"):
        found += members(name)(sample)
    found += files("revoked-nodes.json")(sample)
    while found:
        for text in re.findall(rb'"payload\\?":\\?"([\w+/=]+)', found.pop()):
            found.append(payload := base64.b64decode(text))
            yield payload


def matching(find, pattern):
    """The versions are the pattern's first group."""
    return lambda sample: {v.decode() for data in find(sample) for v in re.findall(pattern, data)}


def statement(kind, find=payloads):
    return matching(find, rb'"predicateType":"urn:heldout:%b:v(\d+)"' % kind.encode())


def field(find, name="version"):
    return lambda sample: {str(json.loads(data)[name]) for data in find(sample)}


def toml(pattern):
    def versions(sample):
        found = (tomllib.loads(data.decode()) for data in files(pattern)(sample))
        return {str(fields.get("version", 1)) for fields in found}

    return versions


def present(find, version="1"):
    """For a format that does not write its version."""
    return lambda sample: {version for _ in find(sample)}


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return {str(value) for (value,) in database.execute(sql)}


def database(name):
    return lambda sample: query(sample / f"home/{name}.sqlite", "PRAGMA user_version")


def events(sample):
    return {str(line["event"]["version"]) for line in export_lines(sample) if "event" in line}


def export_headers(sample):
    return {str(line["version"]) for line in export_lines(sample) if "checkpoint" in line}


def records(sample):
    return [base64.b64decode(json.loads(r)["payload"]) for r in members("record.json")(sample)]


def manifests(sample):
    return [data for data in payloads(sample) if re.search(rb'"manifest":"\w{64}"', data)]


def cosignatures(sample):
    return query(sample / "home/ledger.sqlite", "SELECT count(*) FROM cosignatures") - {"0"}


AGE = rb"^age-encryption.org/v(\d+)"
LONE_RESULTS = members("results.age", ["sweep/1.zip"])
# By the first cell of the table's row. Each entry gives the versions that one sample holds.
SAMPLED = {
    "Statements that follow the plan: `plan`, `key-request`, `release`, `denial`, `run`, "
    "`record`": [*map(statement, ("plan", "key-request", "release", "denial", "run", "record"))],
    "The statement `terms`": [statement("terms")],
    "The statement `receipt`": [statement("receipt")],
    "The statements `resumption`, `node-certificate` and `prolog`": [
        *map(statement, ("resumption", "node-certificate", "prolog"))
    ],
    "The statements `offer`, `attestation`, `node-tpm` and `revoked-nodes`": [
        *map(statement, ("offer", "attestation", "node-tpm", "revoked-nodes"))
    ],
    "Bundle": [statement("record", records)],
    "A bundle's `proof.json`": [field(members("proof.json"))],
    "Ledger event": [events],
    "Ledger export": [export_headers],
    "Checkpoint and cosignature": [present(members("checkpoint")), present(cosignatures)],
    "Time stamp": [present(members("stamp-1.tsr"))],
    "Disclosure": [field(files("blind/disclosure.json"))],
    "A folder's manifest, and a whole digest": [present(manifests, "2")],
    "Sealed data, offered model, results and start-up log": [
        matching(files("*.sealed"), AGE),
        matching(files("blind/acme/offers/*"), AGE),
        matching(members("results.age"), AGE),
        matching(members("model-start.log"), AGE),
    ],
    "The results' `execution.json` and `network.json`": [
        field(sealed(name, LONE_RESULTS, key("results.key")))
        for name in ("execution.json", "network.json")
    ],
    "Home, whether embedded or joined, with its keys, counters, uploads, offers and notes": [
        *map(toml, ("home/home.toml", "joined/home.toml", "blind/acme/credential.toml")),
        field(files("home/sources/**/*.json")),
        present(files("blind/home/blobs/*.owner")),
    ],
    "A home's remembered digests": [field(files("home/digests/*"))],
    "The databases `ledger.sqlite`, `broker.sqlite`, `board.sqlite`, `credentials.sqlite` and "
    "`sessions.sqlite`": [*map(database, ("ledger", "broker", "board", "credentials", "sessions"))],
    "Backup": [matching(sealed("backup-version", files("backup.age"), backup_key), rb"\d+")],
    "Trust file, site file, site policy, node policy and centre's site file": [
        *map(toml, ("home/trust.toml", "home/site.toml", "centre.toml")),
        *map(toml, ("rendered/policy.toml", "rendered/node-policy.toml")),
    ],
    "Plan, offer, recipe and sweep files": [
        *map(toml, ("plan.toml", "blind/acme.toml", "recipe.toml", "sweep.toml"))
    ],
    "The operator's `quotas.toml`": [present(files("blind/home/quotas.toml"))],
    "A sweep's `sweep.json`, a set's `shards.json` and a hand-over's `manifest.json`": [
        field(files("sweep/sweep.json")),
        field(files("blind/shards/shards.json")),
        field(members("manifest.json", ["handover.zip"])),
    ],
    "A leaderboard's folder": [present(files("blind/leaderboard/index.html"))],
    "The image store's builds and failures, and a built image's `recipe.json` and `network.json`": [
        *(field(files(f"home/images/{name}/*.json")) for name in ("builds", "failures")),
        *(field(files(f"attached/{name}.json")) for name in ("recipe", "network")),
    ],
    "A converted image's `origin.json`": [present(files("attached/origin.json"))],
    "A snapshot": [field(files("attached/machine.json")), present(files("attached/*.sparse"))],
    "An image's `inventory.cdx.json` and a node install's `sbom.cdx.json`": [
        field(files(name), "specVersion")
        for name in ("attached/inventory.cdx.json", "rendered/code/sbom.cdx.json")
    ],
    "A rendered folder's `node.json` and a node's `installed.json`": [
        field(files(name)) for name in ("rendered/node.json", "node/etc/heldout/installed.json")
    ],
    "A node install's `release.sha256`": [present(files("rendered/code/release.sha256"))],
    "A node's enrolment request": [matching(files("requests*"), rb"^heldout-node-request-v(\d+)")],
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    found = []
    for archive in sorted(CHECKOUT.glob("tests/frozen/*.tar.xz")):
        found.append(folder := tmp_path_factory.mktemp("sample"))
        shutil.unpack_archive(archive, folder)
    return found


def test_the_table_and_this_file_name_the_same_formats():
    assert len(ROWS) == TABLE.count("\n| ") - 1
    assert list(ROWS) == list(SAMPLED)


@pytest.mark.parametrize("row", ROWS)
def test_the_samples_hold_exactly_the_versions_in_the_table(samples, row):
    for number, versions_in in enumerate(SAMPLED[row]):
        found = {version for sample in samples for version in versions_in(sample)}
        assert found == set(ROWS[row].split(", ")), f"entry {number}: extend tests/frozen/freeze.py"


def test_the_table_has_each_version_of_each_statement_that_the_code_reads():
    kinds = {model.KIND for model in schemas.RELEASED.values() if hasattr(model, "KIND")}
    current = {kind.KIND: kind.VERSIONS for kind in subclasses(Statement) if "KIND" in vars(kind)}
    assert kinds < current.keys()
    for kind, versions in current.items():
        [listed] = (ROWS[row] for row in ROWS if "tatement" in row and f"`{kind}`" in row)
        assert listed == ", ".join(map(str, versions)), kind


def subclasses(kind):
    for each in kind.__subclasses__():
        if ".v1." not in each.__module__:
            yield from (each, *subclasses(each))


def test_each_table_of_a_database_is_in_a_sample(samples):
    sources = (CHECKOUT / "controlplane").rglob("*.py")
    creating = re.compile(r"CREATE TABLE IF NOT EXISTS (\w+)")
    wanted = {name for path in sources for name in creating.findall(path.read_text())}
    found = {
        table
        for sample in samples
        for path in sample.rglob("*.sqlite")
        for table in query(path, "SELECT name FROM sqlite_master WHERE type = 'table'")
    }
    assert wanted > {"stamps", "approved"}
    assert wanted - found == set()
