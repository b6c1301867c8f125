"""cosign, and a script with none of our code, check a bundle as the manual says."""

import base64
import json
import re
import shutil
import subprocess
import sys

import pytest
import tomli_w

from checkout import CHECKOUT
from forge import STATEMENTS, Forged, real_run, zipped
from heldout.encoding import canonical
from heldout.formats.record import Member
from heldout_images import tools

ROOT = CHECKOUT


@pytest.fixture
def real(tmp_path_factory):
    return real_run(tmp_path_factory)


@pytest.fixture
def cosign(real, tmp_path):
    """The manual's command, on these members, in a namespace with no network."""
    manual = (ROOT / "docs/reference/formats.md").read_text()
    (command,) = re.findall(r"```sh\n([^`]*cosign verify[^`]*)```", manual)
    installed = tools.conda("cosign=3")
    env = {"PATH": f"{installed}/bin:{tools.search_path()}", "HOME": str(tmp_path)}

    def run(members, role="operator"):
        (tmp_path / "run.zip").write_bytes(zipped(members.items()))
        shutil.copy(real.desk.home / f"keys/{role}.pub", tmp_path / "operator.pub")
        offline = ["unshare", "--map-root-user", "--net", "sh", "-ec", command]
        return subprocess.run(offline, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def with_another_run_number(envelope):
    fields = json.loads(envelope)
    payload = base64.b64decode(fields["payload"]).replace(b'"run":1', b'"run":2')
    return canonical(fields | {"payload": base64.b64encode(payload).decode()})


def test_cosign_verifies_a_record_offline(real, cosign):
    done = cosign(real.members)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "Verified OK"), done.stderr


def test_cosign_rejects_a_changed_record_another_key_and_a_changed_member(real, cosign):
    record = with_another_run_number(real.members[Member.RECORD])
    for words, done in (
        ("accepted signatures do not match", cosign(real.members | {Member.RECORD: record})),
        ("accepted signatures do not match", cosign(real.members, "evaluator")),
        ("no matching subject", cosign(real.members | {Member.PLAN: b"another"})),
    ):
        assert done.returncode != 0
        assert words in done.stderr


@pytest.fixture
def script(real, tmp_path):
    """The example, in an interpreter that cannot import heldout."""
    alone = "import runpy, sys; sys.modules['heldout'] = None; del sys.argv[0]; "
    alone += "runpy.run_path(sys.argv[0], run_name='__main__')"

    def run(members, trust=None, first_line=""):
        (tmp_path / "run.zip").write_bytes(zipped(members.items()))
        text = tomli_w.dumps(trust.model_dump()) if trust else real.desk.trust.read_text()
        (tmp_path / "trust.toml").write_text(f"{first_line}\n{text}")
        arguments = [ROOT / "examples/verify_bundle.py", "run.zip", "trust.toml"]
        command = [sys.executable, "-c", alone, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_script_accepts_a_real_bundle(real, script):
    assert script(real.members) == (0, "The signatures and inclusion proofs of run 1 are good.\n")


def test_the_script_passes_over_stamps_and_no_other_member(real, script):
    assert script(real.members | dict.fromkeys(Member.OF_STAMPS, b"unread"))[0] == 0
    assert script(real.members | {"stamp-5.tsr": b"unread"})[0] == 1


@pytest.mark.parametrize("asked", ["require_time_stamp = true", "revoked_nodes = [{}]"])
def test_the_script_refuses_a_trust_file_that_asks_for_more(real, script, asked):
    refusal = "REJECTED: use `heldout verify` for this\n"
    assert script(real.members, first_line=asked) == (1, refusal)


def in_last_entry(**new):
    def change(proof):
        *others, last = json.loads(proof)["entries"]
        last |= {name: make(last[name]) for name, make in new.items()}
        return canonical({"version": 1, "entries": [*others, last]})

    return change


@pytest.mark.parametrize(
    ("words", "member", "change"),
    [
        ("record.json has no trusted signature", Member.RECORD, with_another_run_number),
        ("not those that the record names", Member.RESULTS, lambda data: data + b"x"),
        ("checkpoint has no trusted", Member.CHECKPOINT, lambda n: n.replace(b"\n", b"\n1", 1)),
        ("not in the ledger", Member.PROOF, in_last_entry(path=lambda p: ["0" * 64, *p[1:]])),
        ("not in the ledger", Member.PROOF, in_last_entry(event=lambda e: e | {"time": 0})),
        ("does not fit the tree", Member.PROOF, in_last_entry(path=lambda p: p[1:])),
    ],
)
def test_the_script_rejects_a_changed_bundle(real, script, words, member, change):
    status, said = script(real.members | {member: change(real.members[member])})
    assert status == 1
    assert words in said


@pytest.mark.parametrize("name", STATEMENTS)
def test_the_script_checks_the_signer_of_each_statement(real, script, name):
    absent = Member.RELEASE if name == "denial" else Member.DENIAL
    forged = Forged(real, signers={name: "stranger"}, without=(absent,))
    refusal = f"REJECTED: {STATEMENTS[name][0]} has no trusted signature\n"
    assert script(forged.members, forged.trust) == (1, refusal)
