"""What version 2 added still opens, whole. test_frozen.py has what every sample holds."""

import json
import shutil
import zipfile

import pytest

from checkout import CHECKOUT
from evaluator_rig import User
from heldout import archive, schemas, statements
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.formats.attestation import NodeTpm
from heldout.formats.node import Certificate
from heldout.formats.offer import Start
from heldout_app.auditor.bundle_checks import read_trust
from heldout_app.evaluator import known_digests
from heldout_app.evaluator.pin_microvm import Frozen
from heldout_app.home.home import Home
from heldout_app.operator import uploads
from heldout_node import node_policy
from heldout_node.microvm import sparse
from heldout_node.setup import enrolment
from schema_rules import rules


@pytest.fixture
def user(tmp_path):
    shutil.unpack_archive(CHECKOUT / "tests/frozen/v2.tar.xz", tmp_path)
    return User(tmp_path)


@pytest.fixture
def blind(user):
    """The home that is operator and evaluator of the double-blind runs."""
    return User(user.folder / "blind")


def test_the_signed_formats_have_gained_and_lost_no_field(user):
    for name in schemas.MODELS.keys() - {"trust"}:  # which is not signed, and may gain tables
        released = json.loads((user.folder / f"schemas/{name}.json").read_text())
        assert rules(schemas.schema_of(schemas.MODELS[name])) == rules(released), name


def test_folders_keep_their_digests(user):
    then = json.loads((user.folder / "verdict.json").read_text())["programs"]
    for model in ("model", then["model"]["digest"]):
        user.says(0, "verify", "succeeded.zip", "--trust", user.trust, "--model", model)
    now = user.json("verify", user.run("plan.toml").bundle, "--trust", user.trust)["programs"]
    assert (now["model"], now["harness"]) == (then["model"], then["harness"])


def test_a_remembered_digest_opens(user):
    [note], [build] = (user.home / "digests").iterdir(), user.home.glob("images/builds/*.json")
    remembered = known_digests._Note.parse(json.loads(note.read_text())).digests
    assert remembered.digest == json.loads(build.read_text())["image"]


def test_a_double_blind_run_verifies_with_its_stamp_and_its_disclosure(blind):
    then = json.loads((blind.folder / "verdict.json").read_text())
    shutil.copy(blind.trust, blind.folder / "strict.toml")
    stamped = ("clock", "--root=root.pem", "--require", "--trust=strict.toml")
    blind.says(0, "trust", "add-time-authority", *stamped)
    verify = ("verify", "acme.zip", "--trust=strict.toml", "--harness=builtin", "--relay=builtin")
    now = blind.json(*verify)
    for field in then.keys() - {"checks", "layers", "not_established", "operators_word"}:
        assert now[field] == then[field], field
    said = blind.says(0, *verify, "--disclosure=disclosure.json")
    assert "accuracy = 0.75" in said and "on the word of clock" in said and "words" in said
    blind.says(0, "disclose", "acme.zip", "--sample=2", "--seed=words", "-o", "again.json")
    again, frozen = (blind.folder / name for name in ("again.json", "disclosure.json"))
    assert json.loads(again.read_text()) == json.loads(frozen.read_text())


def test_a_providers_home_and_its_backup_open_the_model_and_its_log(blind):
    restored = User(blind.folder)
    restored.home = blind.folder / "restored"
    restored.says(0, "restore", "acme.backup", "--storage-key=acme/keys/storage.key")
    provider, offer = (
        Home(blind.folder / "acme"),
        sha256((blind.folder / "acme.offer").read_bytes()),
    )
    key = provider.broker.data_key(offer)
    assert Home(restored.home).broker.data_key(offer) == key
    assert provider.broker.releases(offer) == 1
    [ciphertext] = (provider.path / "offers").iterdir()
    with ciphertext.open("rb") as file:
        opened = archive.members(age.Decryptor(key, file.read).read, archive.Limits(1 << 20, 9))
        model = {name: body.read() for name, body in opened}
    assert model["inputs/weights/answer.txt"] == b"pos"
    assert Start.parse(json.loads(model["start.json"])).env == {"FIELD": "label"}
    with zipfile.ZipFile(blind.folder / "acme.zip") as bundle:
        assert b"loading" in age.decrypt(provider.results_identity, bundle.read("model-start.log"))
    audit = ("audit", "offer-ledger.jsonl", "--trust=acme/trust.toml", "--bundle=acme.zip")
    assert "acme.zip is run 1 of 1" in blind.says(0, *audit)


