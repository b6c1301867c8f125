"""The sandboxes in which a harness runs commands, in the simulator and the lab."""

import pytest

from rig import Desk, predicate
from sandbox_rig import TOOLS, found, sandbox

USES = """
seen = {}
def attempt(work):
    try:
        return work()
    except (OSError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
with Sandbox() as one, Sandbox() as two:
    one.write("deep/a b.bin", bytes(range(256)) * 1000)
    seen["file"] = one.read("deep/a b.bin") == bytes(range(256)) * 1000
    seen["missing"] = attempt(lambda: one.read("nothing"))
    seen["beside"] = sh(two, "ls -A ~ /tmp")
    seen["uids"] = [sh(each, "cat /proc/self/uid_map")[1].split()[1] for each in (one, two)]
    script = 'cat; echo "$A $1 $PWD" >&2; exit 7'
    done = one.run(["sh", "-c", script, "sh", "'$x'"], b"in", "deep", {"A": "$b c"})
    seen["streams"] = [done.status, done.stdout.decode(), done.stderr.decode()]
    seen["unknown"] = one.run(["no-such-program"]).status
    seen["malformed"] = attempt(lambda: one.run(["echo", "a\\0b"]))
    sh(one, "for d in ~ /tmp /var/tmp /dev/shm; do echo x >$d/mark; done")
    sh(one, "sleep 999 & until grep -q '^sleep' /proc/$!/comm; do :; done; sleep 0.05")
    seen["hang"] = sh(one, "(sleep 998 &); sleep 998", seconds=1)
    seen["spared"] = sh(one, "cat /proc/*/cmdline | tr '\\\\0' ' ' | grep -o 'sleep 99[89]'")
    loud = one.run(["head", "-c", "3000000", "/dev/zero"])
    seen["loud"] = [loud.status, len(loud.stdout), loud.cut]
    seen["full"] = sh(one, "cat /dev/zero >/tmp/big")
    seen["emptied"] = sh(one, "wc -c </tmp/big; rm /tmp/big; echo x >/tmp/small")
    two.write("hog.py", "import time; held = b'x' * (200 << 20); time.sleep(999)")
    seen["memory"] = sh(two, "python3 hog.py")
    seen["afterwards"] = sh(two, "true")
with Sandbox() as bombed:
    bombed.write("bomb", "f() { f | f & }; f; while :; do :; done")
    seen["bomb"] = sh(bombed, "bash bomb 2>&-", seconds=1)
with Sandbox() as killed:
    seen["killed"] = sh(killed, "kill -9 -1 1; kill -9 $$")
with Sandbox() as one, Sandbox() as two:
    look = "find ~ /tmp /var/tmp /dev/shm -type f; cat /proc/*/comm | grep -c sleep; true"
    seen["later"] = [sh(one, look), sh(two, look)]
left = Sandbox()
sh(left, "sleep 999 &")
report(**seen)
"""


@pytest.fixture(scope="module", params=["simulated", "in_lab"])
def used(request, tmp_path_factory):
    lab = request.getfixturevalue("lab") if request.param == "in_lab" else None
    desk = Desk(tmp_path_factory.mktemp("desk"), lab)
    limits = {"at_once": 2, "disk": "4M", "memory": "100M", "output_bytes": "1M", "processes": 100}
    ran = desk.run(desk.plan(harness_program=TOOLS + USES, sandbox=sandbox(desk, **limits)))
    return desk, ran, found(desk, ran)


def test_it_runs_commands_and_keeps_files(used):
    seen = used[2]
    assert seen["file"] is True and "No such file" in seen["missing"]
    assert seen["streams"] == [7, "in", "$b c '$x' /home/heldout/deep\n"]
    assert seen["unknown"] == 127 and seen["malformed"].startswith("ValueError: run.1")


def test_each_is_apart_from_those_beside_it_and_before_it(used):
    seen = used[2]
    assert "deep" not in seen["beside"][1] and len(set(seen["uids"])) == 2
    assert seen["later"] == [[0, "0"], [0, "0"]]


def test_a_command_fails_within_its_limits_and_the_run_goes_on(used):
    seen = used[2]
    assert seen["hang"][0] == "time" and seen["spared"] == [0, "sleep 999"]
    assert seen["loud"] == [0, 1 << 20, True]
    assert seen["full"][0] == 1 and "No space left" in seen["full"][1]
    assert seen["emptied"][0] == 0 and 3 << 20 < int(seen["emptied"][1]) <= 4 << 20
    assert (seen["memory"][0], seen["afterwards"][0]) == ("memory", "memory")
    assert seen["bomb"][0] != 0 and seen["killed"][0] == 137


def test_the_first_is_observed_before_the_key_and_named_in_the_verdict(used):
    desk, ran, _ = used
    observed = predicate(ran.bundle, "request.json")["observed"]
    [view] = observed["processes"]["sandbox"]
    targets = {mount["target"]: mount["origin"] for mount in view["mounts"]}
    assert targets["/tmp"] == "sandbox-disk" and not {"/data", "/out"} & set(targets)
    assert view["namespaces"]["net"] == observed["networks"]["sandbox"]["namespace"]
    status, verdict = desk.verify(ran.bundle)
    assert status == 0 and "sandbox" in verdict["programs"]
    assert "at_once 2" in verdict["settings"]["sandbox limits"]
