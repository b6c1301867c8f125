"""Finds the modules that a repository's code imports, and that nothing in it provides."""

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator

from packaging.utils import canonicalize_name

from heldout_app.reproduce.repository.survey import SIDE, Place, Survey, UnreadableError

_MOST_FILES, _MOST_CHARACTERS, _SHOWN = 2000, 256 << 10, 20
# Well-known packages whose names do not show the module that they provide.
_PROVIDERS = {
    "bio": "biopython",
    "bs4": "beautifulsoup4",
    "crypto": "pycryptodome",
    "cv2": "opencv",
    "fitz": "pymupdf",
    "google": "protobuf",
    "mpl-toolkits": "matplotlib",
    "pil": "pillow",
    "pkg-resources": "setuptools",
    "pylab": "matplotlib",
    "attr": "attrs",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
}


def check(survey: Survey, packages: Iterable[str]) -> None:
    """Ask about each import that is not Python's own, the repository's, or one of `packages`."""
    provided = {name for package in packages for name in _modules_of(package)}
    own = {step.partition(".")[0] for name in survey.names for step in _code_steps(name)}
    missing: dict[str, Place] = {}
    for module, place in _imports(survey):
        name = canonicalize_name(module)
        known = module in sys.stdlib_module_names or module in own
        if not (known or name in provided or _PROVIDERS.get(name) in provided):
            missing.setdefault(module, place)
    if missing:
        shown = dict(list(missing.items())[:_SHOWN])
        more = f" and {len(missing) - _SHOWN} more" if len(missing) > _SHOWN else ""
        text = (
            f"The code imports {', '.join(shown)}{more}, which no requirement provides by name. "
            "Install what is missing in setup.sh, unless another package brings it."
        )
        survey.flag("choice", text, *shown.values(), stops="build")


def _modules_of(package: str) -> Iterator[str]:
    """The names that its module is likely to have: `PyYAML` gives yaml, and `faiss-cpu` faiss."""
    name = re.sub(r"^python3?-", "", canonicalize_name(package))
    for each in (name, name.removeprefix("py"), name.removesuffix("python")):
        yield from (each, each.partition("-")[0], each.replace("-", ""))


def _code_steps(name: str) -> list[str]:
    return name.split("/") if name.endswith((".py", ".pyx", ".so")) else []


def _imports(survey: Survey) -> Iterator[tuple[str, Place]]:
    code = (name for name in survey.matching(r".*\.py", [""]) if not re.fullmatch(SIDE, name))
    for name in [name for name in code if name != "setup.py"][:_MOST_FILES]:
        try:
            if len(text := survey.text(name)) > _MOST_CHARACTERS:
                continue
            with warnings.catch_warnings(action="ignore"):
                waiting: list[ast.AST] = [ast.parse(text)]
        except (UnreadableError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Import):
                yield from ((a.name.split(".")[0], Place(name, node.lineno)) for a in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.split(".")[0], Place(name, node.lineno)
            elif not _is_optional(node):
                waiting += reversed(list(ast.iter_child_nodes(node)))


def _is_optional(node: ast.AST) -> bool:
    """Whether the code copes without what is imported in here."""
    if isinstance(node, ast.Try):
        return any(_mentions(h.type, "ImportError", "ModuleNotFoundError") for h in node.handlers)
    return isinstance(node, ast.If) and _mentions(node.test, "TYPE_CHECKING")


def _mentions(node: ast.AST | None, *names: str) -> bool:
    parts = ast.walk(node) if node else ()
    return any(getattr(part, "id", getattr(part, "attr", "")) in names for part in parts)
