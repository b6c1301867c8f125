import pytest


@pytest.mark.parametrize("option", ["--bare", "--cgroups"])
def test_the_machine_refuses_options_of_the_other_lab(simulated, option):
    trusted = simulated.trust.read_text()
    done = simulated.heldout("lab", "--machine", option, "--", "true")
    assert (done.returncode, "Leave out --bare and --cgroups" in done.stderr) == (2, True)
    assert simulated.trust.read_text() == trusted
