import pytest

from rig import Desk, Lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """One lab for the tests that leave it as they found it. Others start their own `Lab`."""
    with Lab(tmp_path_factory.mktemp("lab-home")) as running:
        yield running


@pytest.fixture
def in_lab(tmp_path, lab):
    return Desk(tmp_path, lab)


@pytest.fixture(params=["simulated", "in_lab"])
def anywhere(request):
    return request.getfixturevalue(request.param)
