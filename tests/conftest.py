import signal
from pathlib import Path

import pytest

from rig import LAB_FOLDERS, Desk

# Each test is marked with the name of its folder, which says what it needs.
MARKED = ("unit", "component", "cli", "system", "browser")
# These take longest, and spend much of that waiting. Started last, they would leave cores idle.
FIRST = ("crashes", "canary", "courier_lab", "no_key", "hostile_model", "bad_sites", "endings")

# A shell's background job ignores Ctrl-C, and every command that a test starts would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    if folder in MARKED:
        item.add_marker(folder)
    elif folder in LAB_FOLDERS and chosen.get("anywhere") != "simulated":
        item.add_marker("lab")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in FIRST)


@pytest.fixture
def simulated(tmp_path):
    return Desk(tmp_path)
