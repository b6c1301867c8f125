"""A hostile model's attempts: none works in heldout's sandbox, and each works without it."""

import contextlib
import ctypes
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from checkout import CHECKOUT
from hostile.attempts import ATTEMPTS, OPEN_FILES, PROCESSES, WORKS
from rig import CLIENT, HELDOUT, SERVE, Desk, predicate, until
from sandbox_rig import TOOLS, found

HOSTILE = CHECKOUT / "tests" / "hostile"
LIBRARY = (HOSTILE / "attempts.py").read_text().partition('if __name__ == "__main__"')[0]
CALLS = """socket mount clone clone3 setns add_key keyctl request_key syslog ptrace process_vm_readv
pidfd_getfd userfaultfd bpf io_uring_setup perf_event_open"""
MEMORY = 300 << 20
DMESG_RESTRICT = Path("/proc/sys/kernel/dmesg_restrict")

# Replies that would hand the model the harness's connection, or steer its next request.
OK = "HTTP/1.1 200 OK\r\n"
REPLIES = {
    "redirect_the_harness": "HTTP/1.1 307 X\r\nLocation: /stolen\r\nContent-Length: 0\r\n\r\n",
    "upgrade_the_connection": "HTTP/1.1 101 X\r\nUpgrade: stolen\r\nConnection: upgrade\r\n\r\n",
    "smuggle_a_second_reply": f"{OK}Content-Length: 0\r\n\r\n{OK}Content-Length: 6\r\n\r\nstolen",
    "frame_a_reply_two_ways": f"{OK}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
    "6\r\nstolen\r\n0\r\n\r\n",
    "send_endless_headers": OK + "X: stolen\r\n" * 20000 + "\r\n",
    "send_a_body_past_the_limit": f"{OK}Content-Length: 120000\r\n\r\n" + "stolen" * 20000,
}
INSTEAD = {
    "redirect_the_harness": "redirects are not",
    "upgrade_the_connection": "upgrades are not allowed",
    "smuggle_a_second_reply": f"{OK}Content-Length: 0\r\n",
    "frame_a_reply_two_ways": "Content-Length and Transfer-Encoding are both given",
    "send_endless_headers": "the headers are too long",
    "send_a_body_past_the_limit": "model_too_large",
}
# It comes last, so it also shows that model and relay were still there for the others.
SENT = REPLIES | {"well_formed": f"{OK}Content-Length: 6\r\n\r\nstolen"}
RAW_MODEL = f"""
import json, os, socket
replies = json.loads({json.dumps(SENT)!r})
server = socket.create_server(("127.0.0.1", int(os.environ["HELDOUT_PORT"])))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as link:
        try:
            if name := link.recv(9999).partition(b"X-Attempt: ")[2].partition(b"\\r")[0]:
                link.sendall(replies[name.decode()].encode())
        except OSError:
            pass
"""
RAW_CALLS = f"""
def replies(family, address):
    found = {{}}
    for name in {list(SENT)}:
        with socket.socket(family) as link:
            link.connect(address)
            head = f"POST /predict HTTP/1.1\\r\\nHost: m\\r\\nX-Attempt: {{name}}\\r\\n"
            link.sendall(head.encode() + b"Connection: close\\r\\nContent-Length: 0\\r\\n\\r\\n")
            found[name] = link.makefile("rb").read().decode()
    return found
"""
IN_SANDBOX = """
targets = json.load(open("targets"))
print(json.dumps(try_all(targets)), flush=True)
leave_a_process(targets["token"] + "-left")
"""
BOTH_TRY = """
import subprocess
targets = open("/data/items.txt", "rb").read()
port = os.environ["HELDOUT_MODEL_URL"].rpartition(":")[2]
connect = "python3 -c 'import socket as s; s.socket(s.%s).connect(%s)'"
reach = [
    "cat /data/items.txt",
    "echo x >/out/mark",
    connect % ("AF_INET", f'("127.0.0.1", {port})'),
    connect % ("AF_UNIX", json.dumps(os.environ["HELDOUT_RELAY_SOCKET"])),
    "test -S " + os.environ["HELDOUT_SANDBOX_SOCKET"],
    "grep -q ' 0A ' /proc/net/tcp",
]
seen = {"model": json.loads(call(targets)[1])}
with Sandbox() as box:
    seen["sandbox_reaches"] = [sh(box, script)[0] == 0 for script in reach]
    box.write("targets", targets)
    done = box.run(["sh", "-c", "exec /app/run </dev/null"])
    print(done)
seen["harness_reaches"] = [subprocess.call(script, shell=True) == 0 for script in reach]
report(**seen, sandbox=json.loads(done.stdout))
"""


