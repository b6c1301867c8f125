"""What `ledger`, `audit` and `report` tell an auditor, and what they keep."""

import csv
import zipfile

import pytest

from books import Books, close, copied, failures, released
from heldout.crypto import signed_note
from heldout.crypto.keys import PrivateKey
from heldout.errors import EvidenceError
from heldout_app.auditor import ledger_audit
from office import Office
from rig import Desk
from service_rig import Served


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("commands"))
    made = Office(desk, sealed=desk.seal("--max-runs", "4"))
    made.stage()
    made.home.courier(made.admit(made.fresh())).follow(lambda words: None)
    close(released(made, made.plan))
    made.export, made.zip = desk.folder / "export.jsonl", desk.folder / "run.zip"
    made.home.view.write_ledger(None, made.export)
    made.home.view.write_bundle(2, made.zip)
    return made


def test_the_head_is_exported_when_an_older_checkpoint_is_better_cosigned(office, tmp_path):
    own, key = copied(office, tmp_path / "copy"), PrivateKey.generate()
    desk, held = office.desk, tmp_path / "held"
    adding = ("trust", "add", "witness", "w", key.public.text)
    assert desk.heldout(*adding, "--trust", own.home.path / "trust.toml").returncode == 0
    own = own.moved(own.home.path)
    ledger = own.plane.ledger
    size = ledger.size()
    own.plane.cosignatures.add(size, signed_note.cosignature(ledger.checkpoint(size), "w", key, 1))
    own.dataset(name="later")
    held.write_bytes(ledger.checkpoint(ledger.size()))

    def faults(through, **options):
        through.write_ledger(own.plan.ciphertext, path := tmp_path / "export.jsonl", **options)
        return failures(ledger_audit.audit(path, own.home.trust, checkpoints=[held]))

    with Served(own.home.path) as served:
        for through in (own.home.view, served.party("reader", "auditor").desk):
            assert "`heldout ledger --head`" in faults(through)["held-checkpoints"]
            assert faults(through, head=True) == {}


@pytest.mark.parametrize("kinds", [["resumed"], ["restored", "resumed"]])
@pytest.mark.parametrize("lost", [[1], [1, 2]])
def test_a_report_shows_an_excused_gap(office, tmp_path, kinds, lost):
    books, path = Books(office), tmp_path / "export.jsonl"
    for kind in kinds:
        count = {"count": len(lost)} if kind == "resumed" else {}
        books.put(kind, before=("admitted", 2), **count)
    for run in lost:
        books.drop(run)
    for row in books.rows:  # as if the first had never been logged
        if row.event.run:
            row.event = row.event.model_copy(update={"run": 1})
    if lost == [1]:
        books.rows = books.rows[: books.at("admitted", 1) + 1]
    path.write_bytes(b"".join(books.lines()))
    html, table = tmp_path / "out.html", tmp_path / "out.csv"
    done = office.desk.heldout(
        "report", path, "--trust", office.desk.trust, "-o", html, "--csv", table
    )
    assert done.returncode == 0, done.stdout
    assert "Read the notes." in done.stdout
    assert "Read the notes." in html.read_text()
    (row,) = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert row["releases"] == str(len(lost))
    assert "is not in the ledger" in row["notes"]
    assert ("sequence number 1" in row["notes"]) == (lost == [1])
    assert ("restore" in row["notes"]) == ("restored" in kinds)


def test_a_bundle_serves_as_a_checkpoint(office, tmp_path):
    trust, books = office.home.trust, Books(office)
    assert ledger_audit.audit(office.export, trust, checkpoints=[office.zip]).verified
    books.edit("registered", time=1)
    (forked := tmp_path / "forked.jsonl").write_bytes(b"".join(books.lines()))
    assert "no-fork" in failures(ledger_audit.audit(forked, trust, checkpoints=[office.zip]))
    with zipfile.ZipFile(other := tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(EvidenceError, match=r"other\.zip"):
        ledger_audit.audit(office.export, trust, checkpoints=[other])


def test_verify_and_show_send_an_export_to_audit(office):
    for command in (("verify", "--trust", office.desk.trust), ("show",)):
        done = office.desk.heldout(*command, office.export)
        assert done.returncode == 4
        assert "`heldout audit " in done.stdout + done.stderr


def test_an_export_is_never_replaced(office, tmp_path):
    path = tmp_path / "export.jsonl"
    assert office.desk.heldout("ledger", "--head", "-o", path).returncode == 0
    path.write_bytes(before := path.read_bytes()[:-1])
    done = office.desk.heldout("ledger", "-o", path)
    assert (done.returncode, path.read_bytes()) == (2, before)
    assert "proof of a fork" in done.stderr
