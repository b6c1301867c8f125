"""What a run needs: its command, accelerators and data."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from heldout_app.reproduce.repository.needs import Need
from heldout_app.reproduce.repository.shell import words
from heldout_app.reproduce.repository.survey import Place, Survey, UnreadableError

_RUNNER = r"python[\d.]*|bash|sh|torchrun|\./\S+"
_COMMAND = rf"(?:\$ )?(?:uv run |poetry run )?((?:\w+=\S+ )*(?:{_RUNNER})(?: .*)?)"
README = r"README(\.\w+)?"
_PROSE = r"(?i)\b(python|(py)?torch|tensorflow|jax|cuda)[ =<>~v]{1,5}\d+\.\d|--extra |install .*=="
_CHORE = r"setup|install|download|pytest|venv|\bpip\b"
_GPU_PACKAGE = r"cuda|cudnn|cupy|nvidia|rocm|[-_\[]gpu|\+cu\d|flash.attn|deepspeed"
_GPU_CODE = r"""\.cuda\(|["']cuda(:\d)?["']|--gres[= ]gpu|--gpus|nproc.per.node"""


def readable_lines(survey: Survey, name: str) -> Iterator[tuple[str, Place]]:
    try:
        yield from survey.lines(name)
    except UnreadableError as error:
        survey.flag("unread", f"{error}.", Place(name))


def prose(survey: Survey) -> None:
    """Older repositories often name their versions nowhere but in the README."""
    for name in survey.matching(README, [""]):
        said = (
            (text, place) for text, place in readable_lines(survey, name) if re.search(_PROSE, text)
        )
        for text, place in islice(said, 10):
            survey.flag("note", f"The README says, but this is not acted on: {text[:160]}", place)


def entry(survey: Survey) -> list[str] | None:
    """The command, if the repository offers exactly one, and that can run as it is written."""
    for name in survey.matching(r"(run|reproduce|run_all)(\.sh)?|(main|run|reproduce)\.py", [""]):
        if not any(name in fact.value for fact in survey.about("entry")):
            runner = {"py": "python ", "sh": "bash "}.get(name.rpartition(".")[2], "./")
            survey.fact("entry", runner + name, Place(name))
    for name in survey.matching(README, [""]):
        for text, place in readable_lines(survey, name):
            match = re.fullmatch(_COMMAND, text.strip("`"))
            script = match and _script(words(match[1]))
            if match and script and not re.search(_CHORE, script):
                survey.fact("entry", " ".join(match[1].split()), place)
    offered = {fact.value: fact.place for fact in reversed(survey.about("entry"))}
    if len(offered) == 1:
        [(text, place)] = offered.items()
        command = words(text)
        script = _script(command)
        is_file = script and re.search(r"/|\.(py|sh)$", script)
        if is_file and script and posixpath.normpath(script) not in survey.names:
            near = [
                name for name in survey.names if name.endswith(f"/{posixpath.basename(script)}")
            ]
            problem = f"`{text}` names no file from the repository's top"
            problem += f" (there is {', '.join(near[:3])})." if near else "."
        elif re.search(r"[<>|$;&]|^\w+=", text) or not all(map(str.isprintable, command)):
            problem = f"`{text}` needs a shell, or has blanks to fill in."
        elif not command or not all(command) or command[-1].endswith(("bash", "/sh")):
            problem = f"`{text}` runs no experiment."
        else:
            return command
    else:
        problem = f"{len(offered) or 'No'} entry commands were found."
    places = sorted(offered.values(), key=lambda place: (place.file, place.line or 0))[:5]
    survey.flag("choice", f"{problem} Set harness.command.", *places, stops="run")
    return None


def _script(command: list[str]) -> str | None:
    if "-m" in command[:2]:
        return "".join(command[2:3])
    paths = (word for word in command if re.fullmatch(r"[^=]*\.(py|sh)|\.?/.*", word))
    return next((path for path in paths if not re.search(r"/bin/(python|bash|sh)", path)), None)


def accelerators(survey: Survey, wanted: Sequence[Need]) -> bool:
    signs = [(need.text, need.place) for need in wanted if re.search(_GPU_PACKAGE, need.text)][:3]
    bases = survey.about("base image")
    signs += [(fact.value, fact.place) for fact in bases if re.search(_GPU_PACKAGE, fact.value)]
    for pattern in (r".*\.(sh|sbatch|slurm)", r".*\.py"):
        signs += islice(_gpu_lines(survey, pattern), 3)
    for text, place in signs:
        survey.fact("accelerator", text[:120], place)
    if signs:
        text = "The repository can use GPUs, and may need them. Set resources.gpus."
        survey.flag("choice", text, *(place for _, place in signs[:3]), stops="run")
    return bool(signs)


def _gpu_lines(survey: Survey, pattern: str) -> Iterator[tuple[str, Place]]:
    for name in survey.matching(pattern, [""]):
        try:
            lines = survey.text(name).split("\n")
        except UnreadableError:
            continue
        for number, line in enumerate(map(str.strip, lines), 1):
            if re.search(_GPU_CODE, line) and not re.match("#(?!SBATCH)", line):
                yield line, Place(name, number)
                break


def data_folders(survey: Survey) -> list[str]:
    """Top folders with a name for data. One that holds code is a package, and stays."""
    found = []
    for path in sorted(survey.root.iterdir()):
        if re.fullmatch(r"data|datasets?|inputs?", path.name, re.IGNORECASE) and path.is_dir():
            if survey.matching(r".*\.(py|sh)", [f"{path.name}/"]):
                text = f"{path.name} holds code, so it goes into the image, with any data in it."
                survey.flag("note", text, Place(path.name))
            else:
                found.append(path.name)
                survey.fact("data", "left out of the image", Place(path.name))
    return found
