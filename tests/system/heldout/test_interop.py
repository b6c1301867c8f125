"""Other people's tools read what we write."""

import json
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from forge import real_run
from heldout.encoding import sha256
from heldout.formats.record import Member
from heldout_app.home.home import Home
from heldout_images.tools import program


@pytest.fixture
def real(tmp_path_factory):
    return real_run(tmp_path_factory)


def output(*command, given=b""):
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def public_key(real, role):
    return serialization.load_pem_public_key((real.desk.home / f"keys/{role}.pub").read_bytes())


def fingerprint(key):
    line = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    keygen = program("ssh-keygen", "openssh-client")
    return output(keygen, "-l", "-E", "sha256", "-f", "-", given=line).decode().split()[1]


def test_age_and_tar_open_a_sealed_file(simulated, tmp_path):
    sealed = simulated.seal(text="held out")
    plane = Home(simulated.home).plane
    terms = plane.datasets.by_ciphertext(sha256(sealed.read_bytes())).terms
    (tmp_path / "key").write_text(plane.broker.data_key(terms))
    archive = output(program("age", "age"), "-d", "-i", tmp_path / "key", sealed)
    assert output("tar", "-tf", "-", given=archive) == b"items.txt\n"
    assert output("tar", "-xOf", "-", "items.txt", given=archive) == b"held out"


def test_the_key_id_is_the_one_that_ssh_keygen_prints(real):
    (signature,) = json.loads(real.members[Member.RECORD])["signatures"]
    assert signature["keyid"] == fingerprint(public_key(real, "operator"))


def test_securesystemslib_verifies_the_record(real):
    envelope = Envelope.from_dict(json.loads(real.members[Member.RECORD]))
    key_id = fingerprint(public_key(real, "operator"))
    operator = SSlibKey.from_crypto(public_key(real, "operator"), key_id)
    assert list(envelope.verify([operator], 1)) == [key_id]

    subjects = {s["name"]: s["digest"]["sha256"] for s in json.loads(envelope.payload)["subject"]}
    unlisted = ("record.json", "checkpoint", "proof.json")
    assert subjects == {n: sha256(data) for n, data in real.members.items() if n not in unlisted}

    with pytest.raises(VerificationError):
        envelope.verify([SSlibKey.from_crypto(public_key(real, "evaluator"), key_id)], 1)
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([operator], 1)
