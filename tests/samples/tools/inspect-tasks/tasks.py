"""Ordinary Inspect tasks, whose inputs tell tests/support/scripted_llm.py what to do."""

from string import ascii_lowercase

from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, includes, model_graded_qa, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import sandbox

TOOLS = [use_tools(bash(timeout=60), python()), generate()]


def saying(*texts):
    return MemoryDataset([Sample(f"say: {text}", target="praise") for text in texts])


@task
def graded():
    return Task(saying("good", "bad", "so good", "poor", "good too"), scorer=model_graded_qa())


@task
def shell(kind="docker"):
    samples = [
        Sample("bash: echo $((6 * 7))", target="42"),
        Sample("python: print(2 ** 10)", target="1024"),
        Sample("bash: wc -c <a/note; cat made", target="5\nset", files={"a/note": "hello"}),
        Sample("bash: cat a/note", target="hello"),
    ]
    samples[2].setup = "echo set >made"
    return Task(samples, solver=TOOLS, scorer=includes(), sandbox=kind)


@scorer(metrics=[accuracy()])
def left_a_file():
    async def score(state, target):
        await sandbox().write_file("/tmp/check.sh", "sh answer.sh")
        await sandbox().read_file("answer.sh")
        seconds = 1 if state.sample_id in ("hangs", "forks") else 60
        done = await sandbox().exec(["sh", "/tmp/check.sh"], timeout=seconds)
        return Score(value=CORRECT if done.stdout == "yes\n" else INCORRECT)

    return score


@task
def unruly():
    commands = {
        "apart": "ls /data/* /out/* /app/adapter.py | grep . || echo echo yes >answer.sh",
        "hangs": "echo sleep 999 >answer.sh",
        "forks": "echo 'while :; do sleep 999 & done' >answer.sh",
        "fills": "cat /dev/zero >/tmp/big",
    }
    samples = [Sample(f"bash: {command}", id=name) for name, command in commands.items()]
    return Task(samples, solver=TOOLS, scorer=left_a_file(), sandbox="local")


@task
def hopeless():
    return Task([Sample("bash: true")], solver=TOOLS, scorer=left_a_file(), sandbox="docker")


@task
def ungraded():
    return Task(saying("good", "mumble"), scorer=model_graded_qa())


@task
def shuffled():
    samples = saying("good", "bad", "very good")
    samples.shuffle()
    return Task(samples, scorer=model_graded_qa())


@task
def single():
    return Task(saying("praise"), scorer=includes())


@task
def random():
    samples = MemoryDataset([Sample("?", list(ascii_lowercase), "A") for _ in range(2)])
    samples.shuffle_choices()
    return Task(samples, scorer=includes())
