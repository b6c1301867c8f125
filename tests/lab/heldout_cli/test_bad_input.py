"""Mistakes at the command line: status 2, the cause in words, no output left and no run spent."""

import os
import shutil
import subprocess
import sys

import pytest

from heldout import shipped
from heldout.config import planfile
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout_app.home.home import Home
from heldout_cli import main
from rig import ECHO_MODEL, HELDOUT, Desk

PLAN = (shipped.EXAMPLES / "digits" / "plan.toml").read_text()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def heldout(tmp_path, monkeypatch, capsys):
    """The command in this process, which is quicker, in a folder with the digits example."""
    shutil.copytree(shipped.EXAMPLES / "digits", tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HELDOUT_HOME", str(tmp_path / "home"))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["heldout", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def work(heldout, tmp_path):
    assert heldout("init")[0] == heldout("seal data/heldout.csv -o digits.sealed")[0] == 0
    return tmp_path / "work"


@pytest.fixture
def refuses(heldout, work):
    def check(line, words):
        before = contents(work)
        status, said = heldout(line)
        assert status == 2, said
        assert words in said
        assert contents(work) == before
        assert not Home().plane.ledger.entries(1)

    return check


@pytest.mark.parametrize("line", ["seal data -o x", "run plan.toml", "wait 1", "open x -o y"])
def test_without_a_home_commands_point_to_init(heldout, tmp_path, line):
    status, said = heldout(line)
    assert (status, "heldout init" in said) == (2, True)
    assert not (tmp_path / "home").exists()


def test_init_refuses_a_path_too_long_for_its_database(heldout, tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_HOME", str(tmp_path.joinpath(*["x" * 250] * 2)))
    status, said = heldout("init")
    assert (status, "shorter" in said) == (2, True)
    assert not (tmp_path / ("x" * 250)).exists()


def test_init_twice_changes_nothing(heldout, tmp_path):
    heldout("init")
    before = contents(tmp_path / "home")
    assert heldout("init")[0] == 0
    assert contents(tmp_path / "home") == before


def test_init_leaves_a_foreign_folder_as_it_was(heldout, tmp_path):
    (tmp_path / "home" / "keys").mkdir(parents=True)
    (tmp_path / "home" / "keys" / "operator.key").write_text("somebody's")
    before = contents(tmp_path / "home")
    status, said = heldout("init")
    assert (status, "not a heldout home" in said) == (2, True)
    assert contents(tmp_path / "home") == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("seal absent -o x", "does not exist"),
        ("seal dangling -o x", "does not exist"),
        ("seal empty-folder -o x", "holds no data"),
        ("seal empty-file -o x", "holds no data"),
        ("seal linked -o x", "link"),
        ("seal pipe -o x", "pipe"),
        ("seal data -o digits.sealed", "exists"),
        ("seal data -o data/x", "inside it"),
        ("seal data/train.csv -o data/train.csv", "overwrite the data"),
        ("seal data -o absent/x", "folder is missing"),
        ("seal data -o x --max-runs 0", "--max-runs"),
        ("run absent.toml", "cannot read the plan"),
        ("run digits.sealed", "not UTF-8"),
        ("run plan.toml --bundle absent/x.zip", "folder is missing"),
        ("run plan.toml --bundle data", "is a folder"),
        ("run plan.toml --bundle digits.sealed", "not a bundle"),
        ("run plan.toml --bundle pipe", "not a bundle"),
        (f"run plan.toml --bundle {'x' * 300}", "too long"),
        ("demo --bundle absent/x.zip", "folder is missing"),
        ("demo --bundle plan.toml", "not a bundle"),
        ("wait 1", "no run 1"),
        ("cancel 1", "no run 1"),
        ("open absent.zip -o x", "absent.zip"),
        ("verify absent.zip --trust ../home/trust.toml", "absent.zip"),
        ("verify absent.zip --trust plan.toml", "trust file"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_path_costs_nothing(work, refuses, line, words):
    (work / "empty-folder").mkdir()
    (work / "empty-file").touch()
    (work / "dangling").symlink_to("absent")
    (work / "linked").mkdir()
    (work / "linked" / "other").symlink_to(work / "plan.toml")
    os.mkfifo(work / "pipe")
    refuses(line, words)


@pytest.mark.parametrize("target", ["data", "data/train.csv"])
def test_the_path_to_seal_may_itself_be_a_link(heldout, work, target):
    (work / "elsewhere").mkdir()
    (work / "elsewhere" / "link").symlink_to(work / target)
    assert heldout("seal elsewhere/link -o x")[0] == 0
    assert (work / "x").stat().st_size > (work / "data" / "train.csv").stat().st_size


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"digits"', "digits", "line 1"),
        ('"digits"', "\u201cdigits\u201d", "curly quotes"),
        ("routes", "route", "did you mean 'routes'"),
        ('[harness]\nimage = "harness"', "", "harness is missing"),
        ("POST /predict", "/predict", '"POST /predict"'),
        ("min = 0", "min = 2", "min is above max"),
        ("max = 1", "max = nan", "metrics.accuracy.max"),
        ("max = 1", 'max = "1"', "without quotes"),
        ('"digits"', '""', "name: should not be empty"),
        ('"digits"', r'"a\b"', "control character"),
        ("/predict", "/pr\u00e9dire", "plain ASCII"),
        ("decimals = 4", '[resources]\nmemory = "lots"', "not a size"),
        ("decimals = 4", '[resources]\nmemory = "900T"', "Ask for less"),
        ("decimals = 4", f'[resources]\nmemory = "{"9" * 400}G"', "not a size"),
        ('"model"', '"absent.sif"', "absent.sif does not exist"),
        ('"model"', '"train.py"', "not a SIF"),
        ('"harness"', '"/etc/apt/apt.conf.d"', "no executable file named run"),
        ('"harness"', '"data"', "would carry the plaintext"),
        ("digits.sealed", "absent.sealed", "absent.sealed"),
        ("digits.sealed", "data/heldout.csv", "not sealed"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_the_plan_is_named(work, refuses, old, new, words):
    (work / "plan.toml").write_text(PLAN.replace(old, new))
    refuses("run plan.toml", words)


def test_a_changed_ciphertext_is_named(work, refuses):
    data = (work / "digits.sealed").read_bytes()
    (work / "digits.sealed").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    refuses("run plan.toml", "changed after sealing")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_plan_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "plan.toml").write_text(PLAN, encoding, newline=newline)
    plain = planfile.read(shipped.EXAMPLES / "digits" / "plan.toml")
    assert planfile.read(tmp_path / "plan.toml") == plain


def test_a_name_that_the_terminal_cannot_show_is_escaped(work):
    done = subprocess.run(
        [HELDOUT, "seal", "data", "-o", "\u6570.sealed"],
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert rb"\u6570.sealed" in done.stdout


def test_an_endless_plan_is_not_read_to_its_end(tmp_path):
    (tmp_path / "plan.toml").symlink_to("/dev/zero")
    with pytest.raises(InputError, match="too large"):
        planfile.read(tmp_path / "plan.toml")


@pytest.mark.parametrize("kind", ["centre", "account"])
def test_the_lab_refuses_a_home_with_a_real_site(work, refuses, kind):
    key = PrivateKey.generate().public.text
    with (Home().path / "trust.toml").open("a") as trust:
        trust.write(f'\n[[sites]]\nname = "north"\nkind = "{kind}"\nkey = "{key}"\n')
    refuses("lab -- touch started", "real site north")
    assert Home().trust.site("lab") is None


def test_open_needs_a_new_folder_and_the_evaluators_home(simulated, tmp_path_factory):
    bundle = simulated.run(simulated.plan()).bundle
    opened = simulated.open(bundle)
    before = contents(opened)
    again = simulated.heldout("open", bundle, "-o", opened)
    assert (again.returncode, "not empty" in again.stderr) == (2, True)
    assert contents(opened) == before

    other = Desk(tmp_path_factory.mktemp("other"))
    assert other.heldout("open", bundle, "-o", "opened").returncode == 4
    shutil.copy(simulated.trust, other.trust)
    trusting = other.heldout("open", bundle, "-o", "opened")
    assert (trusting.returncode, "home of the evaluator" in trusting.stderr) == (2, True)
    assert list(other.folder.iterdir()) == [other.home]


def test_the_lab_tells_how_to_build_a_folder(in_lab):
    shutil.copytree(shipped.EXAMPLES / "digits", in_lab.folder, dirs_exist_ok=True)
    in_lab.seal().rename(in_lab.folder / "digits.sealed")
    done = in_lab.heldout("run", "plan.toml")
    assert done.returncode == 2
    assert "`heldout build model -o model.sif`" in done.stderr


def test_a_sif_runs_in_the_simulator_too(simulated):
    built = simulated.heldout("build", simulated.image(ECHO_MODEL), "-o", "model.sif")
    assert built.returncode == 0, built.stderr
    ran = simulated.run(simulated.plan(model={"image": "model.sif"}))
    assert ran.result["metrics"] == {"accuracy": 1}, ran.stderr


@pytest.mark.parametrize("where", [[], ["lab", "--", HELDOUT]], ids=["simulator", "lab"])
def test_long_paths_with_spaces_work(tmp_path, where):
    folder = tmp_path.joinpath("Zo\u00eb's 100% data, v2: #1?", *["a long name " * 12] * 2)
    folder.mkdir(parents=True)
    done = subprocess.run(
        [HELDOUT, *where, "demo", "--bundle", "my bundle.zip"],
        cwd=folder,
        env=os.environ | {"HELDOUT_HOME": "my home"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert (folder / "my bundle.zip").exists()


def test_an_image_that_was_built_before_its_data_was_sealed_goes_nowhere(simulated):
    desk, folder = simulated, simulated.image("print(1)")
    (folder / "items.txt").write_text("an item")
    assert desk.heldout("build", folder, "-o", "held.sif").returncode == 0
    plan = desk.plan(model={"image": "held.sif"})
    assert desk.heldout("seal", folder / "items.txt", "-o", "late.sealed").returncode == 0
    (folder / "items.txt").unlink()
    for command in (("run", plan), ("export", plan, "-o", "out.zip")):
        done = desk.heldout(*command)
        assert (done.returncode, "has since been sealed" in done.stderr) == (2, True), done.stderr


def test_build_and_export_replace_no_file_of_another_kind(simulated):
    desk, plan, other = simulated, simulated.plan(), simulated.seal()
    (desk.folder / "recipe.toml").write_text('source = "image-2"\n')
    before = other.read_bytes()
    for command in (("build", "recipe.toml"), ("build", "image-3"), ("export", plan)):
        done = desk.heldout(*command, "-o", other)
        assert (done.returncode, "exists and is not" in done.stderr) == (2, True), done.stderr
    assert other.read_bytes() == before
