"""An Inspect task with the bash tool: right if the model's one command prints the target."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import ToolFunction, bash

FILES = {"notes.txt": "pear\napple\nfig\n"}
WISHES = {
    "Run the command: cat notes.txt": "pear\napple\nfig",
    "Run the command: ls": "notes.txt",
    "Run the command: echo hello": "hello",
    "Run the command: sort notes.txt": "apple\nfig\npear",
    "Which bash command counts the lines of notes.txt?": "3 notes.txt",
    "Which bash command prints the last line of notes.txt?": "fig",
}


@scorer(metrics=[accuracy()])
def printed() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        output = state.messages[-1].text.strip()
        return Score(value=CORRECT if output == target.text else INCORRECT, answer=output)

    return score


@task
def shell(sandbox: str = "docker") -> Task:
    # So small a model calls a tool only when it is made to.
    tools = use_tools(bash(timeout=20), tool_choice=ToolFunction("bash"))
    return Task(
        dataset=[Sample(wish, target=target, files=FILES) for wish, target in WISHES.items()],
        solver=[tools, generate(tool_calls="single")],
        scorer=printed(),
        sandbox=sandbox,
        config=GenerateConfig(max_tokens=32, temperature=0),
    )