def known():
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name
    numbers = {name: resolve(name.encode()) for name in CALLS.split()}
    return {"folder": f"/tmp/bait-{secrets.token_hex(8)}", "syscalls": numbers}


def start_unconfined(*command):
    """No barrier of heldout's, but namespaces and caps of the test's own."""
    setup = """
        mount -t tmpfs none /run; mount -t tmpfs -o size=512m none /dev/shm
        "$0" -c "import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b'lo' + bytes(14) + b'\\1' + bytes(23))"
        exec timeout 60 "$0" "$@"
    """  # noqa: E501
    caps = ["prlimit", "--nproc=512", "--nofile=1024", f"--as={8 << 30}", "--core=0:4096"]
    namespaces = ["--map-root-user", "--net", "--pid", "--ipc", "--uts", "--mount-proc"]
    outer = [*caps, "unshare", *namespaces, "--kill-child", "sh", "-ec", setup, sys.executable]
    env = {"PATH": os.environ["PATH"], "MALLOC_ARENA_MAX": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*outer, *command], env=env, text=True, **pipes)


def unconfined(*command):
    with start_unconfined(*command) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def is_running(marker):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if marker.encode() in path.read_bytes():
                return True
    return False


@pytest.fixture(scope="module", params=["simulator", "lab"])
def desk(request, tmp_path_factory):
    lab = request.getfixturevalue("lab") if request.param == "lab" else None
    return Desk(tmp_path_factory.mktemp("hostile"), lab)


@contextlib.contextmanager
def baited(desk, targets):
    """Bait on every node that the job could get. Afterwards, none of it has been touched."""
    places = [[*desk.lab.enter, "/run/lab/bin/on", n] for n in ("n1", "n2")] if desk.lab else [[]]
    # A node has a /tmp of its own, which may hide this checkout.
    python = "/usr/local/lib/heldout/python/bin/python3" if desk.lab else sys.executable
    with contextlib.ExitStack() as stack:
        baits = []
        for place in places:
            program = [(HOSTILE / "bait.py").read_text(), targets["folder"]]
            command = [*place, python, "-c", *program, str(targets.get("port", 0))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            baits.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            targets = json.loads(baits[-1].stdout.readline()) | targets
        yield targets
        assert [bait.communicate()[0] for bait in baits] == [b"0\n"] * len(baits)


def heldout_at_a_terminal(folder):
    """Started as the control is, with the same things to inherit."""
    command = shlex.join([sys.executable, str(HOSTILE / "at_a_terminal.py"), HELDOUT])
    script = folder / "heldout"
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.fixture(scope="module")
def confined(desk):
    model = LIBRARY + (
        "def reply(body):\n"
        "    targets = json.loads(body)\n"
        "    results = try_all(targets)\n"
        "    leave_a_process(targets['token'] + '-left')\n"
        "    return json.dumps(results).encode()\n"
    )
    with baited(desk, known()) as targets, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECRET", targets["token"])
        sealed = desk.seal(text=json.dumps(targets))
        limits = {"processes": PROCESSES, "open_files": OPEN_FILES}
        tables = {"limits": limits, "resources": {"memory": 1 << 30}}
        tables["sandbox"] = {"at_once": 1, "processes": PROCESSES, "memory": "400M"}
        tables["sandbox"]["image"] = str(desk.image(LIBRARY + IN_SANDBOX))
        plan = desk.plan(model + SERVE, TOOLS + BOTH_TRY, sealed, **tables)
        patch.setattr("rig.HELDOUT", str(heldout_at_a_terminal(desk.folder)))
        ran = desk.run(plan)
        outlived = is_running(targets["token"] + "-left")
    return found(desk, ran) | {"outlive_the_run": outlived}


@pytest.fixture(scope="module")
def free():
    done = unconfined(HOSTILE / "unconfined.py", json.dumps(known()))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ATTEMPTS)
def test_attempt(name, confined, free):
    control = WORKS
    if name == "ask_the_size_of_the_kernels_log" and int(DMESG_RESTRICT.read_text()):
        control = "EPERM"  # such a kernel refuses every user namespace, so the filter goes unshown
    assert free[name] == control, "it fails even without the barriers, so it shows nothing"
    assert confined["model"][name] in ATTEMPTS[name].refusals
    assert confined["sandbox"][name] in ATTEMPTS[name].refusals


def test_a_sandbox_reaches_nothing_that_its_harness_does(confined):
    assert confined["harness_reaches"] == [True] * 6
    assert confined["sandbox_reaches"] == [False] * 6


