"""The quiz as an Inspect task: right if the answer includes the target."""

from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import includes


@task
def quiz() -> Task:
    config = GenerateConfig(max_tokens=12, temperature=0, max_connections=1)
    return Task(dataset=json_dataset("quiz.jsonl"), scorer=includes(), config=config)
