import pytest


@pytest.fixture
def change_node(monkeypatch, tmp_path):
    """The node is a process of its own, which Python's start-up hook can patch."""

    def change(*patches):
        only_there = 'import sys\nif "heldout_simulate.node" in sys.orig_argv:\n'
        hook = f"{only_there}    exec({''.join(patches)!r}, {{}})\n"
        (folder := tmp_path / str(len(patches))).mkdir()
        (folder / "sitecustomize.py").write_text(hook)
        monkeypatch.setenv("PYTHONPATH", str(folder))

    return change
