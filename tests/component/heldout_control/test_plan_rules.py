"""A plan that an earlier gate admitted still gets no key if it breaks a rule."""

import pytest

from heldout_control import gate
from office import Asker, Office, changed, denial, keys_given
from rig import Desk


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("plan-rules")))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    return office


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: {"relay": changed(plan.relay, command=["cat", "/table"])},
        lambda plan: {"ambient": plan.ambient | {"LD_PRELOAD": "/inputs/w/x.so"}},
    ],
)
def test_the_broker_refuses_what_the_gate_let_through(office, monkeypatch, change):
    monkeypatch.setattr(gate, "check", lambda *arguments: None)
    plan = office.dataset()
    asker = Asker(office, changed(plan, **change(plan)))
    assert denial(asker.ask()) == "site-policy"
    assert keys_given(office.home, plan.terms) == (0, 0)
    office.plane.close(asker.number, {}, asker.job)
    assert office.ending(asker.number) == ("refused", "site-policy")
