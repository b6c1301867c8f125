"""The docs keep up with the code, and the code that decides a verdict is pure."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import click
import pytest

from checkout import CHECKOUT
from heldout import reasons
from heldout_cli.main import cli

ROOT = CHECKOUT


def first_cells(page):
    return re.findall(r"^\| `([^` ]+)", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def test_every_reason_is_documented():
    assert first_cells("reference/reasons.md") == list(reasons.REASONS)


def test_every_command_is_documented():
    assert set(cli.list_commands(click.Context(cli))) <= set(first_cells("reference/commands.md"))


def test_the_command_reference_is_current(tmp_path):
    reference, fresh = ROOT / "docs/reference", tmp_path / "commands.md"
    subprocess.run([sys.executable, reference / "write_commands.py", fresh], check=True)
    assert fresh.read_text() == (reference / "commands.md").read_text(), "run `make commands`"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    pages = list(ROOT.glob("*.md"))
    for folder in ("docs", "containers", "examples", "slurm-conf"):
        pages += (ROOT / folder).rglob("*.md")
    broken = []
    for page in pages:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)


def test_the_threat_model_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/threat-model.md").read_text()))
    assert named
    assert named <= {path.stem for path in ROOT.glob("tests/**/*.py")}


def imports_of(module):
    """The modules that one of the library's imports, anywhere in its text, and that text."""
    source = Path(importlib.util.find_spec(module).origin).read_text()
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = ROOT / "src" / node.module.replace(".", "/")
            inner = (a.name for a in node.names if (package / f"{a.name}.py").exists())
            found |= {node.module, *(f"{node.module}.{name}" for name in inner)}
    return found, source


def test_nothing_that_decides_a_verdict_touches_disk_network_or_clock():
    pure = {
        *("ast", "base64", "collections", "contextlib", "dataclasses", "datetime", "fractions"),
        *("functools", "hashlib", "itertools", "json", "math", "operator", "re", "tomllib"),
        *(
            "typing",
            "unicodedata",
            "decimal",
            "hmac",
            "rfc3161_client",
            "cryptography",
            "pydantic",
            "pydantic_core",
            "rfc8785",
        ),
    }
    waiting, read = {"heldout.verdict.shard_set", "heldout.audit.auditor"}, set()
    while waiting:
        read.add(module := waiting.pop())
        imported, source = imports_of(module)
        ours = {name for name in imported if name.partition(".")[0] == "heldout"}
        assert {name.partition(".")[0] for name in imported - ours} <= pure, module
        assert not re.search(r"(?<![\w.])(open|print)\(|\.(now|utcnow|today)\(", source), module
        waiting |= ours - read
    assert {
        "heldout.verdict.conditions",
        "heldout.verdict.cautions",
        "heldout.bounded_toml",
    } <= read


def is_permissive(licence):
    """Of `A OR B` we may choose either. With brackets or AND, no part may be copyleft."""
    choices = [licence] if re.search(r"\(| AND ", licence) else licence.split(" OR ")
    permissive = "MIT|BSD|Apache|PSF|Python Software|ISC"
    return any(re.search(permissive, one) and not re.search("GPL|MPL", one) for one in choices)


@pytest.mark.parametrize(
    ("licence", "allowed"),
    [
        ("GPL-2.0-or-later OR Apache-2.0", True),
        ("GPL-2.0-or-later OR MPL-2.0", False),
        ("GPL-2.0-or-later AND Apache-2.0", False),
        ("GPL-2.0-or-later AND (MIT OR Apache-2.0)", False),
    ],
)
def test_a_choice_of_licences_needs_one_that_is_permissive(licence, allowed):
    assert is_permissive(licence) == allowed


def test_the_default_dependencies_allow_our_licence():
    """certifi's MPL covers its own files alone, which are used unchanged."""
    locked = (ROOT / "requirements/runtime.txt").read_text()
    names = re.findall(r"^([\w.-]+)==\S+ (?!; sys_platform == 'win32')", locked, re.MULTILINE)
    assert len(names) > 20
    for name in set(names) - {"certifi"}:
        said = metadata(name)
        classified = [c for c in said.get_all("Classifier", []) if c.startswith("License")]
        licence = said.get("License-Expression") or said.get("License") or " ".join(classified)
        assert is_permissive(licence), name


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ver", "verify"),
        ("site un", "uninstall"),
        ("verify --tr", "--trust"),
        ("seal --allow sw", "swap"),
    ],
)
def test_bash_completes_commands_options_and_choices(typed, offered):
    script = f"""
        eval "$(heldout completion bash)"
        COMP_WORDS=(heldout {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p heldout | grep -o '_heldout\\w*') heldout; echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-ec", script], env=env, text=True).split() == [offered]
