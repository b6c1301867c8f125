"""A small file from outside cannot take much memory: it is refused, and nothing is left behind."""

import base64
import http.server
import json
import os
import resource
import struct
import subprocess
import sys
import threading
import tomllib
import zipfile

import pytest
import tomli_w

from forge import Forged, frozen_run, zipped
from heldout import bounded_toml, validation
from heldout.formats.plan import Expected
from heldout.formats.record import Member
from heldout_app.reproduce.repository import bounded_yaml
from rig import HELDOUT

CAP = 500 * 10**6
LONG_KEY = b"a" + b".a" * 15_000 + b" = 1\n"
MANY_TABLES = b"".join(b"[t%d%b]\n" % (n, b".a" * 30) for n in range(15_000))
EMPTY_TABLES = b"".join(b"[t%d]\n" % n for n in range(90_000))
MANIFEST = {"version": 1, "plans": ["p.toml"], "bundles": [], "left_out": [], "folders": []}
DOUBLING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40)
)


def export(manifest):
    return zipped([("manifest.json", json.dumps(manifest))], zipfile.ZIP_DEFLATED)


def many_plans():
    file = {"sha256": "0" * 64, "size": 1 << 20, "executable": False}
    names = [f"{n}.toml" for n in range(9)]
    return export(MANIFEST | {"plans": names, "files": [file | {"path": n} for n in names]})


def millions_of_members():
    fields = (b"PK\1\2", 20, 3, 20, 0, 0, 0, 0, 33, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0)
    directory = (struct.pack("<4s4B4HL2L5H2L", *fields) + b"a") * 1_700_000
    return directory + struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 65535, 65535, len(directory), 0, 0)


def bundle(**hooks):
    return zipped(Forged(frozen_run(), **hooks).members.items(), zipfile.ZIP_DEFLATED)


def empty_processes(request):
    request["observed"]["processes"]["model"] = [{}] * 240_000


def ledger_export():
    forged = Forged(frozen_run())
    header = forged.export()[0]
    piece = base64.b64encode(b"x").decode()
    line = {"document": piece, "last": 0} | {f"{n:x}": 0 for n in range(190_000)}
    return header + json.dumps(line, separators=(",", ":")).encode() + b"\n"


