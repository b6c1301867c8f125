"""The console's list pages, through the whole application in this process."""

import html
import itertools
import re
from types import SimpleNamespace

import pytest

from books import close, released
from console_rig import signed_in
from heldout import statements
from heldout.crypto import signed_note
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.node import Receipt
from heldout.formats.record import Member
from heldout.formats.trust import TrustedKey
from heldout_app.home.home import Home
from heldout_control.console import comparing, listing, plot
from office import Office, changed
from rig import Desk

HOSTILE = "<script>alert(1)</script>\"><b x='&\u202e"
PAGES = ("runs", "datasets", "compare", "ledger", "sites")


def badly_wiped(office, plan):
    asker = released(office, plan)
    real = statements.unverified(Receipt, asker.real[Member.RECEIPT])
    receipt = changed(real, prolog=sha256(asker.prolog), run=None, unmounted=False)
    key = PrivateKey.from_pem((office.home.path / "simulator/node.key").read_bytes())
    office.plane.close(asker.number, {Member.RECEIPT: statements.sign(key, receipt)}, asker.job)


def populate(folder):
    """Alice's runs: 1 and 5 succeed, 2 and 3 fail, 4 is refused, 6 is open. Bob's 7 is refused."""
    office = Office(Desk(folder))
    home, plan = office.home, office.plan
    office.stage()
    home.courier(office.admit(office.fresh())).follow(lambda words: None)
    badly_wiped(office, plan)
    odd = changed(office.dataset(name=HOSTILE, max_runs=3), name=HOSTILE)
    close(released(office, odd))
    office.admit(office.fresh(), PrivateKey.generate())
    varied = changed(plan, model=changed(plan.model, env={"NOTE": HOSTILE}))
    home.courier(office.admit(office.fresh(varied))).follow(lambda words: None)
    office.admit(office.fresh())
    trust = home.path / "trust.toml"
    trust.write_text(trust.read_text().replace('name = "evaluator"', 'name = "alice"'))
    key = PrivateKey.generate()
    alice, bob = (
        signed_in(home, "alice", key=home.key("evaluator")),
        signed_in(home, "bob", key=key),
    )
    broker = next(k for k in home.trust.keys if (k.role, k.name) == ("broker", "bob"))
    own = {"broker": broker.public.id, "key_holder": "evaluator", "signers": [key.public.id]}
    terms = changed(office.resolved.terms, name="bobs-data", ciphertext="b" * 64, **own)
    view = home.view.register(statements.sign(key, terms), None)
    office.admit(changed(plan, name="bobs-plan", terms=view.terms), key)
    clients = {"operator": signed_in(home), "alice": alice, "bob": bob}
    return SimpleNamespace(office=office, main=plan.ciphertext, odd=odd.ciphertext, **clients)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return populate(tmp_path_factory.mktemp("lists"))


def get(client, path, status=200, **query):
    reply = client.get(f"/console/{path}", params=query or None)
    assert (reply.status_code, reply.headers["content-type"][:9]) == (status, "text/html")
    return reply.text


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def rows(page):
    bodies = "".join(re.findall(r"<tbody>(.*?)</tbody>", page, re.S))
    return [words(row) for row in re.findall(r"<tr.*?</tr>", bodies, re.S)]


def numbers(page):
    return [int(n) for n in re.findall(r'href="/console/runs/(\d+)"', page)]


def link(page, rel):
    found = re.search(rf'rel="{rel}" href="([^"]*)"', page)
    return found and html.unescape(found[1])


