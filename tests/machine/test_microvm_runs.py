"""Models and lone harnesses in a microVM, in the simulator."""

import json
import os
import secrets
import signal
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w

from heldout_images import machines, microvm
from microvm_rig import check_digits
from rig import CLIENT, ECHO_MODEL, SERVE, until

MICROVM = {"isolation": "microvm"}
# It passes a number on in two ways, and keeps both up after it has answered.
SIGNALLING = """
import fcntl, subprocess
kept = open("/tmp/lock", "w")
def reply(body):
    fcntl.lockf(kept, fcntl.LOCK_EX, 1, int(body))
    subprocess.Popen(["sh", "-c", "sleep 600; :", b"item-" + body])
    return body
"""
# It waits, once the model has answered, until somebody ends the process with this mark.
WAITING = """
import subprocess
item = open("/data/items.txt", "rb").read()
assert call(item)[1] == item
subprocess.run(["python3", "-c", "import time; time.sleep(600)", "{mark}"])
score(1)
"""


def command_lines():
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found[int(path.parent.name)] = path.read_bytes().decode(errors="replace").split("\0")
    return found


def alone(desk, script, microvm=None, **tables):
    """A plan whose harness runs a shell script in a microVM."""
    harness = MICROVM | {"microvm": microvm or {}}
    path = desk.plan(harness_program=f"#!/bin/sh\n{script}", harness=harness, **tables)
    plan = tomllib.loads(path.read_text())
    del plan["model"]
    path.write_text(tomli_w.dumps(plan))
    return path


def test_the_digits_model_scores_the_same(simulated):
    check_digits(simulated)


@pytest.mark.parametrize(("isolation", "leaks"), [("container", True), ("microvm", False)])
def test_locks_and_command_lines_reach_the_node_only_from_a_container(simulated, isolation, leaks):
    item, mark, heard = str(10**12 + secrets.randbelow(10**12)), secrets.token_hex(8), {}

    def helper(_):
        def waiting():
            return [pid for pid, words in command_lines().items() if mark in words]

        until(waiting, 400)
        heard["lock"] = item in Path("/proc/locks").read_text().split()
        heard["command"] = any(f"item-{item}" in words for words in command_lines().values())
        os.kill(waiting()[0], signal.SIGTERM)

    programs = SIGNALLING + SERVE, CLIENT + WAITING.format(mark=mark)
    plan = simulated.plan(*programs, simulated.seal(text=item), model={"isolation": isolation})
    assert simulated.run(plan, helper).ending == (0, "succeeded", None)
    assert heard == {"lock": leaks, "command": leaks}


def test_a_lone_harness_has_its_data_and_variables_and_nothing_of_the_host(simulated):
    script = """set -e
    cp /data/items.txt /out/
    if touch /data/new; then exit 1; fi
    ls /sys/class/net >/out/devices
    cut -d' ' -f3 /proc/mounts >/out/types
    echo "$PYTHONHOME $TZ" >/out/variables
    head -c 3000000 /dev/urandom >/out/large
    cp /out/large /out/copy
    echo '{"accuracy": 1}' >/out/metrics.json
    """
    path = alone(simulated, script)
    plan = tomllib.loads(path.read_text())
    plan["harness"]["env"] = {"PYTHONHOME": "/nowhere"}
    path.write_text(tomli_w.dumps(plan))
    ran = simulated.run(path)
    assert ran.ending == (0, "succeeded", None), ran.result
    out = simulated.open(ran.bundle) / "out"
    assert (out / "items.txt").read_text() == "an item"
    assert (out / "devices").read_text() == "lo\n"
    assert not {"9p", "virtiofs"} & set((out / "types").read_text().split())
    assert (out / "variables").read_text() == "/nowhere UTC\n"
    assert (out / "large").stat().st_size == 3000000
    assert (out / "large").read_bytes() == (out / "copy").read_bytes()


def test_an_offered_model_runs_under_its_sealed_kernel(simulated):
    model = MICROVM | {"image": str(simulated.image(ECHO_MODEL)), "routes": ["POST /predict"]}
    path = simulated.plan()
    plan = tomllib.loads(path.read_text())
    terms = {"harnesses": [plan["harness"]["image"]], "min_level": "simulated"}
    terms |= {"allow": ["swap", "core-dumps"], "require": ["microvm"]}
    offer = {"name": "echo", "model": model, "terms": terms}
    (simulated.folder / "offer.toml").write_text(tomli_w.dumps(offer))
    done = simulated.heldout("offer", "offer.toml", "-o", "echo.offer")
    assert done.returncode == 0, done.stderr
    path.write_text(tomli_w.dumps(plan | {"model": {"offer": "echo.offer"}}))
    ran = simulated.run(path)
    assert ran.ending == (0, "succeeded", None), ran.result
    assert "microvm" in simulated.verify(ran.bundle)[1]["properties"]


def failed(desk, plan):
    ran = desk.run(plan)
    assert (ran.status, ran.result["outcome"]) == (3, "failed")
    assert ran.record["summary"]["wipe"]["clean"]
    return ran


def test_a_guest_that_panics_ends_with_a_reason(simulated):
    ran = failed(simulated, alone(simulated, "echo c >/proc/sysrq-trigger; sleep 600"))
    assert ran.result["reason"] == "harness-crashed"
    [log] = simulated.open(ran.bundle).rglob("harness.log")
    assert "Kernel panic" in log.read_text()


def test_a_guest_that_floods_its_console_ends_within_the_limits(simulated):
    script = "yes >/dev/console & yes"
    ran = failed(simulated, alone(simulated, script, limits={"seconds": 15, "log_bytes": 4096}))
    assert ran.result["reason"] == "harness-timeout"
    [log] = simulated.open(ran.bundle).rglob("harness.log")
    assert 0 < log.stat().st_size <= 4096


def test_a_guest_that_never_boots_gets_no_key(simulated):
    start = (microvm.kernel(None) / "vmlinuz").read_bytes()[: 1 << 16]
    (kernel := simulated.folder / "bzImage").write_bytes(start + b"\xeb\xfe" * (1 << 16))
    ran = failed(simulated, alone(simulated, "true", {"kernel": str(kernel), "boot_seconds": 5}))
    assert ran.result["reason"] == "microvm-failed"
    assert "release.json" not in ran.members, json.dumps(ran.result)


def test_a_plan_chooses_another_kernel(simulated):
    stock = machines.kernel()
    script = """uname -r >/out/kernel; echo '{"accuracy": 1}' >/out/metrics.json"""
    ran = simulated.run(alone(simulated, script, {"kernel": str(stock.image.parents[1])}))
    assert ran.ending == (0, "succeeded", None), ran.result
    assert (simulated.open(ran.bundle) / "out/kernel").read_text() == f"{stock.modules.name}\n"
    assert "own-kernel" in [
        caution["id"] for caution in simulated.verify(ran.bundle)[1]["cautions"]
    ]
