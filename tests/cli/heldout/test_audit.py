"""`heldout ledger` and `heldout audit`, on honest ledgers and on rewritten ones."""

import base64
import json
import subprocess
import sys
import tracemalloc

import pytest

from books import Books, close, copied, failures, honest, released
from heldout import statements
from heldout.audit import backlog
from heldout.audit.auditor import Asked, examine
from heldout.audit.checks import PASSED
from heldout.crypto import signed_note
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats import export
from heldout.formats.node import Release
from heldout.formats.plan import Plan, Terms
from heldout.formats.record import Member, Record
from heldout.formats.trust import Revocation, TrustedKey
from heldout_app.auditor import bundle_checks, ledger_audit, workers
from heldout_cli.output import history_text
from heldout_control.interface import NotFound
from office import Asker, changed
from rig import Desk
from service_rig import Served

OTHER = "e" * 64


def printed(found):
    return "\n".join(history_text.lines(found))


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return honest(Desk(tmp_path_factory.mktemp("audit")))


@pytest.fixture
def books(office):
    return Books(office)


@pytest.fixture
def own(office, tmp_path):
    """A copy that the test may add to."""
    return copied(office, tmp_path / "copy")


@pytest.fixture(scope="module")
def processes():
    with workers.started(3) as running:
        assert running.count == 3
        yield running


@pytest.fixture
def spread(office, processes, monkeypatch):
    """Audits some lines with three processes, in batches that split every run."""
    monkeypatch.setattr(backlog, "BATCH_STEPS", 2)
    return lambda lines: examine(lines, office.home.trust, Asked(), processes)


def exported(office, folder, ciphertext=None):
    office.home.view.write_ledger(ciphertext, path := folder / "export.jsonl")
    return path


def audited(office, folder, **asked):
    return ledger_audit.audit(exported(office, folder), office.home.trust, **asked)


def bundle_of(office, run, folder):
    office.home.view.write_bundle(run, path := folder / f"run-{run}.zip")
    return path


def everything_in(path):
    """With its documents and their payloads decoded."""
    text = path.read_bytes()
    for line in map(json.loads, text.splitlines()):
        text += (data := base64.b64decode(line.get("document", "")))
        if data.startswith(b'{"payload"'):
            text += base64.b64decode(json.loads(data)["payload"])
    return text


def test_an_honest_ledger_passes_and_says_what_happened(office, tmp_path):
    found = audited(office, tmp_path)
    assert failures(found) == {}
    assert "".join(found.json_pieces()) == json.dumps(found.to_json())
    main, private = found.datasets
    assert [(r.position, r.run, r.sequence, r.outcome, r.reason, r.release) for r in main.runs] == [
        (1, 1, 1, "succeeded", None, 1),
        (2, 2, None, "refused", "unknown-signer", None),
        (3, 3, 2, "failed", "no-receipt", 2),
        (4, 5, 3, "failed", "cancelled", None),
        (5, 6, 3, "refused", "plan-reused", None),
        (6, 7, 4, "refused", "node-shared", None),
        (7, 8, 5, "failed", "no-receipt", 3),
        (8, 9, 6, None, None, None),
    ]
    first = main.runs[0]
    assert (first.metrics, first.level, first.site_kind) == (
        {"accuracy": 1},
        "simulated",
        "simulator",
    )
    assert first.model == office.plan.model.image.digest
    assert (main.releases, main.max_runs, main.standing) == (3, 4, "open")
    assert main.notes == ["Run 6 repeats sequence number 3, admitted once at most."]
    assert (private.releases, private.standing, private.notes) == (1, "revoked", [])
    gaps = " ".join(found.not_established)
    for gap in (
        "after this checkpoint",
        "sealed again",
        "outside the ledger",
        "no trusted witness",
    ):
        assert gap in gaps


def test_the_commands(office, tmp_path):
    desk, path = office.desk, tmp_path / "export.jsonl"
    sealed = next(desk.folder.glob("*.sealed"))
    assert desk.heldout("ledger", "-o", path, "--dataset", sealed).returncode == 0
    audit = ("audit", path, "--trust", desk.trust, "--dataset", sealed)
    done = desk.heldout(*audit, "--bundle", bundle_of(office, 8, tmp_path), "--max-releases", 3)
    assert done.returncode == 0, done.stdout
    assert "is run 7 of 8 on this dataset" in done.stdout
    assert "The others: 3 refused, 2 failed, 1 succeeded, 1 open." in done.stdout
    done = desk.heldout(*audit, "--max-releases", 2, "--json")
    assert (done.returncode, json.loads(done.stdout)["verified"]) == (4, False)
    before = sealed.read_bytes()
    done = desk.heldout("ledger", "-o", sealed)
    assert (done.returncode, sealed.read_bytes()) == (2, before)
    assert "is not an export" in done.stderr