def test_filters_alone_and_together(world):
    for query, expected in [
        ({}, [7, 6, 5, 4, 3, 2, 1]),
        ({"outcome": "", "dataset": "", "name": ""}, [7, 6, 5, 4, 3, 2, 1]),
        ({"outcome": "open"}, [6]),
        ({"outcome": "succeeded"}, [5, 1]),
        ({"outcome": "refused"}, [7, 4]),
        ({"dataset": world.main}, [6, 5, 4, 2, 1]),
        ({"name": HOSTILE}, [3]),
        ({"name": "test", "outcome": "failed", "dataset": world.main}, [2]),
        ({"name": "OBS-pl"}, [7]),
        ({"dataset": "BOBS"}, [7]),
        ({"evaluator": "lic", "outcome": "refused"}, [4]),
        ({"model": "IMAGE-", "name": "bobs"}, [7]),
    ]:
        assert numbers(get(world.operator, "runs", **query)) == expected
    for key, text in itertools.product(
        ("name", "dataset", "evaluator", "model"), ("nothing", "%", "' OR 1 --", "\0")
    ):
        assert "No run matches" in get(world.operator, "runs", **{key: text})
    assert numbers(get(world.alice, "runs", evaluator="bob")) == []
    assert numbers(get(world.alice, "runs", dataset="bobs")) == []


