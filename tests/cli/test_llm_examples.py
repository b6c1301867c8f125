"""The pass@k example in the simulator, and `check` on a plan for lm-eval."""

import shutil

import pytest

import stock_tools
from heldout import shipped
from rig import ANY_HOST, SERVE
from sandbox_rig import sandbox

# One way to finish `add` for each seed. Only the first two are right.
MODEL = (
    """
import json
BODIES = [" a + b\\nprint(", " b + a", " __import__('os')._exit(0)", " a - b", " ("]
def reply(body):
    return json.dumps({"choices": [{"text": BODIES[json.loads(body)["seed"]]}]}).encode()
"""
    + SERVE
)


def test_only_programs_that_give_the_right_values_pass(simulated, tmp_path):
    example = shipped.EXAMPLES / "pass-at-k"
    harness = shutil.copytree(example / "harness", tmp_path / "harness")
    shutil.copy(shipped.CONTAINERS / "heldout_sandbox.py", harness)
    (tmp_path / "first").mkdir()
    problem = (example / "problems.jsonl").read_text().splitlines()[0]
    (tmp_path / "first/problems.jsonl").write_text(problem)
    plan = simulated.plan(
        MODEL,
        sealed=stock_tools.sealed(simulated, tmp_path / "first", *ANY_HOST),
        model={"routes": ["POST /v1/completions"]},
        harness={"image": str(harness), "env": {"MODEL_NAME": "m"}},
        sandbox=sandbox(simulated, at_once=1),
        metrics={"pass@3": {"min": 0, "max": 1}},
    )
    plan.write_text(plan.read_text().replace("metrics.accuracy", 'metrics."pass@1"'))
    ran = simulated.run(plan)
    assert ran.result["metrics"] == pytest.approx({"pass@1": 0.4, "pass@3": 0.9})
    [item] = stock_tools.items(simulated.open(ran.bundle) / "out")
    assert item["passed"] == [True, True, False, False, False]


def test_check_refuses_a_sealed_task_that_the_chat_route_cannot_serve(simulated):
    harness = {
        "image": str(shipped.CONTAINERS / "lm-eval"),
        "command": ["/app/run", "--tasks", "choice.yaml"],
        "env": {"MODEL_NAME": "m"},
    }
    sealed = stock_tools.sealed(simulated, shipped.EXAMPLES / "llm/task", *ANY_HOST)
    plan = simulated.plan(sealed=sealed, model={"protocol": "openai"}, harness=harness)
    done = simulated.heldout("check", plan)
    assert done.returncode == 2 and "asks for log-likelihoods" in " ".join(done.stderr.split())
