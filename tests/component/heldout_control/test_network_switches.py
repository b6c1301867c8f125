"""A site's switches for the harness's network: at the gate, in `check`, and on a node."""

import pytest

from heldout.errors import ReasonError
from heldout_node import node_policy
from office import Office, changed
from rig import Desk

NEEDS = {"node_network": {"network": "node"}, "allow_lists": {"allow": ["hub.test:443"]}}
EITHER = pytest.mark.parametrize(("off", "other"), [(*NEEDS,), (*reversed(NEEDS),)])


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("switches"))
    desk.sealed = desk.seal("--allow=node-network", "--allow=allow-list")
    desk.site = (desk.home / "site.toml").read_text()
    return Office(desk, sealed=desk.sealed)


def needing(office, switch):
    return office.fresh(changed(office.plan, harness=changed(office.plan.harness, **NEEDS[switch])))


@EITHER
def test_the_gate_and_check_refuse_only_what_is_switched_off(office, off, other):
    desk = office.desk
    (desk.home / "site.toml").write_text(f"{off} = false\n{desk.site}")
    office = office.moved(desk.home)
    number = office.admit(needing(office, off))
    assert office.ending(number) == ("refused", "site-policy")
    assert f"{off} is false" in office.home.view.status(number).detail
    for plan in (needing(office, other), office.fresh()):
        assert "admitted" in office.plane.runs.get(office.admit(plan))
    done = desk.heldout("check", desk.plan(sealed=desk.sealed, harness=NEEDS[off]))
    assert (done.returncode, f"{off} is false" in done.stderr) == (2, True)


@EITHER
def test_a_node_refuses_only_what_is_switched_off(office, tmp_path, off, other):
    node_policy.check_plan(node_policy.read(tmp_path), needing(office, off))
    (tmp_path / "node-policy.toml").write_text(f"version = 1\n{off} = false\n{other} = true")
    policy = node_policy.read(tmp_path)
    node_policy.check_plan(policy, needing(office, other))
    node_policy.check_plan(policy, office.plan)
    with pytest.raises(ReasonError, match=f"site-policy: {off} is false"):
        node_policy.check_plan(policy, needing(office, off))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("node_network = "),
        lambda path: path.write_text('version = 1\nnode_network = "false"'),
        lambda path: path.write_text("version = 1\nnode_netwrok = false"),
        lambda path: path.write_text("version = 2"),
        lambda path: path.write_text('version = 1\ngpu_reset = ["nvidia-smi"]'),
        lambda path: path.write_text(""),
        lambda path: path.symlink_to("gone"),
        lambda path: path.mkdir(),
    ],
)
def test_a_damaged_file_allows_nothing(tmp_path, damage):
    damage(tmp_path / "node-policy.toml")
    with pytest.raises(ReasonError, match=r"site-policy: the node's node-policy\.toml is damaged"):
        node_policy.read(tmp_path)