def test_paging_keeps_the_filter_and_goes_both_ways(world, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    page = get(world.alice, "runs", name="test")
    assert (numbers(page), link(page, "prev")) == ([6, 5], None)
    for rel, expected in [("next", [4, 2]), ("next", [1]), ("prev", [4, 2]), ("prev", [6, 5])]:
        page = get(world.alice, "runs" + link(page, rel))
        assert numbers(page) == expected
        assert (not link(page, "next"), not link(page, "prev")) == (1 in expected, 6 in expected)


@pytest.mark.parametrize("path", ["ledger", "datasets"])
def test_paging_shows_every_row_once(world, monkeypatch, path):
    monkeypatch.setattr(listing, "PAGE", 1000)
    whole, seen, onward = rows(get(world.operator, path)), [], ""
    monkeypatch.setattr(listing, "PAGE", 2)
    while onward is not None:
        page = get(world.operator, path + onward)
        seen, onward = seen + rows(page), link(page, "next")
    assert seen == whole
    assert len(whole) == {"ledger": world.office.plane.ledger.size(), "datasets": 3}[path]


def test_every_listed_run_is_marked_simulated_even_without_evidence(world):
    for path in ("runs", f"datasets/{world.main}", "compare?run=4&run=6", "ledger", "sites"):
        page = get(world.operator, path)
        assert words(page).count("Simulated") >= len(numbers(page)) > 0
        marked = re.findall(r'/runs/\d+">Run \d+</a> <span class="badge simulated">', page)
        assert len(marked) == len(numbers(page))
        assert "without verification" in page


def test_a_run_numbered_at_a_lab_is_not_marked_simulated(simulated):
    office = Office(simulated)
    office.plane.site = changed(office.plane.site, name="lab", kind="lab")
    office.admit(office.fresh())
    [row] = rows(get(signed_in(office.home), "runs"))
    assert "in a lab, not a centre" in row
    assert "simulated" not in row.lower()


def test_users_text_stays_text(world):
    for path in (
        "runs",
        "datasets",
        f"datasets/{world.odd}",
        "compare?run=3&run=5",
        "ledger?before=22",
    ):
        page = get(world.alice, path)
        assert HOSTILE in words(page)
        assert "<script" not in page
        assert "<b x=" not in page
    assert "<script" not in get(world.alice, "runs", name=HOSTILE + "?")
    assert "<script" not in get(world.alice, f"datasets/{world.main}", metric=HOSTILE)


def test_an_evaluator_sees_nothing_of_anothers(world):
    for path in (*PAGES, "ledger?before=20", "runs?outcome=succeeded", "runs?name=test"):
        page = get(world.bob, path)
        assert set(numbers(page)) <= {7}
        for secret in (world.main[:8], world.odd[:8], "alert(1)", "Wipe failed", "Clean"):
            assert secret not in page
        assert "bobs" not in get(world.alice, path)
    assert numbers(get(world.bob, "runs")) == [7]
    for theirs, absent in [
        (f"datasets/{world.main}", f"datasets/{'0' * 64}"),
        (f"runs?dataset={world.main}", f"runs?dataset={'0' * 64}"),
        ("compare?run=7&run=1", "compare?run=7&run=99"),
    ]:
        assert get(world.bob, theirs, 404) == get(world.bob, absent, 404).replace("n 99", "n 1")


def test_an_evaluator_is_listed_their_own_events_alone(world, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 1000)
    every = rows(get(world.operator, "ledger"))
    bobs = [row for row in every if "bobs-data" in row]
    assert rows(get(world.bob, "ledger")) == bobs != []
    assert rows(get(world.alice, "ledger")) == [row for row in every if row not in bobs]
    monkeypatch.setattr(listing, "PAGE", len(bobs))
    assert link(get(world.bob, "ledger"), "next") is None
    assert "No events of yours yet" in get(signed_in(world.office.home, "carol"), "ledger")


def test_each_dataset_is_listed_with_its_evaluator(world):
    owners = [re.search(r"(\S+) Active", row)[1] for row in rows(get(world.operator, "datasets"))]
    assert owners == ["bob", "alice", "alice"]
    assert "bob" not in get(world.alice, "datasets")


def test_each_member_says_how_it_was_verified(world):
    for name, said in [
        (Member.RECEIPT, "verified : a signature was checked"),
        (Member.POLICY, "verified : matches a signed digest"),
        (Member.RESULTS, "verified : matches a signed digest"),
        (Member.PROOF, "verified : matches the signed checkpoint"),
        (Member.SCHEDULER_CONFIG, "logged : on the operator's word"),
    ]:
        assert f"Standing {said}" in words(get(world.alice, f"runs/1/members/{name}"))


def test_a_runs_page_in_plain_words(world):
    assert "none: it never ran" in get(world.alice, "runs/4")
    assert "No courier has reported" in get(world.alice, "runs/6")
    assert "`" not in get(world.alice, "runs/1") + get(world.alice, "runs/99", 404)


def test_a_broken_trust_file_is_explained_to_the_operator_alone(world):
    path = world.office.home.path / "trust.toml"
    auditor, whole = signed_in(world.office.home, "audrey", "auditor"), path.read_text()
    path.write_text("not = = TOML")
    try:
        for page in ("runs/1", "runs/1/live", "runs/1/bundle", "datasets", "ledger", "sites"):
            assert str(path) in get(world.operator, page, 503)
            for client in (auditor, world.alice):
                said = get(client, page, 503)
                assert "trust file needs correcting" in said and "trust.toml" not in said
        for page in ("runs", "compare?run=1&run=5", f"datasets/{world.main}"):
            assert "trust.toml" not in auditor.get(f"/console/{page}").text
    finally:
        path.write_text(whole)


def test_a_run_awaits_witnesses_and_is_drawn_again_once_cosigned(simulated):
    office, key = Office(simulated), PrivateKey.generate()
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    office.home.add_to_trust(TrustedKey(role="witness", name="w", key=key.public.text))
    path = office.home.path / "trust.toml"
    path.write_text("witnesses = 1\n" + re.sub(r"(?m)^witnesses.*", "", path.read_text()))
    client, size = signed_in(office.home), office.plane.ledger.size()
    page = get(client, "runs/1/live")
    assert "Awaiting witnesses" in page and "the node signed a clean wipe" in page
    for wrong in ('data-phase="ended"', 'id="score"', "Succeeded", "NOT verify"):
        assert wrong not in page
    assert "Awaiting witnesses Not final yet" in rows(get(client, "runs"))[0]
    assert 'id="best"' not in get(client, f"datasets/{office.plan.ciphertext}")
    seen = re.search('data-tag="(.*?)"', page)[1]
    assert client.get(f"/console/runs/1/live?seen={seen}").status_code == 204
    line = signed_note.cosignature(office.plane.ledger.checkpoint(size), "w", key, 1)
    office.plane.cosignatures.add(size, line)
    page = get(client, "runs/1/live", seen=seen)
    assert "Succeeded, verified" in page and 'data-phase="ended"' in page
    assert "Succeeded accuracy 1" in rows(get(client, "runs"))[0]


def test_the_ledger_shows_its_checkpoint_and_who_cosigned_how_much(world):
    plane, key = world.office.plane, PrivateKey.generate()
    page, size = get(world.alice, "ledger"), plane.ledger.size()
    assert plane.ledger.checkpoint(size).decode() in html.unescape(page)
    assert "heldout witness --entry" in page
    world.office.home.add_to_trust(TrustedKey(role="witness", name="<i>w", key=key.public.text))
    line = signed_note.cosignature(plane.ledger.checkpoint(5), "<i>w", key, 1)
    plane.cosignatures.add(5, line)
    page = words(get(world.alice, "ledger"))
    assert f"Cosigned by <i>w : the first 5 of {size} events" in page
    assert line.decode().strip() in page


def test_a_clean_wipe_does_not_hide_earlier_trouble(world):
    [row] = rows(get(world.alice, "sites"))
    assert re.search("Clean Run 5 .* No receipt Run 3 Simulated Wipe failed Run 2", row)
    assert rows(get(world.operator, "sites")) == [row]
    assert "No node to show yet" in get(world.bob, "sites")


def test_a_dataset_shows_releases_and_plots_every_run(world, monkeypatch):
    assert [
        re.search(r"Active (.*) The", row)[1] for row in rows(get(world.alice, "datasets"))
    ] == [
        "1 of 3",
        "3 used, no limit",
    ]
    page = get(world.alice, f"datasets/{world.main}")
    endings = [(1, "1"), (2, "failed"), (4, "refused"), (5, "1"), (6, "in progress")]
    assert re.findall("<title>(Run .*)</title>", page) == [
        f"Run {n}, simulated: {ending}" for n, ending in endings
    ]
    assert numbers(page) == [1, 6, 5, 4, 2, 1]
    other = words(get(world.alice, f"datasets/{world.odd}"))
    assert "No run has a score" in other and "Key releases left 2" in other
    monkeypatch.setattr(listing, "PAGE", 2)
    page = get(world.alice, f"datasets/{world.main}")
    assert (numbers(page), page.count("<title>Run ")) == ([1, 6, 5], 5)


def scored(world, number, **metrics):
    run = listing.Listing(world.office.plane, None, world.office.home.trust).run(number)
    return listing.Listed(changed(run.status, metrics=metrics), run.ciphertext, "s", "centre")


@pytest.mark.parametrize(
    "scores", [[0.0], [1.0, 1.0], [0.91, 0.9733], [-1e15, 1e15], [1e-12, 2e-12], [-3.0, -3.0]]
)
def test_the_scale_encloses_any_scores_and_higher_is_up(world, scores):
    drawn = plot.lay_out([scored(world, 1, m=score) for score in scores], "m")
    assert 2 <= len(drawn.ticks) <= 6
    assert float(drawn.ticks[0][0]) <= scores[0] <= scores[-1] <= float(drawn.ticks[-1][0])
    assert plot.TOP <= drawn.marks[-1].y <= drawn.marks[0].y <= plot.BOTTOM
    assert (drawn.marks[-1].y < drawn.marks[0].y) == (scores[-1] > scores[0])


def test_two_runs_differ_in_words(world):
    page = get(world.alice, "compare?run=1&run=5")
    assert "accuracy 1 1 Same" in rows(page)
    assert [row for row in rows(page) if not row.endswith("Same")] == [
        "Cautions None model's environment changed Differs",
        f"Model variable NOTE None {HOSTILE!r} Differs",
    ]
    assert "Not comparable" not in page
    failed = rows(get(world.alice, "compare?run=1&run=2"))
    assert {"accuracy 1 None Only run 1 has it", "Wipe clean FAILED Differs"} <= set(failed)
    assert "Pick a second run" in get(world.alice, "compare?run=1&run=1")


def test_scores_are_subtracted_on_one_dataset_only(world):
    plane, first = world.office.plane, scored(world, 1, m=0.3)
    for other, said in [(5, "Run 5 is lower by 0.2"), (3, "Not comparable")]:
        compared = comparing.compare(plane, plane.trust(), first, scored(world, other, m=0.1))
        [line] = compared.sections["Scores"]
        assert line.words == said
    assert "These runs used different datasets" in get(world.alice, "compare?run=1&run=3")


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("runs?outcome=won", 400, "must be one of open, succeeded"),
        ("runs?before=-1", 400, "whole number"),
        ("runs?before=%C2%B2", 400, "whole number"),
        ("ledger?after=" + "9" * 30, 400, "whole number"),
        ("datasets?before=1&after=1", 400, "not both"),
        ("runs?dataset=" + "f" * 64, 404, "not registered"),
        ("datasets/x", 404, "not registered"),
        ("compare?run=x", 400, "whole number"),
        ("compare?run=0&run=1", 404, "no run 0"),
        ("compare?run=1&run=2&run=3", 400, "tick two"),
        ("runs?before=0", 200, "does not reach this far"),
        ("ledger?after=999", 200, "does not reach this far"),
    ],
)
def test_a_bad_address_gets_a_clear_page(world, path, status, said):
    assert said in words(get(world.alice, path, status))


