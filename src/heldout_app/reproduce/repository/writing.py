"""The four files. Text from the repository is only ever quoted, or put in a one-line comment."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tomli_w

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_app.reproduce.image_build.recipe import ISOLATION_KEYS
from heldout_app.reproduce.repository.proposal import Proposal
from heldout_app.reproduce.repository.survey import Finding

_HEADINGS = {
    "conflict": "Conflicts with files that are not followed",
    "unread": "Not read",
    "unpinned": "Unpinned",
    "note": "Notes",
}
_CLAIMS = """\
# UNDECIDED: declare each metric that the command writes to /out/metrics.json.
# [metrics.accuracy]
# min = 0
# max = 1

# The paper's numbers, which are signed before the run.
# [claims.table-2]
# metric = "accuracy"
# value = 0.91
# tolerance = 0.01                # or relative = 0.02
# source = "Table 2"\
"""


def check_output(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists, and may hold your edits. Remove it or choose another -o."
        )
    if not folder.absolute().parent.is_dir():
        raise InputError(f"the folder {folder.parent} does not exist. Make it first.")


def write(proposal: Proposal, folder: Path) -> None:
    writers = {"recipe.toml": _recipe, "setup.sh": _setup, "plan.toml": _plan, "review.md": _review}
    with tempfile.TemporaryDirectory(prefix=".resolving-", dir=folder.resolve().parent) as scratch:
        made = Path(scratch, "made")
        made.mkdir()
        for name, writer in writers.items():
            (made / name).write_text(
                "\n".join(writer(proposal)) + "\n", "utf-8", "backslashreplace"
            )
        (made / "setup.sh").chmod(0o755)
        made.replace(folder.resolve())


def describe(finding: Finding) -> str:
    places = f" ({', '.join(map(str, finding.places))})" if finding.places else ""
    return printable(finding.text + places, 4000)


def _line(key: str, value: Any) -> str:
    return tomli_w.dumps({key: value}).rstrip()


def _comments(lines: Iterable[str]) -> Iterator[str]:
    return (f"# {printable(line)}" for line in lines)


def _recipe(proposal: Proposal) -> Iterator[str]:
    yield "# What goes into the image. Paths are relative to this file. See review.md for sources."
    if proposal.stopping("build"):
        yield "# UNDECIDED: the build fails until the questions at the top of setup.sh are settled."
    for key, value in proposal.recipe.model_dump(exclude=ISOLATION_KEYS, exclude_none=True).items():
        if key == "network":
            yield from _comments(f'Named, but not allowed: "{host}"' for host in proposal.hosts)
        yield _line(key, value)


def _setup(proposal: Proposal) -> Iterator[str]:
    yield "#!/bin/sh\n# Runs once, in the build sandbox, in a copy of the repository.\nset -eu"
    if questions := proposal.stopping("build"):
        yield "\n# Settle each question, then delete its line."
        yield 'undecided() { echo "UNDECIDED in setup.sh: $1" >&2; exit 2; }'
        yield from (f"undecided {shlex.quote(describe(finding))}" for finding in questions)
    yield ""
    if proposal.recipe.path:
        yield f'export PATH="{":".join(proposal.recipe.path)}:$PATH"'
    for command in proposal.commands:
        line = shlex.join(command)
        yield line if len(line) <= 100 else _folded(command)


def _folded(command: list[str]) -> str:
    lines = [""]
    for word in map(shlex.quote, command):
        if lines[-1] and len(lines[-1] + word) > 92:
            lines.append("")
        lines[-1] += f"{word} "
    return "\\\n    ".join(lines).rstrip()


def _plan(proposal: Proposal) -> Iterator[str]:
    recipe, survey = proposal.recipe, proposal.survey
    yield "# A one-container plan. It is refused until everything UNDECIDED is settled."
    yield "version = 1"
    yield _line("name", printable(survey.root.name, 200) or "repository")
    yield "\n# The run sees its data at /data."
    paths = [_line("public", f"{recipe.source}/{name}") for name in proposal.data]
    if proposal.public:
        yield f"[dataset]\n{paths[0]}"
    elif paths or survey.about("mount"):
        yield 'dataset = "UNDECIDED: replace this line with the table below"\n# [dataset]'
        yield from _comments([*(paths or ['public = "data"']), 'sealed = "data.sealed"'])
    else:
        yield '# [dataset]\n# public = "data"                 # or sealed = "data.sealed"'
    yield '\n[harness]\nimage = "image.sif"               # the signed plan holds its digest'
    if recipe.entry:
        yield _line("command", ["heldout-work", *recipe.entry])
    else:
        yield 'command = "UNDECIDED: write it like the line below"'
        yield '# command = ["heldout-work", "python", "train.py"]'
        yield from _comments(f"{fact.place}: {fact.value}" for fact in survey.about("entry")[:10])
    if proposal.gpus:
        yield '\n[resources]\ngpus = "UNDECIDED: 0 or more"'
        yield from _comments(f"{fact.place}: {fact.value}" for fact in survey.about("accelerator"))
    yield f"\n{_CLAIMS}"


def _review(proposal: Proposal) -> Iterator[str]:
    survey = proposal.survey
    yield f"# Review of {printable(survey.root.name)}\n"
    yield "The repository was read, and none of it was run. What is unpinned is chosen when the"
    yield "image is built, and is then listed in the image's inventory."
    sections = {
        "To settle before the build, in setup.sh": proposal.stopping("build"),
        "To settle before a run, in plan.toml": proposal.stopping("run"),
    }
    for kind, heading in _HEADINGS.items():
        sections[heading] = [f for f in survey.findings if f.kind == kind and not f.stops]
    for heading, findings in sections.items():
        if findings:
            yield f"\n## {heading}\n"
            yield from (f"- {describe(finding)}" for finding in findings)
    yield "\n## Facts\n\n| What | Value | From |\n|---|---|---|"
    for fact in sorted(survey.facts, key=lambda fact: fact.topic):
        cells = (fact.topic, f"`{fact.value.replace('`', ' ')}`", str(fact.place))
        yield "| " + " | ".join(printable(cell).replace("|", "\\|") for cell in cells) + " |"
