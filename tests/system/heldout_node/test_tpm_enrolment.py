"""A centre enrols, certifies and revokes nodes that have real software TPMs."""

import shutil
import socket
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from centre_rig import SITE_FILE
from heldout import statements
from heldout.errors import EvidenceError, InputError
from heldout.formats.attestation import NodeTpm
from heldout_app.auditor.bundle_checks import read_trust
from heldout_app.trust import hardware
from heldout_cli.main import cli
from heldout_node import tpm_tools
from heldout_node.root import attest
from heldout_node.setup import enrolment, tpm_identity
from heldout_simulate.lab import tpm
from tpm_rig import MAKER, Chip, tools_from_the_cache

IDENTITY = ("node.key", "node-cert.json", "node-tpm.json")


def heldout(*words):
    return CliRunner().invoke(cli, [*map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def chips(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("tpm") for _ in range(2)]
    with tools_from_the_cache(), Chip(folders[0]) as first, Chip(folders[1]) as second:
        yield {"n1": first, "n2": second}


class Centre:
    def __init__(self, folder, chips):
        self.folder, self.chips = folder, chips
        (folder / "centre.toml").write_text(f"{SITE_FILE}tpm = true\n")
        heldout("site", "render", folder / "centre.toml", "-o", folder / "out")
        for name in chips:
            (folder / name).mkdir()
            shutil.copy(folder / "out/policy.toml", folder / name)

    def enrol(self, name, certificate=None, new_key=False, no_tpm=False):
        config = self.folder / name
        (config / "node-policy.toml").write_text(f'version = 1\ntpm = "{self.chips[name].tcti}"')
        answer = certificate and self.folder / f"certificates/{certificate}.json"
        return enrolment.enrol(config, None if answer else name, new_key, answer, no_tpm)

    def certify(self, *requests, options=()):
        folder = self.folder
        (folder / "requests").write_text("\n".join(requests))
        files = (folder / "centre.toml", folder / "requests", "--key", folder / "site.key")
        entries = heldout("site", "certify", *files, "-o", folder / "certificates", *options)
        (folder / "trust.toml").write_text(f"version = 1\n{entries}")
        return read_trust(folder / "trust.toml")


@pytest.fixture
def centre(tmp_path, chips):
    return Centre(tmp_path, chips)


def test_the_site_file_names_the_tpm_and_its_group(centre):
    out = centre.folder / "out"
    assert tomllib.loads((out / "node-policy.toml").read_text())["tpm"] == "device:/dev/tpmrm0"
    assert "m heldout-run tss\n" in (out / "sysusers.conf").read_text()


def test_enrolment_records_each_tpm_and_certify_prints_its_pin(centre, chips):
    (root := centre.folder / "root.der").write_bytes(MAKER.certify(None))
    trust = centre.certify(centre.enrol("n1"), centre.enrol("n2"), options=["--issuers", root])
    pins = [chip.fingerprint for chip in chips.values()]
    assert [pin.key for pin in trust.endorsement_keys] == pins
    assert hardware.endorsement_keys(str(centre.folder / "trust.toml")) == pins
    assert "with its TPM" in centre.enrol("n1", "n1")
    kept = (centre.folder / "n1/node-tpm.json").read_bytes()
    said = statements.verified(NodeTpm, kept, [trust.sites[0].public]).body
    assert said.attestation_key == chips["n1"].identity.attestation_key
    assert said.issuers == [MAKER.root.certificate]

    site, file = trust.sites[0].name, centre.folder / "trust.toml"
    for command in (["--root", root], ["--endorsement-key", "0" * 64], ["--root", root]):
        heldout("trust", "add-tpm", site, *command, "--trust", file)
    shown = heldout("trust", "show", "--trust", file)
    assert f"Site {site}: TPM roots: 1; pinned endorsement keys: 3" in shown

    centre.certify(centre.enrol("n1", no_tpm=True))
    assert "TPM" not in centre.enrol("n1", "n1")
    assert not (centre.folder / "n1/node-tpm.json").exists()


def test_a_copied_identity_does_not_install_and_one_tpm_is_not_two_nodes(centre):
    first, second = centre.enrol("n1"), centre.enrol("n2")
    for requests, words in (
        ([first, " ".join([*second.split()[:5], *first.split()[5:]])], "name one TPM"),
        ([" ".join([*first.split()[:5], "AAAA", first.split()[6]])], "certificate is malformed"),
        ([" ".join(first.split()[:6])], "is not a request"),
    ):
        with pytest.raises(InputError, match=words):
            centre.certify(*requests)
    centre.certify(first)
    shutil.copy(centre.folder / "n1/node.key", centre.folder / "n2")
    with pytest.raises(InputError, match="for another TPM"):
        centre.enrol("n2", "n1")


def test_a_diskless_node_keeps_its_identity_across_boots(centre, chips):
    chip, memory = chips["n1"], centre.folder / "run/identity"
    for name in IDENTITY:
        (centre.folder / "n1" / name).symlink_to(memory / name)

    def boot():
        shutil.rmtree(memory)
        chip.boot()

    centre.certify(request := centre.enrol("n1"))
    centre.enrol("n1", "n1")
    before = [(memory / name).read_bytes() for name in IDENTITY]
    for _ in range(2):
        with pytest.raises(InputError, match="once a boot"):  # as the runner's account could ask
            tpm_identity.kept_key(chip.tcti)
        boot()
        assert "with its TPM" in centre.enrol("n1", "n1")
        assert [(memory / name).read_bytes() for name in IDENTITY] == before
    assert (memory / "node.key").stat().st_mode & 0o777 == 0o600
    replaced = centre.enrol("n1", new_key=True)
    boot()
    assert centre.enrol("n1") == replaced != request


def test_a_tpm_with_no_certificate_cannot_enrol(chips, tmp_path):
    with tpm.running(tmp_path) as tcti, pytest.raises(InputError, match="no RSA endorsement"):
        tpm_identity.prepare(tcti)


def test_a_missing_or_busy_tpm_is_named(chips, tmp_path, monkeypatch):
    with pytest.raises(tpm_tools.TpmError, match="is missing"):
        attest.quote(f"device:{tmp_path}/none", tmp_path, "0" * 64)
    monkeypatch.setattr(tpm_tools, "SECONDS", 0.5)
    with socket.socket(socket.AF_UNIX) as holder:  # swtpm serves one client at a time
        holder.connect(chips["n2"].tcti.partition("=")[2])
        holder.sendall(bytes.fromhex("8001 0000000c 0000017b 0001"))  # one random byte, please
        assert holder.recv(100)
        with pytest.raises(tpm_tools.TpmError, match="is busy"):
            attest.quote(chips["n2"].tcti, tmp_path, "0" * 64)


def test_the_centre_revokes_nodes_with_one_list(centre):
    folder, trust = centre.folder, centre.folder / "trust.toml"
    centre.certify(centre.enrol("n1"), centre.enrol("n2", no_tpm=True))

    def revoke(node, *options, key="site.key", output="list"):
        given = (folder / "centre.toml", node, "--key", folder / key, "-o", folder / output)
        return heldout("site", "revoke", *given, *options)

    revoke(folder / "certificates/n1.json", "--since", "2001-01-01")
    shutil.copy(folder / "list", folder / "older")
    revoke(folder / "certificates/n1.json")
    key = enrolment.read_key(folder / "n2/node.key").public.id
    assert "2001-01-01" in revoke(f"n2={key}")
    for name in ("list", "older", "list"):
        heldout("trust", "import", folder / name, "--trust", trust)
    first, second = read_trust(trust).revoked_nodes
    assert (first.node, first.since, second.node, second.key) == ("n1", 978307200, "n2", key)

    revoke(f"n2={key}", "--since", "2002-01-01")
    assert "revoked nodes: 2" in heldout("trust", "import", folder / "list", "--trust", trust)
    assert read_trust(trust).node_revoked_since(second.site, key) == 1009843200

    before = trust.read_bytes()
    revoke(f"n2={key}", "--since", "2001-01-01", key="n1/node.key", output="forged")
    with pytest.raises(EvidenceError, match="that a trusted site has signed"):
        heldout("trust", "import", folder / "forged", "--trust", trust)
    with pytest.raises(InputError, match="not a list that this key signed"):
        revoke(f"n2={key}", output="forged")
    assert trust.read_bytes() == before


def test_the_runner_keeps_the_tpms_device_when_it_hides_other_gpus(tmp_path):
    """/dev/fuse stands in for the TPM's device, and is never opened."""
    program = f"""
import os, pathlib, types
from heldout_node.runner import gpus, hardware
gpu = types.SimpleNamespace(vendor="nvidia", device="/dev/nvidia0")
ours = hardware.Hardware(tcti="device:/dev/fuse").devices
given = [types.SimpleNamespace(gpu=gpu, file="/dev/null")]
gpus.hide_others(given, pathlib.Path("{tmp_path}/dev"), ours)
print(*os.listdir("/dev"))"""
    command = ["unshare", "--mount", sys.executable, "-c", program]
    assert {b"fuse", b"nvidia0"} <= set(subprocess.check_output(command).split())