def test_every_empty_page_gives_a_command(simulated):
    client = signed_in(Home(simulated.home))
    for path in PAGES:
        assert re.search("<pre><code>heldout (seal|list|run)", get(client, path))


def test_no_filter_reads_past_runs_that_it_does_not_show(simulated):
    """Counts SQLite's steps, among 500 runs that fail one condition alone.

    A search for part of a name cannot use an index, and is left out.
    """
    office = Office(simulated)
    db, plan = office.plane.ledger.db, office.plan
    owner = db.one("SELECT owner FROM datasets")
    wanted = {"owner": owner, "terms": plan.terms, "name": "test", "outcome": "failed"}
    insert = """INSERT INTO runs (plan, site, site_kind, owner, terms, name, outcome)
        VALUES (random(), 's', 'lab', ?, ?, ?, ?)"""
    steps = []
    db._db.set_progress_handler(lambda: steps.append(1), 1)
    for used in itertools.chain(
        *(itertools.combinations(("owner", "terms", "outcome"), n) for n in (1, 2, 3))
    ):
        with db.transaction():
            db.rows("DELETE FROM runs")
            for column, _ in itertools.product(used, range(500)):
                other = {column: "other"} | ({"terms": "other"} if column == "owner" else {})
                db.rows(insert, *(wanted | other).values())
        lists = listing.Listing(office.plane, owner if "owner" in used else None, office.home.trust)
        filters = listing.Filters(
            "failed" if "outcome" in used else None, plan.ciphertext if "terms" in used else ""
        )
        for at in (listing.Cursor(), listing.Cursor(after=0)):
            steps.clear()
            assert lists.runs(at, filters).rows == []
            assert 0 < len(steps) < 100, used


def test_a_changed_environment_stands_beside_the_score_on_every_page(world):
    pages = {"runs": {}, f"datasets/{world.main}": {}, "compare": {"run": [1, 5]}, "runs/5": {}}
    for path, query in pages.items():
        assert re.search("Caution.* model's environment", words(get(world.alice, path, **query)))
    assert "Caution" not in words(get(world.alice, "runs/1"))


def test_compare_leads_with_what_differed_and_a_refused_run_did_not_run(world):
    said = words(get(world.alice, "compare?run=1&run=5"))
    assert (
        said.index("What differed")
        < said.index("Model variable NOTE : none")
        < said.index("Scores")
    )
    assert "Scored differently" not in said
    said = words(get(world.alice, "compare?run=1&run=4"))
    assert "refused: it did not run" in said and "no receipt" not in said


def test_a_run_that_went_wrong_says_what_to_do(world):
    page = get(world.alice, "runs/4")
    assert "What to do next. Run heldout check on the plan" in words(page)
    assert f'href="/console/datasets/{world.main}"' in page
    assert "site's to mend" in words(get(world.alice, "runs/2"))
    assert "heldout cancel 6 ends it" in words(get(world.alice, "runs/6"))
    assert "What to do next" not in get(world.alice, "runs/1")
