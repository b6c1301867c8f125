"""The help lists every command whole, and `logs` shows a run's logs to its evaluator alone."""

import click
import pytest

from evaluator_rig import User
from heldout.crypto import age
from heldout_cli.main import cli
from rig import ECHO_HARNESS, ECHO_MODEL


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("logs"))
    user.says(0, "init")
    model = "print('loading \\x1b[2J', flush=True)\n" + ECHO_MODEL
    plan = user.plan(model, ECHO_HARNESS + "\nprint('scored', item)")
    user.ran = user.says(0, "run", plan, "--bundle", "run.zip")
    user.says(3, "run", user.plan(sealed=user.seal("--min-level", "centre")))
    return user


def test_the_help_groups_the_commands_and_cuts_no_description(user):
    said = user.says(0, "--help")
    context = click.Context(cli)
    for name in cli.list_commands(context):
        first = cli.get_command(context, name).help.split("\n\n")[0]
        assert "".join(f"{name} {first}".split()) in "".join(said.split())
    headings = [
        said.index(f"\n{party}") for party in ("Evaluator", "Operator", "Auditor", "Centre")
    ]
    assert headings[1] < said.index("  serve ") < headings[2] < said.index("  verify ")


def test_a_run_ends_with_its_score_its_level_and_the_way_to_its_caveats(user):
    assert "at level simulated\n  accuracy = 1\n" in user.ran
    [line] = [line for line in user.ran.splitlines() if "does not establish" in line]
    assert "Not established" in user.says(0, *line.partition("heldout ")[2].split())


def test_logs_are_printed_without_escapes_and_leave_no_file(user):
    before = set(user.folder.iterdir())
    said = user.says(0, "logs", 1)
    assert "--- model.log ---\nloading  [2J\n" in said
    assert "--- harness.log ---\nscored b'an item'\n" in said
    assert set(user.folder.iterdir()) == before


def test_a_run_without_logs_says_why(user):
    assert "left no log: the site's level is below" in user.says(0, "logs", 2)
    assert "there is no run 9" in user.says(2, "logs", 9)


def test_another_results_key_opens_no_log(user):
    key = user.home / "keys/results.key"
    kept = key.read_text()
    key.write_text(age.generate_identity())
    try:
        assert "Use the home of the evaluator" in user.says(2, "logs", 1)
    finally:
        key.write_text(kept)