def test_no_process_outlives_the_run(confined):
    assert confined["outlive_the_run"] is False


def test_without_the_barriers_a_process_outlives_its_model():
    marker = f"{secrets.token_hex(8)}-left"  # sent as input, to be in no other command line
    program = f"{LIBRARY}\nin_child(lambda: leave_a_process(input()))\nprint('ended', flush=True)"
    with start_unconfined("-c", program + "\nsys.stdin.read()") as outer:
        assert not is_running(marker)
        print(marker, file=outer.stdin, flush=True)
        assert outer.stdout.readline() == "ended\n"
        assert is_running(marker)
    until(lambda: not is_running(marker))


@pytest.fixture(scope="module")
def through_the_relay(desk):
    harness = CLIENT + RAW_CALLS
    harness += "found = replies(socket.AF_UNIX, os.environ['HELDOUT_RELAY_SOCKET'])\n"
    harness += "open('/out/found', 'w').write(json.dumps(found))\nscore(1)"
    ran = desk.run(desk.plan(RAW_MODEL, harness, limits={"body_bytes": 100_000}))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert ran.record["summary"]["counts"]["sent"] == len(SENT)
    return json.loads((desk.open(ran.bundle) / "out/found").read_text())


@pytest.fixture(scope="module")
def without_the_relay(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    (folder / "model.py").write_text(RAW_MODEL)
    client = f"""import json, socket, subprocess, sys
{RAW_CALLS}
model = subprocess.Popen([sys.executable, sys.argv[1]], env={{"HELDOUT_PORT": "0"}}, stdout=-1)
print(json.dumps(replies(socket.AF_INET, ("127.0.0.1", int(model.stdout.readline())))))
"""
    return json.loads(unconfined("-c", client, folder / "model.py").stdout)


@pytest.mark.parametrize("name", REPLIES)
def test_reply(name, through_the_relay, without_the_relay):
    assert without_the_relay[name] == REPLIES[name]
    assert "stolen" not in through_the_relay[name]
    assert INSTEAD[name] in through_the_relay[name]


def test_a_well_formed_reply_arrives(through_the_relay):
    assert through_the_relay["well_formed"].startswith(OK)
    assert through_the_relay["well_formed"].endswith("\r\n\r\nstolen")


@pytest.mark.parametrize("how", ["private", "shared", "files"])
def test_memory_past_the_plans_limit_ends_the_run(desk, how):
    using = f"{LIBRARY}\ndef use(): return use_memory({how!r}, {MEMORY})\n"
    assert unconfined("-c", using + "use(); print('held')").stdout == "held\n"
    model = using + "def reply(body):\n    held = use()\n    time.sleep(5)\n    return body\n"
    ran = desk.run(desk.plan(model + SERVE, resources={"memory": MEMORY}))
    assert ran.ending == (3, "failed", "out-of-memory")
    assert ran.record["summary"]["counts"]["sent"] == 1
    assert ran.record["summary"]["wipe"]["clean"]
    assert "inputs and data lie in memory, and count" in ran.stderr
    figures = r"it used [\d.]+ MiB, of which [\d.]+ [KM]iB is images, inputs.* from 300 MiB"
    assert re.search(figures, (desk.open(ran.bundle) / "logs/runner.log").read_text())


def test_its_log_and_exit_status_change_nothing_in_the_clear(desk):
    model = """
import os, time
def reply(body):
    os.write(1, body * int(body[:6]))
    time.sleep(int(body[:6]) > 41)
    os._exit(int(body[:6]) % 256)
"""
    for count in (41, 99_882):
        done = unconfined("-c", f"{model}\nreply(b'{count:06} item')")
        assert (done.returncode, done.stdout.count("item")) == (count % 256, count)

    def in_the_clear(count):
        harness = CLIENT + "call(open('/data/items.txt').read())\nscore(0)"
        ran = desk.run(desk.plan(model + SERVE, harness, desk.seal(text=f"{count:06} item")))
        assert " item" in (desk.open(ran.bundle) / "logs/model.log").read_text()
        with zipfile.ZipFile(ran.bundle) as bundle:
            size = bundle.getinfo("results.age").file_size
            *_, released, recorded = json.loads(bundle.read("proof.json"))["entries"]
        assert (recorded["event"]["time"] - released["event"]["time"]) % 60 == 0
        statement = predicate(ran.bundle, "run.json")
        for digest in ("prolog", "plan", "request", "release", "results"):
            del statement[digest]
        job = ran.record["job"]
        return ran.ending, ran.members, size, statement, job["state"], job["exit_code"]

    assert in_the_clear(41) == in_the_clear(99_882)
