import pytest

from rig import Desk, Lab

# These take longest, and spend much of that waiting. Started last, they would leave cores idle.
FIRST = ("crashes", "canary", "courier_lab", "no_key", "hostile_model", "bad_sites", "endings")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in FIRST)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """One lab for the tests that leave it as they found it. Others start their own `Lab`."""
    with Lab(tmp_path_factory.mktemp("lab-home")) as running:
        yield running


@pytest.fixture
def simulated(tmp_path):
    return Desk(tmp_path)


@pytest.fixture
def in_lab(tmp_path, lab):
    return Desk(tmp_path, lab)


@pytest.fixture(params=["simulated", "in_lab"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def pytest_itemcollected(item):
    """`-m lab` selects the tests that get real Slurm from a fixture."""
    chosen = getattr(item, "callspec", None)
    in_lab = chosen and chosen.params.get("anywhere") == "in_lab"
    if in_lab or {"lab", "own", "account"} & set(item.fixturenames):
        item.add_marker("lab")
