"""The targets of a Makefile that the README tells its reader to make. Nothing is expanded."""

import re
from collections import defaultdict
from collections.abc import Iterator

from heldout_app.reproduce.repository.running import README, readable_lines
from heldout_app.reproduce.repository.shell import words
from heldout_app.reproduce.repository.survey import Place, Survey, UnreadableError

_CALL = r"(?:^(?:\$ )?|&& |`)(?:sudo )?(make(?: [^`&;|]*)?)(?=$|[`&;|])"
_SETS_UP = r"install|setup|set-up|deps|dependencies|requirements|v?env\w*|build|compile"
_INSTALLS = r"\b(pip[\d.]*|apt(-get)?|conda|mamba|uv|poetry)\b.* (install|sync|create)\b"
_COMPILES = r"\$[({](CC|CXX|FC|NVCC)[)}]|\b(gcc|g\+\+|cc|clang|gfortran|nvcc|cmake)\s"
_CHORE = r"clean|distclean|help|lint|format|tests?|check|docs?"
_RULE = r"([^\s:=#][^:=#]*)::?(?!=)([^;#]*)"


def notice(survey: Survey) -> bool:
    """Offer each called target as an entry command, or ask about it. Returns whether any is."""
    names = survey.matching(r"GNUmakefile|Makefile", [""])
    if not names:
        return False
    try:
        rules = _Rules(survey.text(names[0]))
    except UnreadableError as error:
        survey.flag("unread", f"{error}.", Place(names[0]), stops="build")
        return False
    called = False
    for command, place in _calls(survey):
        targets = [word for word in words(command)[1:] if not re.match(r"-|\d+$|.*=", word)]
        targets = targets or list(rules.lines)[:1]
        known = bool(targets) and set(targets) <= rules.lines.keys()
        if not known or all(re.fullmatch(_CHORE, target) for target in targets):
            continue  # such as the prose "make sure that"
        called, rule = True, Place(names[0], rules.lines[targets[0]])
        survey.fact("system package", "make", place)
        installs = re.search(f"{_INSTALLS}|{_COMPILES}", rules.steps(targets))
        if installs or any(re.fullmatch(_SETS_UP, target) for target in targets):
            text = f"The README calls `{command}`, which setup.sh does not. Add it if it is needed."
            survey.flag("choice", text, place, rule, stops="build")
        else:
            survey.fact("entry", command, place)
    return called


def _calls(survey: Survey) -> Iterator[tuple[str, Place]]:
    for name in survey.matching(README, [""]):
        for text, place in readable_lines(survey, name):
            for command in re.findall(_CALL, text[:1000]):
                yield " ".join(command.split()), place


class _Rules:
    def __init__(self, text: str) -> None:
        self.lines: dict[str, int] = {}  # of each target's first rule
        self._needs: defaultdict[str, list[list[str]]] = defaultdict(list)
        self._steps: defaultdict[str, list[list[str]]] = defaultdict(list)
        steps: list[str] = []
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("\t"):
                steps.append(line[:1000])
            elif rule := re.match(_RULE, line[:1000]):
                steps, needs = [], rule[2].split()
                for target in (word for word in rule[1].split() if not word.startswith(".")):
                    self.lines.setdefault(target, number)
                    self._needs[target].append(needs)
                    self._steps[target].append(steps)

    def steps(self, targets: list[str]) -> str:
        """The commands of these targets, and of up to a hundred that they need."""
        found = list(targets)
        for target in found:
            needed = (name for needs in self._needs[target] for name in needs)
            found += [name for name in dict.fromkeys(needed) if name not in found]
            del found[100:]
        return "\n".join(
            s for target in found for steps in self._steps[target] for s in steps[:100]
        )
