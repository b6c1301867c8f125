"""`heldout resolve`, on small repositories that are written here."""

import json
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from heldout.config import planfile
from heldout.errors import InputError
from heldout_app.reproduce.image_build import recipe, source
from heldout_cli.main import cli

PROJECT = '[project]\nname = "x"\ndependencies = [\n  "numpy>=2",\n  "six",\n]\n'
METRIC = "[metrics.accuracy]\nmin = 0\nmax = 1\n"
FORGE = "https://mirror.example/conda-forge/linux-64"


def lock(**versions):
    return "".join(f'[[package]]\nname = "{n}"\nversion = "{v}"\n' for n, v in versions.items())


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", folder, *who, *arguments], text=True).strip()


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "all")
    return git(folder, "rev-parse", "HEAD")


class Case:
    def __init__(self, folder):
        self.folder, self.root, self._count = folder, folder / "repo", 0

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return self

    def resolve(self, *options, out=None):
        self._count += 1
        self.out = out or self.folder / f"review-{self._count}"
        arguments = ["resolve", str(self.root), "-o", str(self.out), "--json", *options]
        self.json = json.loads(CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout)
        self.recipe = recipe.read(self.out / "recipe.toml")
        self.setup = " ".join((self.out / "setup.sh").read_text().replace("\\\n", "").split())
        return self

    def found(self, kind, stops=None):
        """The places of each such finding."""
        return [
            " ".join(f"{place['file']}:{place['line']}" for place in finding["places"])
            for finding in self.json["findings"]
            if (finding["kind"], finding["stops"]) == (kind, stops)
        ]

    def facts(self, topic):
        facts = self.json["facts"]
        return {f["value"]: f"{f['file']}:{f['line']}" for f in facts if f["topic"] == topic}

    def refusal(self):
        """Only for a script that stops at a question: nothing after that is run."""
        assert "undecided '" in self.setup
        head = (self.out / "setup.sh").read_text().rpartition("\n\n")[0] + "\necho went on"
        done = subprocess.run(["sh", "-c", head], cwd=self.folder, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "")
        return done.stderr

    def plan(self):
        with (self.out / "plan.toml").open("a") as file:
            file.write(METRIC)
        return planfile.read(self.out / "plan.toml")


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def test_a_plain_repository_needs_only_its_metrics(case):
    files = {"requirements.txt": "six==1.16.0\n", "apt.txt": "# tools\njq\n", "data/a.csv": "1\n"}
    case.write(files | {"train.py": "", "README.md": "Run:\n\n    $ python train.py --lr 0.1\n"})
    revision = commit(case.root)
    case.resolve()
    assert (case.recipe.revision, case.recipe.changes) == (revision, None)
    assert (case.recipe.system, case.recipe.network) == (["jq", "python3-venv"], ["@apt", "@pip"])
    assert case.recipe.exclude == ["data"]
    assert case.setup.endswith("pip install -r requirements.txt ln -sT /data data")
    assert "undecided" not in case.setup
    assert "| system package | `jq` | apt.txt:2 |" in (case.out / "review.md").read_text()
    with pytest.raises(InputError, match="declare each metric"):
        planfile.read(case.out / "plan.toml")
    plan = case.plan()
    assert plan.model is None
    assert plan.harness.command == ["heldout-work", "python", "train.py", "--lr", "0.1"]
    assert (case.out / plan.dataset.public).resolve() == case.root / "data"


def test_the_commented_claims_are_a_valid_plan(case):
    case.write({"main.py": ""}).resolve()
    head, _, tail = (case.out / "plan.toml").read_text().partition("# [metrics")
    tail = tail.replace("\n# The", "\n## The").replace("\n# ", "\n")
    (case.out / "plan.toml").write_text(f"{head}[metrics{tail}")
    assert planfile.read(case.out / "plan.toml").claims["table-2"].value == 0.91


def test_changes_are_pinned_and_the_output_is_not_one_of_them(case):
    commit(case.write({"main.py": ""}).root)
    case.write({"main.py": "pass"}).resolve(out=case.root / "review")
    assert case.recipe.changes
    assert source.state(case.root, case.recipe.exclude).changes == case.recipe.changes


