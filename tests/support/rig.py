"""Drives the `heldout` command as a user does, in the simulator or in a running lab."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
import textwrap
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import tomli_w

import fork_server
from heldout.crypto import dsse
from heldout.encoding import sha256
from heldout_images import images
from heldout_simulate.lab import layout

HELDOUT = fork_server.HELDOUT
# The folders of tests/ whose tests may start a cluster.
LAB_FOLDERS = ("lab", "slurm", "ansible", "machine")
# The tests' data is no secret, and their host may be a laptop.
ANY_HOST = ("--allow", "swap", "--allow", "core-dumps", "--allow", "visible-processes")

# Python for a model: define `reply(body) -> bytes` before it.
SERVE = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = reply(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
http.server.HTTPServer(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
"""
# Python for a harness: use `call` and `score` after it.
CLIENT = """
import http.client, json, os, pathlib, socket
def call(body, path="/predict"):
    link = http.client.HTTPConnection("model")
    link.sock = socket.socket(socket.AF_UNIX)
    link.sock.connect(os.environ["HELDOUT_RELAY_SOCKET"])
    link.request("POST", path, body)
    reply = link.getresponse()
    return reply.status, reply.read()
def score(value):
    pathlib.Path("/out/metrics.json").write_text(json.dumps({"accuracy": value}))
"""
ECHO_MODEL = "def reply(body): return body\n" + SERVE
ECHO_HARNESS = (
    CLIENT + "item = open('/data/items.txt', 'rb').read()\nscore(float(call(item)[1] == item))"
)