def test_an_audit_imports_no_control_plane():
    code = "import sys, heldout_cli.commands.auditor.audit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"heldout_control", "httpx", "fastapi", "sqlite3"} & set(loaded)


def test_each_role_exports_its_own_view_through_the_service(own, tmp_path):
    path, trust = tmp_path / "export.jsonl", own.home.path / "trust.toml"
    with Served(own.home.path) as served:
        bob, reader = served.party("bob", "evaluator"), served.party("reader", "auditor")
        for ciphertext in (None, own.plan.ciphertext):
            with pytest.raises(NotFound):
                bob.desk.write_ledger(ciphertext, path)
        assert not path.exists()
        keys = {"broker": bob.broker.public.id, "signers": [bob.evaluator.public.id]}
        terms = changed(own.resolved.terms, name="bobs", ciphertext=OTHER, key_holder="evaluator")
        bob.desk.register(statements.sign(bob.evaluator, changed(terms, **keys)), None)
        others = [b"private-data", b"private-plan", b'"accuracy":1', own.plan.terms.encode()]
        others += [own.plan.model.image.digest.encode(), own.plan.ciphertext.encode()]
        for party, ciphertext, shown in ((bob, None, 1), (reader, OTHER, 1), (reader, None, 3)):
            party.desk.write_ledger(ciphertext, path)
            found = ledger_audit.audit(path, bundle_checks.read_trust(trust))
            assert (failures(found), len(found.datasets)) == ({}, shown)
            assert {secret in everything_in(path) for secret in others} == {shown == 3}


def hide(books, run):
    for row in books.rows:
        row.hidden = row.event.run == run


def never_log(books, run):
    """Later runs take its number, and get new records, so that only others' signatures tell."""
    books.drop(run)
    for row in (row for row in books.rows if (row.event.run or 0) > run):
        row.event = changed(row.event, run=row.event.run - 1)
        if row.event.kind == "recorded":
            books.resign(
                "recorded", row.event.run, Member.RECORD, Record, "operator", run=row.event.run
            )


def release(books, key="broker", **fields):
    """Run 8 with another release, and so without the record that named the true one."""
    books.resign("released", 8, Member.RELEASE, Release, key, **fields)
    books.drop(8, "recorded")


def spend(books, count):
    books.put("resumed", count=count, before=("admitted", 8))


def plan(books, key="evaluator", **fields):
    books.resign("admitted", 9, Member.PLAN, Plan, key, **fields)


def better_score(books):
    record = statements.unverified(Record, books.row("recorded", 1).documents[Member.RECORD])
    summary = changed(record.summary, metrics={"accuracy": 0.5})
    books.resign("recorded", 1, Member.RECORD, Record, "operator", summary=summary)


def move(books, what, before):
    row = books.rows.pop(books.at(*what))
    books.rows.insert(books.at(*before), row)


def deny(books, run, before):
    books.put("denied", run, books.row("denied", 7).documents, before=before)


def other_terms(books):
    books.register(ciphertext=OTHER)
    books.rows[-1].documents = books.row("registered").documents.copy()


