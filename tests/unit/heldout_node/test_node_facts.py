"""What the runner and the epilog read from the node: /sys, cgroups, and the site's GPU reset."""

import json

import pytest

from heldout_node.root import gpu_reset
from heldout_node.runner import cgroups, sysfs


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_sys_keeps_the_topology_with_its_links_and_nothing_else(tmp_path):
    host, copy, cpu = tmp_path / "sys", tmp_path / "copy", "devices/system/cpu/cpu0"
    kept = {f"{cpu}/topology/core_id": "3", "devices/system/node/node0/cpulist": "0-7"}
    write(host, kept | {"class/net/eth0/address": "x", f"{cpu}/crash_notes": "x"})
    write(host, {"devices/system/cpu/cpufreq/policy0/cpuinfo_max_freq": "9"})
    write(host, {"devices/system/cpu/cpufreq/policy0/scaling_cur_freq": "x"})
    (host / cpu / "node0").symlink_to("../../node/node0")
    (host / cpu / "cpufreq").symlink_to("../cpufreq/policy0")
    sysfs.View(root=host).write(copy)
    files = {path.read_text() for path in copy.rglob("*") if path.is_file()}
    assert files == {"3", "0-7", "9"}
    assert (copy / cpu / "node0/cpulist").read_text() == "0-7"
    assert (copy / cpu / "cpufreq/cpuinfo_max_freq").read_text() == "9"


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/job/step\n", {"job/memory.max": "512\n", "job/step/memory.max": "max\n"}, 512),
        ("0::/job\n", {"job/memory.max": "max\n", "other/memory.max": "1\n"}, None),
        ("4:memory:/job\n3:cpu:/a\n0::/\n", {"memory/job/memory.limit_in_bytes": "7\n"}, 7),
    ],
)
def test_the_tightest_limit_on_memory_is_found(tmp_path, own, files, limit):
    write(tmp_path, files | {"own": own})
    assert cgroups.memory_limit(tmp_path / "own", tmp_path) == limit


@pytest.mark.parametrize(
    ("own", "name"),
    [("0::/job\n", "job/memory.events"), ("4:memory:/job\n", "memory/job/memory.oom_control")],
)
def test_the_kernels_kills_for_memory_are_counted(tmp_path, own, name):
    write(tmp_path, {"own": own})
    assert cgroups.memory_kills(tmp_path / "own", tmp_path) == 0
    write(tmp_path, {name: "oom_kill_disable 1\noom_kill 2\n"})
    assert cgroups.memory_kills(tmp_path / "own", tmp_path) == 2


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ([], None),
        (["/bin/true"], True),
        (["/bin/false"], False),
        (["/no/such/program"], False),
        ([7], False),
    ],
)
def test_only_a_reset_that_ran_and_succeeded_counts(tmp_path, command, result):
    assert gpu_reset.run(tmp_path) is None
    write(tmp_path, {"node-policy.toml": f"gpu_reset = {json.dumps(command)}"})
    assert gpu_reset.run(tmp_path) is result


@pytest.mark.parametrize("text", ['gpu_reset = ["/bin/sleep", "600"]', "gpu_reset = ["])
def test_a_reset_that_hangs_or_cannot_be_read_has_failed(tmp_path, text):
    write(tmp_path, {"node-policy.toml": text})
    assert gpu_reset.run(tmp_path, seconds=0.05) is False
