"""The quiz as an Inspect task that a second model grades, in words simple enough for a tiny one."""

from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import model_graded_qa

TEMPLATE = "Question: {question}\nAnswer: {answer}\nIs the answer {criterion}? {instructions}"


@task
def judged() -> Task:
    scorer = model_graded_qa(
        template=TEMPLATE,
        instructions="Say yes or no.",
        grade_pattern=r"(?i)\b(yes|no)\b",
        model=get_model(role="grader", config=GenerateConfig(max_tokens=4, temperature=0)),
    )
    config = GenerateConfig(max_tokens=12, temperature=0)
    return Task(dataset=json_dataset("quiz.jsonl"), scorer=scorer, config=config)