def test_nothing_of_the_repository_is_run(case):
    mark = case.folder / "ran"
    setup = f"open({str(mark)!r}, 'w')\nneeds = ['six']\nsetup(install_requires=needs)\n"
    case.write({"setup.py": setup, "setup.sh": f"touch {mark}", ".gitattributes": "* filter=f"})
    commit(case.root)
    for key in ("core.fsmonitor", "filter.f.clean", "filter.f.smudge", "core.pager"):
        git(case.root, "config", key, f"touch {mark}; cat")
    tag = f"dependencies: !!python/object/apply:os.mkdir ['{mark}']"
    case.write({"setup.py": f"{setup}\n", "environment.yml": tag}).resolve()
    assert not mark.exists()
    assert "setup.py:2" in case.found("unpinned")
    assert case.found("unread", "build") == ["environment.yml:None"]


def test_text_from_the_repository_stays_text(case):
    odd = "it's $(touch ran) `touch ran` \x1b[2J\u2028x"
    case.write({"requirements.txt": odd, "README.md": f"python a.py {odd}"}).resolve()
    assert "$(touch ran)" in case.refusal()
    assert not (case.folder / "ran").exists()
    assert "\x1b" not in "".join(path.read_text() for path in case.out.iterdir())
    assert tomllib.loads((case.out / "plan.toml").read_text())["name"] == "repo"


def test_nothing_outside_the_repository_is_read(case):
    (case.folder / "outside.txt").write_text("private-words\n")
    case.write({"requirements.txt": "-r ../outside.txt\n-r link.txt\n"})
    (case.root / "link.txt").symlink_to(case.folder / "outside.txt")
    case.resolve()
    assert case.found("unread", "build") == ["requirements.txt:1", "requirements.txt:2"]
    assert "private-words" not in json.dumps(case.json)


def test_includes_constraints_and_tags(case):
    lines = [
        "-r base/a.txt",
        "-c pins.txt",
        "tagged @ git+https://code.example/a@v1.0",
        f"fixed @ git+https://code.example/b@{'a' * 40}",
        "loose>=1  # any",
    ]
    files = {"base/a.txt": "-r ../requirements.txt\nnumpy>=2\nsix\n", "pins.txt": "Six==1.16\n"}
    case.write(files | {"requirements.txt": "\n".join(lines)}).resolve()
    loose = [place for place in case.found("unpinned") if place[-1:].isdigit()]
    assert loose == ["base/a.txt:2", "requirements.txt:3", "requirements.txt:5"]
    assert "code.example:443" in case.refusal()
    assert "code.example:443" not in case.recipe.network
    case.write({"pins.txt": "numpy<2\n"}).resolve()
    assert case.found("conflict", "build") == ["base/a.txt:2 pins.txt:1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hashes_make_a_lock(case, encoding):
    text = f"six==1.16.0 \\\r\n  --hash=sha256:{'0' * 64}\r\n  # via x\r\n"
    case.write({"requirements.txt": text.encode(encoding), ".python-version": "3.9"}).resolve()
    assert case.found("unpinned") == case.found("unread", "build") == []
    assert "-c conda-forge 'python==3.9.*'" in case.setup
    assert "@conda" in case.recipe.network


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ("a>1", "a<1.0.1", False),
        ("a~=1.4", "a>=2", True),
        ("a==1.*", "a!=1.0", False),
        ("A_b==1", "a-b==2", True),
        ("a==2.1+cpu", "a==2.1", False),
        ("a==1", "a==2; sys_platform == 'win32'", False),
        ("a==1; python_version < '3'", "a==2; python_version >= '3'", False),
    ],
)
def test_what_is_a_conflict(case, first, second, clash):
    case.write({"requirements.txt": f"{first}\n{second}\n"}).resolve()
    assert bool(case.found("conflict", "build")) == clash


@pytest.mark.parametrize("tool", ["uv", "poetry"])
def test_a_lock_is_held_against_its_project(case, tool):
    name = f"{tool}.lock"
    case.write({"pyproject.toml": PROJECT, name: lock(numpy="2.1", six="1.16")}).resolve()
    assert f"{tool} export" in case.setup
    assert "undecided" not in case.setup
    assert not any("pyproject" in place for place in case.found("unpinned"))
    case.write({name: lock(numpy="1.26")}).resolve()
    stale = [f"pyproject.toml:4 {name}:2", f"pyproject.toml:5 {name}:None"]
    assert case.found("conflict", "build") == stale
    assert "No version of numpy" in case.refusal()