def until(ready, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := ready()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def flat(said):
    """What a statement says, with version 2's lists laid out as version 1 has them."""
    if "containers" in said:
        [sealed] = said.pop("sealed")
        said |= {"terms": sealed["terms"], "ciphertext": sealed["ciphertext"]}
        said |= {"data": sealed["extent"], "model": None}
        said |= {part["name"]: part for part in said.pop("containers")}
    if "ciphertexts" in (observed := said.get("observed") or {}):
        observed["ciphertext"] = observed.pop("ciphertexts").get("data")
    return said


def predicate(bundle, member):
    with zipfile.ZipFile(bundle) as archive:
        return flat(json.loads(dsse.split(archive.read(member))[0])["predicate"])


@dataclass
class Ran:
    status: int
    result: dict
    stderr: str
    bundle: Path

    @property
    def ending(self):
        return self.status, self.result["outcome"], self.result["reason"]

    @property
    def record(self):
        return predicate(self.bundle, "record.json")

    @property
    def members(self):
        with zipfile.ZipFile(self.bundle) as archive:
            return set(archive.namelist())


@functools.cache
def _built():
    """A folder for the images that this process has built, since most tests use the same few."""
    return tempfile.TemporaryDirectory(prefix="heldout-test-images-")


def entering(init):
    return ["nsenter", f"--target={init}", "--mount", "--net", "--pid", "--uts"]


class Lab:
    """A running `heldout lab`, which further commands enter."""

    def __init__(self, home, *options):
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            assert test.split("/")[1] in LAB_FOLDERS, f"{test} needs a lab: move it to tests/lab"
        self.home = home
        self.process = subprocess.Popen(
            [HELDOUT, "lab", *options, "--", "sh", "-c", "echo ready; exec cat"],
            env=os.environ | {"HELDOUT_HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.process.stdout.readline() == b"ready\n"
        pid = self.process.pid
        self.init = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1]
        self.enter = entering(self.init)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.__exit__(*error)

    def path(self, name):
        return Path(f"/proc/{self.init}/root{name}")

    def attempt(self, script, node=None, user=None, seconds=60):
        command = [*self.enter, *(["/run/lab/bin/on", node] if node else [])]
        command += ["sudo", "-n", "-u", user] if user else []
        return subprocess.run(
            [*command, "sh", "-ec", script],
            env={"PATH": "/usr/sbin:/usr/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )

    def sh(self, script, node=None, user=None, seconds=60):
        done = self.attempt(script, node, user, seconds)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def restart_slurm(self, change=""):
        """Stop Slurm, run the script `change` in /etc/slurm, and start Slurm with no jobs."""
        stop = "p=$(cat /run/lab/pids/{}.pid); kill $p; while [ -e /proc/$p ]; do sleep 0.02; done"
        for node in layout.NODES:
            self.sh(stop.format(f"slurmd-{node}"), node)
        self.sh(f"{stop.format('slurmctld')}; cd /etc/slurm\n{change}\nslurmctld -c")
        for node in layout.NODES:
            self.sh(f"kill -HUP $(cat /run/lab/pids/{node}.pid)")
        until(lambda: self.sh("sinfo --noheader --format=%T") == "idle")


class Desk:
    """A working folder and a home. With a lab, commands run on its login node."""

    def __init__(self, folder, lab=None):
        self.folder, self.lab = folder, lab
        self.home = lab.home if lab else folder / "home"
        self.trust = self.home / "trust.toml"
        self.level = "centre" if lab else "simulated"
        self._count = 0
        if not lab:
            assert self.heldout("init").returncode == 0

    def _name(self, stem, suffix=""):
        self._count += 1
        return self.folder / f"{stem}-{self._count}{suffix}"

    def start(self, *arguments):
        env = os.environ | {"HELDOUT_HOME": str(self.home)}
        if fork_server.serves(HELDOUT, env):
            return fork_server.Forked(arguments, env, self.folder, self.lab and self.lab.init)
        command = ["env", f"--chdir={self.folder}", HELDOUT, *map(str, arguments)]
        return subprocess.Popen(
            [*(self.lab.enter if self.lab else []), *command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def heldout(self, *arguments):
        return self._ended(self.start(*arguments))

    @staticmethod
    def _ended(process):
        out, errors = process.communicate(timeout=600)
        assert "Traceback" not in errors, errors
        return subprocess.CompletedProcess(process.args, process.returncode, out, errors)

    def image(self, program):
        """A folder, or in the lab a SIF. Without a #! line, `program` is Python."""
        folder = self._name("image")
        folder.mkdir()
        program = textwrap.dedent(program)
        shebang = "" if program.startswith("#!") else "#!/usr/bin/env python3\n"
        (folder / "run").write_text(shebang + program)
        (folder / "run").chmod(0o755)
        if not self.lab:
            return folder
        built = Path(_built().name, f"{sha256(program.encode())}.sif")
        if not built.exists():
            images.build(folder, built)
        return shutil.copy(built, folder.with_suffix(".sif"))

    def seal(self, *options, text="an item"):
        folder, sealed = self._name("data"), self._name("data", ".sealed")
        folder.mkdir()
        (folder / "items.txt").write_text(text)
        done = self.heldout("seal", folder, "-o", sealed, *ANY_HOST, *options)
        assert done.returncode == 0, done.stderr
        return sealed

    def plan(self, model_program=ECHO_MODEL, harness_program=ECHO_HARNESS, sealed=None, **tables):
        """The smallest plan. Each of `tables` is merged into the table of its name."""
        plan = {
            "name": "test",
            "dataset": {"sealed": str(sealed or self.seal())},
            "model": {"image": str(self.image(model_program)), "routes": ["POST /predict"]},
            "harness": {"image": str(self.image(harness_program))},
            "metrics": {"accuracy": {"min": 0, "max": 1, "decimals": 4}},
        }
        for name, table in tables.items():
            plan[name] = plan.get(name, {}) | table if isinstance(table, dict) else table
        path = self._name("plan", ".toml")
        path.write_text(tomli_w.dumps(plan))
        return path

    def run(self, plan, meanwhile=lambda process: None):
        bundle = self._name("bundle", ".zip")
        process = self.start("run", plan, "--bundle", bundle, "--json")
        meanwhile(process)
        done = self._ended(process)
        assert done.stdout, done.stderr
        return Ran(done.returncode, json.loads(done.stdout), done.stderr, bundle)

    def verify(self, bundle):
        done = self.heldout("verify", bundle, "--trust", self.trust, "--json")
        return done.returncode, json.loads(done.stdout)

    def open(self, bundle):
        folder = self._name("opened")
        done = self.heldout("open", bundle, "-o", folder)
        assert done.returncode == 0, done.stderr
        return folder
