"""The console's pages for runs of an offered model, and what its provider sees of them."""

import html
import re

import pytest

from console_rig import signed_in
from heldout_app.home.home import Home
from heldout_control.console.listing import Cursor, Filters, Listing
from offer_rig import MODEL, Offered
from rig import Desk


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Run 1 of an offer succeeded, run 2 of another crashed at its start, and run 3 had none."""
    desk = Desk(tmp_path_factory.mktemp("offers"))
    plans = [Offered(desk).plan(), Offered(desk, MODEL + "raise SystemExit(weights)").plan()]
    assert [desk.run(plan).status for plan in (*plans, desk.plan())] == [0, 3, 0]
    return Home(desk.home)


def test_every_page_opens_and_shows_both_releases(home):
    client, waiting, pages = signed_in(home), ["/console/runs"], {}
    while waiting:
        if (path := waiting.pop()) not in pages:
            reply = client.get(path)
            assert reply.status_code == 200, path
            pages[path] = html.unescape(reply.text)
            waiting += re.findall(r'href="(/console/(?!static)[^"?#]*(?<!bundle))"', reply.text)
    assert "The provider's broker released the model's key" in pages["/console/runs/1"]
    assert "Sealed to the provider" in pages["/console/runs/2/members/model-start.log"]
    assert sum("<h1>Offer " in page for page in pages.values()) == 2
    assert not any("weights-" in page for page in pages.values())


def test_a_provider_is_shown_only_their_offers_and_the_runs_on_them(home):
    lists = Listing(home.plane, home.key("provider").public.id, home.trust)
    assert [row.status.run for row in lists.runs(Cursor()).rows] == [2, 1]
    second, first = lists.datasets(Cursor()).rows
    assert (first.key_holder, second.key_holder) == ("provider", "provider")
    assert [
        row.status.run for row in lists.runs(Cursor(), Filters(dataset=first.ciphertext)).rows
    ] == [1]
    assert {leaf.event.terms for leaf in lists.ledger(Cursor()).rows} == {first.terms, second.terms}