CHECK, IMPORT, VERIFY = "check X", "import X -o imported", "verify X --trust trust.toml"
CASES = {
    "a plan's long key": (CHECK, lambda: LONG_KEY, 2, "more than 32 parts"),
    "a plan's many tables": (CHECK, lambda: MANY_TABLES, 2, "more than 100,000 tables"),
    "a plan's many mistakes": (CHECK, lambda: EMPTY_TABLES, 2, "mistakes"),
    "a trust file's long key": ("trust show --trust X", lambda: LONG_KEY, 2, "32 parts"),
    "a site file's long key": ("site render X -o rendered", lambda: LONG_KEY, 2, "32 parts"),
    "a site file's many mistakes": (
        "site render X -o rendered",
        lambda: b"".join(b"k%d = 1\n" % n for n in range(80_000)),
        2,
        "mistakes",
    ),
    "millions of empty entries": (
        IMPORT,
        lambda: export(MANIFEST | {"files": [{}] * 2_000_000}),
        4,
        "values",
    ),
    "as many as may be counted": (
        IMPORT,
        lambda: export(MANIFEST | {"files": [{}] * 299_000}),
        4,
        "files.0.path",
    ),
    "unknown keys in a manifest": (
        IMPORT,
        lambda: export(MANIFEST | {f"{n:x}": 0 for n in range(599_000)}),
        4,
        "faults",
    ),
    "one huge name": (
        IMPORT,
        lambda: export(MANIFEST | {"left_out": ["a" * (20 << 20)]}),
        4,
        "too large",
    ),
    "millions of members": (IMPORT, millions_of_members, 4, "more than fits in memory"),
    "a plan's huge number": (CHECK, lambda: b"seed = 0x" + b"f" * 4000, 2, "500 characters"),
    "many large plans": (IMPORT, many_plans, 4, "plans are larger"),
    "a signed policy's long key": (VERIFY, lambda: bundle(policy_text=LONG_KEY), 4, "32 parts"),
    "a signed list of empty objects": (
        VERIFY,
        lambda: bundle(request=empty_processes),
        4,
        f"{Member.REQUEST}: observed.processes.model.0",
    ),
    "unknown keys in an export": ("audit X --trust trust.toml", ledger_export, 4, "faults"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


def capped(line, folder):
    return subprocess.run(
        [HELDOUT, *line.split()],
        cwd=folder,
        env=os.environ | {"HELDOUT_HOME": str(folder.parent / "home")},
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def beside_a_home(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("limits") / "first").mkdir()
    assert capped("init", folder).returncode == 0
    return folder.parent


@pytest.fixture
def folder(beside_a_home, tmp_path):
    (made := beside_a_home / tmp_path.name).mkdir()
    return made


@pytest.mark.parametrize(("line", "content", "status", "words"), CASES.values(), ids=CASES)
def test_it_is_refused_under_the_cap(folder, line, content, status, words):
    (folder / "X").write_bytes(content())
    (folder / "trust.toml").write_text(tomli_w.dumps(Forged(frozen_run()).trust.model_dump()))
    done = capped(line, folder)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr[-500:]
    assert words in done.stdout + done.stderr
    assert {path.name for path in folder.iterdir()} == {"X", "trust.toml"}


def test_a_repositorys_files_are_reported_as_unread_under_the_cap(folder):
    files = {
        "pyproject.toml": (LONG_KEY, "32 parts"),
        "environment.yml": (DOUBLING.encode(), "more than 250,000 values"),
        "requirements.txt": (b"\n" * (30 << 20), "more than 200,000 lines"),
    }
    (folder / "repository").mkdir()
    for name, (content, _) in files.items():
        (folder / "repository" / name).write_bytes(content)
    done = capped("resolve repository -o resolved", folder)
    assert "Traceback" not in done.stderr
    for _, words in files.values():
        assert words in " ".join((done.stdout + done.stderr).split())
    (folder / "other").mkdir()
    (folder / "other/setup.py").write_bytes(b"1," * (4 << 20))
    done = capped("resolve other -o again", folder)
    assert "setup.py is longer than" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pyproject.toml", b'a = "' + b"\\n" * (4 << 20) + b'"', "quotes and backslashes"),
        ("requirements.txt", b"a" + b">=1," * (2 << 20), "over 65,536 characters"),
        ("setup.cfg", b"[options]\na" + b" " * 200_000 + b"b", "a line of over 8,192"),
    ],
    ids=["escapes", "requirement", "spaces"],
)
def test_one_long_line_in_a_repository_is_reported_under_the_cap(folder, name, content, words):
    (folder / "repository").mkdir()
    (folder / "repository" / name).write_bytes(content)
    done = capped("resolve repository -o resolved", folder)
    assert words in " ".join((done.stdout + done.stderr).split())


def test_a_schemas_deep_pattern_is_refused():
    with pytest.raises(ValueError, match="nested too deeply"):
        validation.checked_schema(json.dumps({"pattern": "(" * 20_000 + ")" * 20_000}))


ASK = """import sys
from heldout_control.client.connection import Connection
from heldout_control.interface import RunStatus
try:
    Connection(sys.argv[1], None, None).ask(list[RunStatus], "GET", "/runs")
except OSError as error:
    print(error)
"""


@pytest.mark.parametrize("entries", [490_000, 20_000_000])
def test_a_services_reply_of_empty_objects_is_refused_under_the_cap(entries):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[" + b"{}," * entries + b"{}]")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        command = [sys.executable, "-c", ASK, f"http://127.0.0.1:{server.server_port}"]
        said = subprocess.check_output(command, preexec_fn=cap, text=True)
    assert "did not answer as this release of heldout does" in said


DOTS = "." * 40


@pytest.mark.parametrize(
    "text",
    [
        f"a = \"{DOTS}\"\nb = '{DOTS}' # {DOTS}",
        f'a = """\n{DOTS}\\"""{DOTS}""""\nb = \'\'\'\n{DOTS}\'\'\'\'',
        f"a = [{', '.join(['0.5'] * 40)}]",
        "a" + ".a" * 31 + " = 0.5",
    ],
)
def test_dots_that_are_not_in_a_long_key_are_read(text):
    assert bounded_toml.loads(text) == tomllib.loads(text)


@pytest.mark.parametrize(
    "text",
    [
        "a" + ".a" * 32 + " = 1",
        "[a" + ' . "=,"' * 32 + "]",
        'x = {b = "#", a' + ".'\"'" * 32 + " = 1}",
        'x = {b = """a"""", a' + ".a" * 32 + ' = "c"}',
        "x = {b = '\\', a" + ".a" * 32 + " = 'c'}",
        'x = {b = "\\\\", a' + ".a" * 32 + ' = "c"}',
    ],
)
def test_quotes_cannot_hide_a_long_key(text):
    assert tomllib.loads(text)
    with pytest.raises(bounded_toml.TooLarge, match="32 parts"):
        bounded_toml.loads(text)


def test_a_long_list_and_deep_nesting_are_refused():
    with pytest.raises(bounded_toml.TooLarge, match="500,000 values"):
        bounded_toml.loads("a = [" + "1," * 500_000 + "]")
    with pytest.raises(bounded_toml.TooLarge, match="nested"):
        bounded_toml.loads("a = " + "[" * 5000)
    with pytest.raises(bounded_yaml.TooLarge, match="nested"):
        bounded_yaml.load("[" * 65 + "]" * 65)
    assert bounded_yaml.load("a: &a [1]\nb: *a") == {"a": [1], "b": [1]}


def test_an_output_with_millions_of_values_fails_its_validation():
    data = b"[" + b"0," * validation.MAX_JSON_VALUES + b"0]"
    assert "more than 3,000,000 values" in validation.fault(data, Expected())