def test_poetry_ranges_and_setup_cfg(case):
    poetry = '[tool.poetry.dependencies]\npython = "^3.9"\na = "^0.2.1"\nb = "~1.2"\n'
    cfg = "[options]\npython_requires = <3.9\ninstall_requires =\n  a==0.3\n  b==1.2.9\n"
    case.write({"pyproject.toml": poetry, "setup.cfg": cfg}).resolve()
    clashes = ["pyproject.toml:2 setup.cfg:2", "pyproject.toml:3 setup.cfg:4"]
    assert case.found("conflict", "build") == clashes


def test_two_lists_are_a_question_that_use_answers(case):
    conda = "channels: [conda-forge]\ndependencies:\n  - numpy=1.26\n  - python=3.10\n"
    case.write({"environment.yml": conda, "requirements.txt": "numpy==2.1\n"})
    case.write({"requirements-dev.txt": "pytest\n"}).resolve()
    assert case.found("choice", "build") == ["environment.yml:None requirements.txt:None"]
    assert "--use" in case.refusal()
    assert "install" not in case.setup
    case.resolve("--use", "./environment.yml")
    assert case.setup.endswith("-c conda-forge numpy=1.26 pip 'python==3.10.*'")
    assert "undecided" not in case.setup
    assert case.found("conflict") == ["environment.yml:3 requirements.txt:1"]
    with pytest.raises(InputError, match="two conda environments"):
        case.write({"gpu.yml": conda}).resolve("--use", "environment.yml", "--use", "gpu.yml")
    case.write({"apt.txt": b"\x00" * (33 << 20)}).resolve("--use", "environment.yml")
    assert "apt.txt is over 32 MiB" in case.refusal()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "channels:\n  - other\ndependencies:\n  - a=1\n"),
        ("environment.yml", "channels: [conda-forge]\ndependencies: ['other::a=1']\n"),
        ("spec-file.txt", "@EXPLICIT\nhttps://mirror.example/other/linux-64/a-1-0.conda\n"),
    ],
)
def test_other_channels_are_reported_and_never_named_to_conda(case, name, text):
    case.write({name: text}).resolve()
    assert case.found("choice", "build") == [f"{name}:2"]
    assert "other" in case.refusal()
    assert "other" not in case.setup.partition("micromamba create")[2]


def test_a_conda_lock_replaces_its_source(case):
    packages = [
        {"name": "a", "version": "1.0", "platform": platform, "url": url, "hash": {"md5": "f0"}}
        for platform, url in (("osx-64", "elsewhere"), ("linux-64", f"{FORGE}/a-1.0-0.conda"))
    ]
    locked = json.dumps({"metadata": {"sources": ["environment.yml"]}, "package": packages})
    conda = "channels: [conda-forge]\ndependencies: [a]\n"
    case.write({"conda-lock.yml": locked, "environment.yml": conda}).resolve()
    assert case.setup.endswith(f"conda-forge '{FORGE}/a-1.0-0.conda#f0'")
    assert "undecided" not in case.setup


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        (
            "Dockerfile",
            "ARG V=3.9\nFROM python:${V}-slim\nRUN apt-get update && \\\n # why\n"
            ' apt-get install -y jq\nRUN make\nENTRYPOINT ["python"]\nCMD ["go.py"]\n',
            (2, 3, 6),
        ),
        (
            "image.def",
            "Bootstrap: docker\nFrom: python:3.9-slim\n%post\n apt-get -y install jq\n make\n"
            '%runscript\n exec python go.py "$@"\n',
            (2, 4, 5),
        ),
    ],
)
def test_container_definitions(case, name, text, lines):
    base, apt, step = (f"{name}:{line}" for line in lines)
    case.write({name: text, "go.py": ""}).resolve()
    assert case.facts("python") == {"==3.9.*": base}
    assert base in case.found("unpinned")
    assert case.facts("system package") == {"jq": apt}
    assert case.found("choice", "build") == [step]
    assert (case.recipe.system, case.recipe.entry) == (["jq"], ["python", "go.py"])
    case.write({name: text.replace("-slim", f"-slim@sha256:{'0' * 64}")}).resolve()
    assert base not in case.found("unpinned")


def test_versions_in_prose_are_shown(case):
    case.write({"README.md": "Needs:\n* PyTorch 0.4 or 0.5\n* patience\n"}).resolve()
    assert [place for place in case.found("note") if place] == ["README.md:2"]