# Each is correctly signed by the ledger: the check that must fail, its words, and the defect.
DEFECTS = {
    "made opaque": ("complete", "is hidden", lambda b: hide(b, 3)),
    "never logged": ("release-numbers", "release 2 is not in", lambda b: never_log(b, 3)),
    "never logged, with no key": ("sequence-numbers", "number 4 of", lambda b: never_log(b, 7)),
    "the first plan is missing": ("sequence-numbers", "number 1 of", lambda b: never_log(b, 1)),
    "a huge gap": ("sequence-numbers", "number 6 to", lambda b: plan(b, sequence=2**52)),
    "a sequence admitted twice": ("sequence-numbers", "as another", lambda b: plan(b, sequence=5)),
    "a run number skipped": ("run-numbers", "3 follows run 1", lambda b: b.drop(2)),
    "a run number reused": (
        "run-numbers",
        "4 follows run 8",
        lambda b: b.edit("admitted", 9, run=4),
    ),
    "a stranger's plan": ("plans", "not trusted", lambda b: plan(b, "operator")),
    "another dataset's plan": ("plans", "other terms", lambda b: plan(b, terms=OTHER)),
    "a changed score": ("records", "misstates: metrics", better_score),
    "a release left unlogged": ("records", "ledger: ", lambda b: b.drop(8, "released")),
    "a denial left unlogged": ("records", "on a denial", lambda b: b.drop(7, "denied")),
    "no record in it": ("records", "missing", lambda b: b.row("recorded", 5).documents.clear()),
    "a withheld record": ("unrecorded-releases", "still be open", lambda b: b.drop(8, "recorded")),
    "the operator releases": (
        "release-signatures",
        "not trusted",
        lambda b: release(b, "operator"),
    ),
    "another plan's release": ("release-signatures", "another", lambda b: release(b, plan=OTHER)),
    "another request's": ("release-signatures", "another", lambda b: release(b, request=OTHER)),
    "another dataset's": ("release-signatures", "another", lambda b: release(b, terms=OTHER)),
    "a release repeated": ("release-numbers", "release 2 again", lambda b: release(b, number=2)),
    "a spent release": ("release-numbers", "release 3 again", lambda b: spend(b, 3)),
    "past the limit": ("release-limit", "allow 4", lambda b: release(b, number=5)),
    "resumed past the limit": ("release-limit", "allow 4", lambda b: b.put("resumed", count=5)),
    "released when revoked": (
        "revoked-datasets",
        "(released",
        lambda b: b.put("revoked", before=("released", 8)),
    ),
    "admitted when revoked": (
        "revoked-datasets",
        "(admitted",
        lambda b: b.put("revoked", before=("admitted", 9)),
    ),
    "resumed when revoked": (
        "revoked-datasets",
        "(resumed",
        lambda b: b.put("resumed", count=1, terms=b.office.private.terms),
    ),
    "admitted when frozen": ("restores", "9", lambda b: b.put("restored", before=("admitted", 9))),
    "two terms": ("one-terms", "two sets", lambda b: b.register(max_runs=None)),
    "listed with no event": ("terms", "no event", lambda b: b.listed.append(OTHER)),
    "not registered": ("terms", "not registered", lambda b: b.edit("registered", kind="resumed")),
    "registered with other terms": ("terms", "other terms", other_terms),
    "a stranger's terms": (
        "terms",
        "not trusted",
        lambda b: b.resign("registered", None, Member.TERMS, Terms, "operator"),
    ),
    "registered twice": ("event-order", "is repeated", lambda b: b.put("registered")),
    "two records": ("event-order", "is repeated", lambda b: b.rows.append(b.row("recorded", 1))),
    "admitted and refused": ("event-order", "follows the gate", lambda b: b.put("refused", 9)),
    "no admission": ("event-order", "before the gate", lambda b: b.put("started", 10)),
    "after the record": ("event-order", "wrong side", lambda b: b.put("started", 5)),
    "lapsed while open": ("event-order", "wrong side", lambda b: b.put("lapsed", 9)),
    "refused, then started": (
        "event-order",
        "follows a refusal",
        lambda b: b.put("started", 2, before=("recorded", 2)),
    ),
    "unasked": ("event-order", "no request", lambda b: move(b, ("released", 8), ("requested", 8))),
    "two answers": ("event-order", "another answer", lambda b: deny(b, 8, ("recorded", 8))),
    "a release of no run": ("event-order", "its kind", lambda b: b.put("released")),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_a_dishonest_ledger_fails_by_name(books, spread, name):
    check, words, defect = DEFECTS[name]
    defect(books)
    found = books.audit()
    assert words in failures(found).get(check, ""), failures(found)
    assert bool(found.datasets) == (name == "a withheld record")
    assert spread(books.lines()) == found


def test_a_plan_of_a_trusted_evaluator_whom_the_terms_do_not_name(books, office):
    other, documents = PrivateKey.generate(), books.row("admitted", 9).documents
    body = statements.unverified(Plan, documents[Member.PLAN])
    documents[Member.PLAN] = statements.sign(other, body)
    entry = TrustedKey(role="evaluator", name="other", key=other.public.text)
    trust = changed(office.home.trust, keys=[*office.home.trust.keys, entry])
    assert "not trusted" in failures(examine(books.lines(), trust, Asked())).get("plans", "")


def test_a_run_that_was_never_logged_shows_in_others_signatures_alone(books):
    never_log(books, 3)
    assert set(failures(books.audit())) == {"release-numbers", "sequence-numbers"}


def test_a_run_left_out_of_the_export(books):
    signed = books.checkpoint()
    books.drop(3)
    assert set(failures(books.audit(books.lines(signed)))) == {"export"}


def test_a_run_passed_off_as_another_datasets(books):
    hide(books, 3)
    lines = [
        line.replace(b'"leaf": "', b'"leaf": "00')[:-5] + b'"}\n' if b'"leaf"' in line else line
        for line in books.lines()
    ]
    assert set(failures(books.audit(lines))) == {"root"}


def test_a_rewritten_history_is_caught_by_an_earlier_bundle(office, books, tmp_path):
    held, path = bundle_of(office, 1, tmp_path), tmp_path / "export.jsonl"
    books.rows = books.rows[: books.at("admitted", 8)]  # the last runs leave no gap
    path.write_bytes(b"".join(books.lines()))
    assert ledger_audit.audit(path, office.home.trust).verified
    found = failures(ledger_audit.audit(path, office.home.trust, bundles=[held]))
    assert list(found) == ["held-checkpoints"]
    assert "stale, or the ledger was rolled back" in found["held-checkpoints"]
    for _ in range(20):
        books.put("resumed", count=2)
    path.write_bytes(b"".join(books.lines()))
    found = failures(ledger_audit.audit(path, office.home.trust, bundles=[held]))
    assert list(found) == ["no-fork"]
    assert f"Keep {held} and the export" in found["no-fork"]


def test_an_earlier_export_serves_as_a_checkpoint(office, books, tmp_path):
    earlier = tmp_path / "earlier.jsonl"
    books.rows.pop()
    earlier.write_bytes(b"".join(books.lines()))
    assert audited(office, tmp_path, checkpoints=[earlier]).verified
    books.edit("admitted", 1, time=0)
    earlier.write_bytes(b"".join(books.lines()))
    assert list(failures(audited(office, tmp_path, checkpoints=[earlier]))) == ["no-fork"]


def test_a_site_key_from_the_operator_is_stated(books):
    trust = books.home.trust
    doubted = changed(trust, sites=[changed(site, unconfirmed=True) for site in trust.sites])
    assert "key of site" not in " ".join(books.audit().not_established)
    assert "key of site simulator" in " ".join(books.audit(trust=doubted).not_established)


def test_every_earlier_checkpoint_agrees_and_every_forked_one_does_not(office, books):
    sizes, lines = range(1, len(books.rows) + 1), books.lines()
    assert books.audit(lines, checkpoints={str(n): books.checkpoint(n) for n in sizes}).verified
    books.rows[4].salt = "1" * 32
    for size in (4, 5, 16, len(books.rows)):
        found = failures(books.audit(lines, checkpoints={"held": books.checkpoint(size)}))
        assert ("proof of a fork" in found.get("no-fork", "")) == (size > 4)


def test_two_checkpoints_prove_a_fork_with_no_export(office, books, tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.write_bytes(books.checkpoint())
    books.edit("admitted", 9, time=0)
    other.write_bytes(books.checkpoint())
    held = ("--checkpoint", one, "--checkpoint", other)
    done = office.desk.heldout("audit", "--trust", office.desk.trust, *held)
    assert done.returncode == 4
    assert "proof of a fork" in done.stdout
    assert f"Keep {one} and {other}" in done.stdout
    held = {"one": one.read_bytes(), "other": other.read_bytes()}
    assert set(failures(books.audit([], checkpoints=held))) == {"export", "no-fork"}
    other.write_bytes(books.checkpoint(5))
    with pytest.raises(InputError, match="give an export"):
        ledger_audit.audit(None, office.home.trust, checkpoints=[one, other])


def test_a_checkpoint_counts_only_from_this_trusted_ledger(books):
    key, trust, origin = PrivateKey.generate(), books.home.trust, books.home.settings.origin
    false = signed_note.sign_checkpoint(
        signed_note.Checkpoint(origin, len(books.rows), bytes(32)), key
    )
    assert set(failures(books.audit(books.lines(false)))) == {"checkpoint"}
    assert set(failures(books.audit(checkpoints={"held": false}))) == {"held-checkpoints"}
    foreign = signed_note.sign_checkpoint(signed_note.Checkpoint("elsewhere", 1, bytes(32)), key)
    listed = TrustedKey(role="ledger", name="elsewhere", key=key.public.text)
    trust = changed(trust, keys=[*trust.keys, listed])
    found = failures(books.audit(trust=trust, checkpoints={"held": foreign}))
    assert found == {"held-checkpoints": "held is of another ledger, elsewhere"}


def test_the_witness_rule_holds(books):
    key, trust, signed = PrivateKey.generate(), books.home.trust, books.checkpoint()
    listed = TrustedKey(role="witness", name="w", key=key.public.text)
    trust = changed(trust, keys=[*trust.keys, listed], witnesses=1)
    assert set(failures(books.audit(trust=trust))) == {"witnesses"}
    found = books.audit(books.lines(signed + signed_note.cosignature(signed, "w", key, 1)), trust)
    assert (found.verified, found.witnesses) == (True, ["w"])
    assert "no trusted witness" not in " ".join(found.not_established)


def test_a_revoked_key_counts_until_its_place(books):
    key, place = books.home.key("evaluator").public.id, books.at("admitted", 9)
    for kept, failed in ((place + 1, set()), (place, {"plans"})):
        revoked = [Revocation(key=key, kept={books.home.settings.origin: kept})]
        assert (
            set(failures(books.audit(trust=changed(books.home.trust, revoked=revoked)))) == failed
        )


def test_a_bundle_must_verify_and_be_in_the_audit(office, books, tmp_path):
    held, bad = bundle_of(office, 4, tmp_path), tmp_path / "bad.zip"
    bad.write_bytes(b"no zip")
    assert "does not verify" in failures(audited(office, tmp_path, bundles=[bad]))["bundles"]
    found = audited(office, tmp_path, bundles=[held], dataset=office.plan.ciphertext)
    assert set(failures(found)) == {"bundles"}
    books.register(ciphertext=office.private.ciphertext)
    books.listed = books.listed[-1:]
    for row in books.rows[:-1]:
        row.hidden = True
    found = books.audit(bundles={"held": bundle_checks.verify(held, office.home.trust)})
    assert set(failures(found)) == {"bundles", "one-terms", "complete"}


def test_the_auditors_demands(office, books):
    assert set(failures(books.audit(dataset=OTHER))) == {"required-dataset"}
    assert set(failures(books.audit(max_releases=2))) == {"required-max-releases"}
    found = books.audit(dataset=office.private.ciphertext, max_releases=1)
    assert (failures(found), [d.name for d in found.datasets]) == ({}, ["private-data"])


def test_a_running_run_is_not_a_pass_until_it_is_recorded(own, tmp_path):
    asker = released(own, own.plan)
    found = audited(own, tmp_path)
    assert list(failures(found)) == ["unrecorded-releases"]
    assert printed(found).startswith("NOT VERIFIED")
    close(asker)
    assert audited(own, tmp_path).verified


def test_a_release_that_came_after_the_record_counts(own, tmp_path):
    asker = Asker(own, own.plan)
    case = own.plane.keys.case(own.plane.keys.log_request(asker.number, asker.request()))
    close(asker)
    own.plane.broker.deliver(own.plane.keys, own.plane.broker.decide(case))
    main = audited(own, tmp_path).datasets[0]
    assert main.releases == 4
    assert "Release 4 was logged after run 10 had ended" in main.notes[0]


def test_a_restore_is_stated_with_what_it_lost(own, tmp_path):
    plan = own.dataset(name="unlimited", max_runs=None)
    restored = copied(own, tmp_path / "restored")
    close(released(own, plan))
    lost = bundle_of(own, 10, tmp_path)
    restored.plane.mark_restored()
    found = audited(restored, tmp_path, max_releases=9)
    assert "not resumed" in failures(found)["required-max-releases"]
    assert [dataset.standing for dataset in found.datasets] == ["frozen", "revoked", "frozen"]
    restored.home.view.resume(plan.ciphertext, own.resumption(plan.terms, 1, 1))
    restored.home.skip_sequences(plan.terms, 1)
    close(released(restored, plan))
    found = audited(restored, tmp_path)
    assert (failures(found), found.datasets[2].releases) == ({}, 2)
    said = ("was restored", "was resumed", "Release 1 is not in", "sequence number 1 of")
    assert all(words in n for words, n in zip(said, found.datasets[2].notes, strict=True))
    assert "Read the notes." in printed(found)
    assert "no-fork" in failures(audited(restored, tmp_path, bundles=[lost]))


def test_a_restore_excuses_no_later_gap(books):
    books.put("restored", before=("admitted", 1))
    books.put("resumed", count=0, before=("admitted", 1))
    never_log(books, 3)
    assert set(failures(books.audit())) == {"release-numbers", "sequence-numbers"}


def document(data, last=0):
    return json.dumps({"document": base64.b64encode(data).decode(), "last": last}).encode() + b"\n"


def swap(lines, old, new):
    return [line.replace(old, new) for line in lines]


MALFORMED = {
    "cut short": lambda lines: [*lines[:-1], lines[-1][:-9]],
    "of the": lambda lines: lines[:-2],
    "goes on past": lambda lines: [*lines, lines[-1]],
    "is a zip": lambda lines: [b"PK\x03\x04"],
    "not from `heldout ledger`": lambda lines: lines[1:],
    "not a JSON object": lambda lines: [lines[0], b"[]\n"],
    "not valid JSON": lambda lines: [lines[0], b"[" * 100_000 + b"\n"],
    "key is repeated": lambda lines: swap(lines, b'"index": 0,', b'"index": 0, "index": 0,'),
    "upgrade heldout": lambda lines: swap(lines, b'"version": 1, "ch', b'"version": 2, "ch'),
    "longer than": lambda lines: [lines[0], document(bytes(export.MAX_LINE_BYTES))],
    "not base64": lambda lines: [lines[0], b'{"document": "\\u00e9", "last": 0}\n'],
    "document is repeated": lambda lines: [*lines[:2], *lines[1:]],
    "does not name a document": lambda lines: [lines[0], document(b"stray"), *lines[1:]],
    "more documents than": lambda lines: [lines[0], *(document(b"%d" % n) for n in range(99))],
    "missing or was changed": lambda lines: [lines[0], document(b"other"), *lines[2:]],
    "in place of 0": lambda lines: swap(lines, b'"index": 0,', b'"index": 1,'),
    "does not list": lambda lines: [
        *lines[:2],
        lines[2].replace(json.loads(lines[2])["event"]["terms"].encode(), OTHER.encode()),
    ],
    "leaf: String should": lambda lines: [lines[0], b'{"leaf": "00"}\n'],
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_export_says_why(books, spread, tmp_path, words):
    (path := tmp_path / "export").write_bytes(b"".join(MALFORMED[words](books.lines())))
    found = failures(ledger_audit.audit(path, books.home.trust))
    assert list(found) == ["export"]
    assert words in found["export"]
    assert failures(spread(MALFORMED[words](books.lines()))) == found


def test_memory_does_not_grow_with_the_documents(own, tmp_path, monkeypatch):
    with own.plane.ledger.db.transaction():
        for n in range(60):
            log = {Member.START_LOG: bytes([n]) * 500_000}
            own.plane.ledger.append("restored", own.private.terms, None, log)
    audited(own, tmp_path)  # the models are built on first use
    tracemalloc.start()
    try:
        assert audited(own, tmp_path).verified
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(export, "MAX_KEPT_BYTES", 400_000)
    assert "at once" in failures(audited(own, tmp_path))["export"]


def test_text_from_the_ledger_is_printed_safely(books):
    plan(books, name="a\u202eb\u2028c")
    books.register(name="d\u202ee", ciphertext=OTHER)
    good = printed(books.audit())
    bad = printed(books.audit([books.lines()[0], b'{"\\u001b[2J": 1, "leaf": 1}\n']))
    assert "a b c" in good
    assert all(line.isprintable() for line in (good + bad).split("\n"))


def test_every_check_is_documented(pytestconfig):
    guide = (pytestconfig.rootpath / "docs/guides/auditor.md").read_text()
    page = guide.partition("## Checks of an audit")[2]
    rows = page.partition("\n## ")[0].split("\n| `")[1:]
    assert [row.partition("`")[0] for row in rows] == list(PASSED)


@pytest.mark.parametrize("hidden", [True, False])
def test_decoy_terms_cannot_stand_in_for_the_true_ones(office, books, hidden):
    for row in books.rows:
        row.hidden = hidden
    if hidden:
        books.listed = []
    else:  # shown, but passed off as the terms of another file
        books.resign("registered", None, Member.TERMS, Terms, "evaluator", ciphertext=OTHER)
    books.register(salt="0" * 32)
    assert "complete" in failures(books.audit(dataset=office.plan.ciphertext, max_releases=0))


def test_an_event_under_another_tag(books):
    books.edit("admitted", 9, ciphertext=OTHER)
    assert "complete" in failures(books.audit())


@pytest.mark.parametrize("forgery", ["none", "unsigned", "operator", "other terms", "other count"])
def test_only_the_owner_can_excuse_a_gap(office, books, forgery):
    terms = OTHER if forgery == "other terms" else office.plan.terms
    key = "operator" if forgery == "operator" else "evaluator"
    signed = office.resumption(terms, 4 if forgery == "other count" else 3, 6, key)
    never_log(books, 3)
    books.put("restored")
    books.put(
        "resumed", None, {} if forgery == "unsigned" else {"resumption.json": signed}, count=3
    )
    faults = {"event-order", "release-numbers", "sequence-numbers"}
    assert set(failures(books.audit())) == (set() if forgery == "none" else faults)


def revoke_before(books, kind, run):
    books.put("revoked", before=(kind, run))
    books.edit("revoked", time=books.row(kind, run).event.time)


@pytest.mark.parametrize("kind", ["released", "lapsed"])
def test_an_answer_that_was_on_its_way_at_a_revocation_is_stated(own, tmp_path, kind):
    plan = own.dataset(name="revoked-late")
    asker = Asker(own, plan)
    request = own.plane.keys.log_request(asker.number, asker.request())
    answer = own.plane.broker.decide(own.plane.keys.case(request))
    own.plane.ledger.append("revoked", plan.terms, None)
    if kind == "lapsed":
        own.plane.recorder.close(asker.number, {}, asker.job)
    own.plane.ledger.append(kind, plan.terms, asker.number, {Member.RELEASE: answer})
    own.plane.recorder.close(asker.number, {}, asker.job)
    found = audited(own, tmp_path)
    assert failures(found) == {}
    dataset = found.datasets[-1]
    assert (dataset.standing, dataset.releases) == ("revoked", 1)
    assert "asked for the key before the revocation" in dataset.notes[0]
    assert ("late-release" in [c.id for c in dataset.runs[0].cautions]) == (kind == "lapsed")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("released", "run 1 got the key after the revocation"),
        ("requested", "(released, of run 1) follows the revocation"),
    ],
)
def test_no_job_may_get_the_key_or_ask_for_it_after_a_revocation(books, kind, words):
    revoke_before(books, kind, 1)
    assert words in failures(books.audit())["revoked-datasets"]


def test_faults_keep_the_ledgers_order(books):
    revoke_before(books, "released", 1)
    faults = failures(books.audit())["revoked-datasets"].split("; ")
    assert faults[0] == "run 1 got the key after the revocation"
    assert faults[1].endswith("(admitted, of run 3) follows the revocation")


def test_notes_keep_the_ledgers_order(own):
    asker = Asker(own, own.plan)
    case = own.plane.keys.case(own.plane.keys.log_request(asker.number, asker.request()))
    close(asker)
    own.plane.broker.deliver(own.plane.keys, own.plane.broker.decide(case))
    (books := Books(own)).put("restored")
    books.put("revoked")
    late, restored, *_ = books.audit().datasets[0].notes
    assert "after run 10 had ended" in late
    assert "was restored" in restored


@pytest.mark.parametrize("alone", [False, True])
def test_two_datasets_of_one_name_are_pointed_out(own, tmp_path, alone):
    name = own.resolved.terms.name
    again = own.dataset(name=f" {name.upper()}")
    close(released(own, again))
    asked = {"dataset": again.ciphertext} if alone else {}
    found = audited(own, tmp_path, bundles=[bundle_of(own, 10, tmp_path)], **asked)
    assert failures(found) == {}
    assert [dataset.namesakes for dataset in found.datasets] == ([1] if alone else [1, 0, 1])
    assert own.plan.ciphertext in found.datasets[-1].notes[-1]
    assert "is run 1 of 1" in printed(found)
    assert "Another dataset has the same name" in printed(found)