def test_the_home_goes_on_with_its_offer_its_shards_and_its_stamps(blind):
    resumed = blind.json("run", "own-plan.toml", "--shards=2", "--bundle=shards")
    assert resumed["metrics"]["accuracy"] == 0.75
    ran = blind.json("run", "own-plan.toml", "--bundle=new.zip")
    assert (ran["run"], ran["metrics"]["accuracy"]) == (4, 0.75)
    assert "offer-spent" in blind.says(2, "check", "own-plan.toml")
    blind.says(0, "fetch", 1, "--bundle=fetched.zip")
    assert "on the word of clock" in blind.says(0, "verify", "fetched.zip", "--trust", blind.trust)
    assert [run["run"] for run in blind.json("list")["runs"]] == [4, 3, 2, 1]
    assert uploads.read_quotas(blind.home).of("acme") == 2 << 30
    provider = Home(blind.folder / "acme").key("provider").public.id
    [upload] = (blind.folder / "acme/offers").iterdir()
    assert uploads.used_by(provider, blind.home / "blobs") == upload.stat().st_size


def test_shards_and_a_leaderboard_open(blind):
    assert blind.json("verify", "shards", "--trust", blind.trust)["metrics"]["accuracy"] == 0.75
    evidence = ("leaderboard/ledger.jsonl", "leaderboard/bundles", "--trust", blind.trust)
    page = blind.folder / "leaderboard/index.html"
    page.write_text(page.read_text().replace("0.75", "not built again"))
    blind.says(0, "leaderboard", *evidence, "-o", "leaderboard")
    assert all(text in page.read_text() for text in (">acme<", ">own<", "0.75"))


def test_a_run_on_a_machine_with_a_tpm_keeps_its_properties(user):
    verdict = user.json("verify", "lab.zip", "--trust=lab-trust.toml")
    assert verdict["properties"] == ["tpm", "measured-boot", "cleared-memory"]


def test_microvms_services_sandboxes_and_denials_pass_an_audit(user):
    for trust in ("others-trust.toml", "revoking-trust.toml"):
        audit = user.json("audit", "others.jsonl", "--trust", trust)
        runs = {run["run"]: run for dataset in audit["datasets"] for run in dataset["runs"]}
        assert [runs[n]["outcome"] for n in (1, 2, 3, 4)] == [*["succeeded"] * 2, *["refused"] * 2]
        assert {"service", "sandbox"} <= {caution["id"] for caution in runs[1]["cautions"]}
        assert "own-kernel" in {caution["id"] for caution in runs[2]["cautions"]}


def test_a_list_of_revoked_nodes_imports(user):
    user.says(0, "trust", "import", "revoked-nodes.json", "--trust=others-trust.toml")
    now, then = (read_trust(user.folder / f"{name}-trust.toml") for name in ("others", "revoking"))
    assert len(now.revoked_nodes) == 1 and now == then


def test_a_snapshots_description_and_state_open(user, tmp_path):
    frozen = Frozen.parse(json.loads((user.folder / "attached/machine.json").read_text()))
    assert (frozen.machine.memory, frozen.machine.snapshot) == (256 << 20, True)
    packed = user.folder / "attached/state.sparse"
    sparse.unpack(packed, 0, packed.stat().st_size, state := tmp_path / "state", 1 << 24)
    assert state.read_bytes().startswith(b"QEVM")


def test_a_nodes_install_and_its_identity_open(user):
    listing = (user.folder / "rendered/code/release.sha256").read_bytes()
    user.says(0, "site", "verify", "rendered/code", "--release", sha256(listing))
    assert node_policy.read(user.folder / "node/etc/heldout").gpu_reset == ["/usr/bin/reset"]
    trust, node = read_trust(user.folder / "site-trust.toml"), user.folder / "enrolled"
    certificate, of_tpm = (
        statements.verified(kind, (node / name).read_bytes(), [trust.sites[0].public])
        for kind, name in ((Certificate, "node-cert.json"), (NodeTpm, "node-tpm.json"))
    )
    assert certificate.body.key == enrolment.read_key(node / "node.key").public.text
    assert (of_tpm.body.certificate, len(of_tpm.body.issuers)) == (certificate.digest, 1)


def test_a_centre_renews_and_revokes_with_the_files_that_it_kept(user):
    renew = ("site", "certify", "centre.toml", "--key=site.key", "-o", "renewed")
    published = (user.folder / "site-trust.toml").read_text()
    assert "endorsement_keys" in published
    assert published.endswith(user.heldout(*renew, "requests").stdout)
    assert "endorsement_keys" not in user.says(0, *renew, "requests-without-tpm")
    revoking = ("centre.toml", "certificates/n1.json", "--key=site.key", "-o", "list.json")
    assert "n1  SHA256:" in user.says(0, "site", "revoke", *revoking)
