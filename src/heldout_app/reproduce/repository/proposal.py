"""From a repository to everything that the four files say."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.config import config_files
from heldout.errors import InputError
from heldout_app.reproduce.image_build import source
from heldout_app.reproduce.image_build.recipe import ISOLATION_KEYS, Recipe
from heldout_app.reproduce.repository import installing, running
from heldout_app.reproduce.repository.survey import Finding, Place, Survey


@dataclass(frozen=True)
class Proposal:
    survey: Survey
    recipe: Recipe
    commands: list[list[str]]
    hosts: list[str]
    data: list[str]
    public: bool  # the one data folder is exactly as committed
    gpus: bool

    def stopping(self, step: str) -> list[Finding]:
        return [finding for finding in self.survey.findings if finding.stops == step]

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "recipe": self.recipe.model_dump(exclude=ISOLATION_KEYS),
            "facts": [
                {"topic": fact.topic, "value": fact.value, **fact.place._asdict()}
                for fact in self.survey.facts
            ],
            "findings": [
                vars(finding) | {"places": [place._asdict() for place in finding.places]}
                for finding in self.survey.findings
            ],
        }


def propose(repository: Path, output: Path, use: Sequence[str] = ()) -> Proposal:
    if not repository.is_dir():
        raise InputError(f"{repository} is not a folder. Clone the repository and name the clone.")
    root, output = repository.resolve(), output.resolve()
    own = [str(output.relative_to(root))] if output.is_relative_to(root) else []
    whole, members = source.survey(root, own)
    if not members:
        raise InputError(f"{repository} holds no files. Name the top folder of a repository.")
    survey = Survey(root, members)
    data = running.data_folders(survey)
    state = source.state(root, own + data) if data else whole
    _revision(survey, state)
    if state.revision and whole != state:
        survey.flag("note", "The data differs from the commit.", *map(Place, data))
    installation = installing.work_out(survey, [os.path.normpath(name) for name in use])
    running.prose(survey)
    if installation.hosts:
        text = f"The set-up names {', '.join(installation.hosts)}, which is not allowed yet."
        survey.flag("choice", f"{text} Decide on `network` in recipe.toml.", stops="build")
    recipe = {
        "source": os.path.relpath(root, output),
        "revision": state.revision,
        "changes": state.changes,
        "exclude": own + data,
        "system": installation.system,
        "setup": "setup.sh",
        "network": installation.network,
        "path": installation.path,
        "entry": running.entry(survey) or [],
    }
    public = len(data) == 1 and whole == state and _only_members(survey, data[0])
    if not public and (data or survey.about("mount")):
        text = "The data is not one folder as committed, so it may be private. Fill in [dataset]."
        places = [fact.place for fact in survey.facts if fact.topic in ("data", "mount")]
        survey.flag("choice", text, *places, stops="run")
    gpus = running.accelerators(survey, installation.needs)
    text = "Declare the metrics that the command writes to /out/metrics.json."
    survey.flag("choice", text, stops="run")
    links = [["ln", "-sT", "/data", name] for name in data if len(data) == 1]
    checked = config_files.validate(Recipe, recipe, f"the recipe for {repository}")
    commands = installation.commands + links
    return Proposal(survey, checked, commands, installation.hosts, data, public, gpus)


def _revision(survey: Survey, state: source.State) -> None:
    if state.revision is None:
        text = "The folder is not the top of a git repository. A digest of its files pins it."
        survey.flag("note", text)
        return
    survey.fact("revision", state.revision, Place(".git"))
    if state.changes:
        survey.fact("uncommitted changes", state.changes, Place("."))
        survey.flag("note", "The files differ from the commit. The image gets them as they are.")


def _only_members(survey: Survey, folder: str) -> bool:
    """Whether the folder holds something, and nothing that git ignores."""
    top = survey.root / folder
    inside = [str(p.relative_to(survey.root)) for p in top.rglob("*") if not p.is_dir()]
    real = [name for name in inside if not Path(name).name.startswith((".", "README"))]
    return bool(real) and all(name in survey.names for name in inside)
