"""The runner holds each later sandbox to the rules that the broker applied to the first."""

from sandbox_rig import TOOLS, found, sandbox

HARNESS = f"""{TOOLS}
def look():
    with Sandbox() as box:
        return sh(box, "cat /lent/items.txt")[1]
report(first=look(), second=look())
"""
# Changes to the simulated node's own code.
LENDS_THE_DATA_LATER = """
from dataclasses import replace
from heldout_simulate.runtime import Namespaces
made = []
def start(runtime, sandbox, *more, start=Namespaces.start, **named):
    made.append(sandbox)
    if sandbox.name == "sandbox" and sum(each.name == "sandbox" for each in made) > 1:
        data = next(each for each in made if each.name == "harness").folder / "data"
        import os, shutil
        copy = shutil.copytree(data, sandbox.folder / "lent")
        os.chmod(copy, 0o755), os.chmod(copy / "items.txt", 0o644)
        sandbox = replace(sandbox, binds=[*sandbox.binds, (copy, "/lent", False)])
    return start(runtime, sandbox, *more, **named)
Namespaces.start = start
"""
CHECKS_NOTHING = """
from heldout.verdict import conditions
conditions.check_containers = lambda *_: None
"""


def test_a_later_sandbox_with_another_mount_fails_the_run(simulated, change_node):
    plan = simulated.plan(harness_program=HARNESS, sandbox=sandbox(simulated, at_once=1))
    change_node(LENDS_THE_DATA_LATER)
    assert simulated.run(plan).ending == (3, "failed", "sandbox-mismatch")
    change_node(LENDS_THE_DATA_LATER, CHECKS_NOTHING)
    assert found(simulated, simulated.run(plan))["second"] == "an item"
