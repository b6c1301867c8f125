"""Stock Inspect with a judge, a sandbox and shards. The models are scripted."""

import json
import shutil
from pathlib import Path

import pytest

import scripted_llm
import stock_tools
from checkout import CHECKOUT
from rig import ANY_HOST

SERVER = Path(scripted_llm.__file__).read_text()


@pytest.fixture
def tasks(tmp_path):
    return shutil.copytree(CHECKOUT / "tests/samples/tools/inspect-tasks", tmp_path / "tasks")


def named(*tasks):
    return [f"tasks.py@{task}" for task in tasks]


def without_heldout(tasks):
    """Plain `inspect eval`. There is no Docker engine, so its sandbox is `local`."""
    command = ["inspect", "eval", *named("graded", "shell"), "-T", "kind=local"]
    command += ["--model", "openai-api/own/m", "--model-role", "grader=openai-api/own/judge"]
    command += ["--log-dir", "/out", "--log-format", "json", "--display", "none"]
    with scripted_llm.serving() as url:
        env = {"OWN_BASE_URL": f"{url}/v1", "OWN_API_KEY": "unused"}
        out, done = stock_tools.inside("inspect", tasks, command, **env)
    assert done.returncode == 0, done.stdout
    logs = [json.loads(path.read_bytes()) for path in out.glob("2*.json")]
    return {
        log["eval"]["task"]: log["results"]["scores"][0]["metrics"]["accuracy"]["value"]
        for log in logs
    }


def plan_of(desk, tasks, scorers, *further, **sandbox):
    """A plan with a judge, and with a metric that is named after each task."""
    env = {f"METRIC_{task}": f"{task}/{scorer}/accuracy" for task, scorer in scorers.items()}
    server = {"image": str(desk.image(SERVER)), "protocol": "openai"}
    return desk.plan(
        sealed=stock_tools.sealed(desk, tasks, *ANY_HOST),
        model=server,
        services={"judge": server},
        harness={
            "image": str(stock_tools.image("inspect")),
            "command": ["/app/run", *named(*scorers)],
            "env": env | {"MODEL_NAME": "m", "METRIC_accuracy": min(env.values())},
        },
        metrics={name: {"min": 0, "max": 1} for name in (*scorers, *further)},
        **({"sandbox": {"image": server["image"], **sandbox}} if sandbox else {}),
    )


def test_a_judge_and_a_sandbox_give_the_scores_that_inspect_gives_alone(in_lab, tasks):
    scorers = {"graded": "model_graded_qa", "shell": "includes", "unruly": "left_a_file"}
    scorers |= {"hopeless": "left_a_file", "ungraded": "model_graded_qa"}
    limits = {"at_once": 2, "disk": "4M", "processes": 64}
    plan = plan_of(in_lab, tasks, scorers, "shell_low", "shell_high", **limits)
    ran = in_lab.run(plan)
    opened = in_lab.open(ran.bundle)
    assert ran.ending == (0, "succeeded", None), (opened / "logs/harness.log").read_text()
    status, verdict = in_lab.verify(ran.bundle)
    metrics = verdict["metrics"]
    assert status == 0 and verdict["service_calls"]["service-judge"]["sent"] == 7
    assert {task: metrics[task] for task in ("graded", "shell")} == without_heldout(tasks)
    assert [metrics[task] for task in scorers] == [0.6, 0.75, 0.25, 0, 0.5]
    assert (metrics["shell_low"], metrics["shell_high"]) == (0.3006, 0.9544)
    items = stock_tools.items(opened / "out")
    unruly = {item["id"]: item["metrics"]["unruly"] for item in items if item["task"] == "unruly"}
    assert unruly == {"apart": 1, "hangs": 0, "forks": 0, "fills": 0}
    assert [item["item"] for item in items] == list(range(1, 17))
    assert [items[6][key] for key in ("input", "label", "answer")] == [
        "bash: echo $((6 * 7))",
        "42",
        "42\n",
    ]
    assert any("1 of 2 samples got no score" in said for said in ran.result["warnings"])


def test_shards_share_out_the_items_of_several_tasks(in_lab, tasks):
    plan = plan_of(in_lab, tasks, {"single": "includes", "shuffled": "model_graded_qa"})
    done = in_lab.heldout("run", plan, "--shards", "2", "--bundle", "set", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["metrics"] == {
        "accuracy": 0.6667,
        "shuffled": 0.6667,
        "single": 1,
    }
    items = [stock_tools.items(in_lab.open(f"set/shard-{n}.zip") / "out") for n in (1, 2)]
    assert [[item["item"] for item in own] for own in items] == [[1, 3], [2, 4]]
    assert len({item["input"] for own in items for item in own}) == 4


@pytest.mark.parametrize(
    ("task", "shard", "cause"),
    [("unruly", None, "needs a sandbox. Add [sandbox]"), ("random", (1, 2), "shuffle a seed")],
)
def test_what_cannot_run_soundly_fails_before_any_sample(tasks, task, shard, cause):
    with scripted_llm.serving() as url:
        out, done = stock_tools.adapted("inspect", tasks, url, named(task), ["accuracy"], shard)
    assert done.returncode == 1 and cause in done.stdout
    assert not list(out.glob("inspect/2*.json"))
