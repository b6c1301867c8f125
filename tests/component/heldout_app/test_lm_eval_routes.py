"""What `check` can tell of an lm-eval plan before it runs."""

import io
import shutil

import pytest

from heldout import shipped
from heldout.config import planfile, protocols
from heldout.errors import InputError
from heldout_app.evaluator import lm_eval_routes

OPENAI = protocols.routes("openai", None)
CHOICE = b"task: mine\noutput_type: multiple_choice\nprocess_docs: !function utils.clean\n"
SEALED = {"c.yaml": CHOICE, "g.yaml": b"task: mmlu\noutput_type: generate_until", "x.yaml": b"{"}


@pytest.fixture
def check(tmp_path):
    shutil.copytree(shipped.CONTAINERS / "lm-eval", tmp_path / "adapter")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/c.yaml").write_bytes(b"\xef\xbb\xbf" + CHOICE.replace(b"\n", b"\r\n"))

    def check(arguments, routes=OPENAI, image="adapter", **env):
        command, env = ["/app/run", *arguments.split()], env | {"MODEL_NAME": "m"}
        harness = planfile.Harness(image=image, command=command, env=env, inputs={"t": "tasks"})
        files = [(name, io.BytesIO(text)) for name, text in SEALED.items()]
        lm_eval_routes.check(harness, routes, tmp_path, lambda: files)

    return check


@pytest.mark.parametrize(
    "arguments",
    [
        "--tasks c.yaml",
        "--tasks=g.yaml,./c.yaml",
        "-t g.yaml /data/c.yaml",
        "--tasks /inputs/t/c.yaml",
        "--include_path /inputs/t --tasks mine",
        "--tasks mine --include_path .",
        "--tasks gsm8k,mmlu --num_fewshot 5",
    ],
)
def test_a_log_likelihood_task_needs_a_tokenizer(check, arguments):
    with pytest.raises(InputError, match="asks for log-likelihoods"):
        check(arguments)
    check(arguments, TOKENIZER="/inputs/t")


@pytest.mark.parametrize(
    "arguments",
    [
        "--tasks g.yaml",
        "--tasks x.yaml",
        "--tasks gsm8k",
        "--include_path . --tasks mmlu",
        "--tasks c.yaml --model local-completions",
    ],
)
def test_what_may_run_is_not_refused(check, arguments):
    check(arguments)


def test_another_harness_is_left_alone(check):
    check("--tasks c.yaml", [], image="tasks")


@pytest.mark.parametrize(
    ("routes", "env", "cause"),
    [
        (["POST /v1/completions"], {}, "call POST /v1/chat/completions, which"),
        (["POST /v1/chat/completions"], {"TOKENIZER": "/inputs/t"}, "call POST /v1/completions,"),
        (OPENAI, {"TOKENIZER": "server"}, "call GET /tokenizer_info and POST /tokenize,"),
        (OPENAI, {"TOKENIZER": "/inputs/tokenizer"}, "input 'tokenizer', which the harness lacks"),
    ],
)
def test_what_lm_eval_will_need_is_named(check, routes, env, cause):
    with pytest.raises(InputError, match=cause):
        check("--tasks g.yaml", routes, **env)