def test_the_own_script_runs_last_and_its_lists_are_not_installed_twice(case):
    case.write({"setup.sh": "sudo apt-get install -y jq\n", "requirements.txt": "six\n"}).resolve()
    assert case.setup.endswith("pip install -r requirements.txt bash setup.sh")
    case.write({"setup.sh": "#!/bin/sh\npip install -r requirements.txt\n"}).resolve()
    assert case.setup.endswith("venv /opt/env /bin/sh setup.sh")
    assert "requirements.txt:1" in case.found("unpinned")


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"README.md": "python main.py --table 2\n"}, "harness.command"),
        ({"train.sbatch": "#!/bin/sh\n#SBATCH --gres=gpu:2\n"}, "resources.gpus"),
        ({"data/private.csv": "1\n"}, "dataset"),
        ({"data/a.bin": "1\n"}, "dataset"),
    ],
)
def test_a_plan_with_an_open_choice_is_refused(case, files, key):
    commit(case.write({"main.py": "", "data/a.csv": "1\n", ".gitignore": "*.bin"}).root)
    case.write(files).resolve()
    with pytest.raises(InputError, match=f"{key}: .*UNDECIDED"):
        case.plan()


@pytest.mark.parametrize("command", ["python gone.py", "python a.py <model>", "X=1 python a.py"])
def test_a_command_that_cannot_run_as_written_is_not_taken(case, command):
    case.write({"a.py": "", "README.md": command}).resolve()
    assert case.recipe.entry == []
    assert "README.md:1" in case.found("choice", "run")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", "[project"),
        ("pyproject.toml", "[project]\ndependencies = 3"),
        ("uv.lock", "package = [1]"),
        ("setup.py", "print 'old'"),
        ("setup.cfg", "no section"),
        ("environment.yml", "dependencies: [[a]]"),
        ("conda-lock.yml", "package: [{platform: linux-64}]"),
        ("requirements.txt", b"\x00\xff\x80"),
        (".python-version", "pypy"),
        ("apt.txt", "Not_a_package"),
        ("Pipfile", ""),
    ],
)
def test_a_file_that_cannot_be_read_stops_the_build(case, name, text):
    case.write({name: text}).resolve()
    assert name in case.refusal()


def test_bad_usage_leaves_nothing(case):
    with pytest.raises(InputError, match="not a folder"):
        case.resolve()
    case.root.mkdir()
    with pytest.raises(InputError, match="holds no files"):
        case.resolve()
    with pytest.raises(InputError, match="names no dependency list"):
        case.write({"main.py": ""}).resolve("--use", "main.py")
    with pytest.raises(InputError, match="may hold your edits"):
        case.resolve(out=case.root)
    assert [path.name for path in case.folder.rglob("*")] == ["repo", "main.py"]


MAKEFILE = """\
.PHONY: all
CFLAGS := -O2
all: solver
solver: solver.c
\t$(CC) -o solver solver.c
figures:
\t./plot.sh
clean:
\trm solver
"""


def test_a_makefile_that_the_readme_calls_is_noticed(case):
    readme = "make sure that you have a compiler\n\n    $ make -j 4\n\n"
    readme += "Then run `make figures`, and last `make clean`.\n"
    case.write({"Makefile": MAKEFILE, "README.md": readme}).resolve()
    assert case.found("choice", "build") == ["README.md:3 Makefile:3"]
    assert "The README calls `make -j 4`" in case.refusal()
    assert case.recipe.entry == ["make", "figures"]
    assert (case.recipe.system, case.recipe.network) == (["make"], ["@apt"])


def test_a_makefile_that_nobody_is_told_to_use_changes_nothing(case):
    case.write({"Makefile": MAKEFILE, "README.md": "make sure of it\n", "main.py": ""}).resolve()
    assert (case.found("choice", "build"), case.recipe.system) == ([], [])


def test_an_import_that_no_requirement_provides_is_a_question(case):
    code = """\
import os, yaml, helpers.io
from sklearn import svm
from . import sibling
try:
    import ujson
except ImportError:
    pass
def plot():
    "import nothing"
    import seaborn.objects
import cv2
"""
    files = {"main.py": code, "src/helpers/io.py": "import (", "tests/test_a.py": "import pytest"}
    listed = "PyYAML==6.0\nscikit-learn==1.5.0\nopencv-python-headless==4.10.0.84\n"
    case.write(files | {"requirements.txt": listed}).resolve()
    assert case.found("choice", "build") == ["main.py:10"]
    assert "imports seaborn, which no requirement provides" in case.refusal()
    case.write({"requirements.txt": f"{listed}seaborn==0.13.2\n"}).resolve()
    assert case.found("choice", "build") == []
