"""Runs that ask for GPUs, with real Slurm and Apptainer, and imitated devices and drivers."""

import json
from contextlib import contextmanager

import pytest

import gpu_rig
from gpu_rig import ADDRESSES, BRIDGES, DRIVER, GROUP, on_nodes
from no_key_rig import Bench, assert_ended
from rig import CLIENT, SERVE, Lab, predicate, until
from sandbox_rig import SERVICE_CLIENT, service

LOOK = """
import glob, json, os
def opens(path):
    try:
        with open(path, "r+b", buffering=0) as file:
            return len(file.read(1))  # 0 for the first GPU, and 1 for the second
    except OSError as error:
        return error.strerror
def look():
    devices = glob.glob("/dev/nvidia*") + glob.glob("/dev/kfd") + glob.glob("/dev/dri/*")
    nccl = "/sys/class/pci_bus/0000:3b/../../0000:3b:00.0/class"
    named = ["/sys/module/nvidia/initstate", nccl, "/sys/class/kfd/kfd/topology/nodes/1/properties"]
    return {
        "devices": {path: opens(path) for path in devices},
        "variables": {name: value for name, value in os.environ.items() if "VISIBLE" in name},
        "pci": sorted(map(os.path.basename, glob.glob("/sys/bus/pci/devices/*"))),
        "sys": [open(path).read().split()[0] for path in named if os.path.exists(path)],
        "hidden": glob.glob("/sys/class/net") + glob.glob("/sys/bus/pci/devices/*/config"),
        "driver": glob.glob("/.singularity.d/libs/libcuda*") + glob.glob("/usr/share/nvidia/*"),
    }
"""
MODEL = LOOK + "def reply(body): return json.dumps(look()).encode()\n" + SERVE
HARNESS = LOOK + CLIENT
HARNESS += "json.dump([json.loads(call(b'x')[1]), look()], open('/out/seen', 'w'))\nscore(1)"
NOTHING = {"devices": {}, "variables": {}, "pci": [], "sys": [], "hidden": [], "driver": []}
CONTROL = dict.fromkeys(("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"), 0)


class Site(Bench):
    def asking_for(self, gpus):
        return self.run(self.plan(MODEL, HARNESS, resources={"gpus": gpus}))

    def seen_with(self, gpus):
        """The run, and what its model saw. The harness must have seen nothing of a GPU."""
        ran = self.asking_for(gpus)
        assert ran.ending == (0, "succeeded", None), ran.stderr
        model, harness = json.loads((self.open(ran.bundle) / "out/seen").read_text())
        assert harness == NOTHING
        return ran, model

    def assert_refused(self, gpus, words):
        ran = self.asking_for(gpus)
        assert_ended(self, ran, "refused", "sandbox-mismatch")
        assert words in " ".join(ran.stderr.split())

    @contextmanager
    def nodes_changed(self, change, undo):
        on_nodes(self.lab, change)
        try:
            yield
        finally:
            on_nodes(self.lab, undo)


def start_site(folder, vendor):
    with Lab(folder / "home") as lab:
        gpu_rig.tell_slurm(lab)
        gpu_rig.imitate(lab, vendor)
        yield Site(folder, lab)


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    yield from start_site(tmp_path_factory.mktemp("nvidia"), "nvidia")


@pytest.fixture
def amd(tmp_path):
    yield from start_site(tmp_path, "amd")


def test_the_model_gets_one_of_two_gpus_and_the_verdict_names_it(nvidia):
    ran, seen = nvidia.seen_with(1)
    assert seen["devices"] == CONTROL | {"/dev/nvidia0": 0}
    assert seen["variables"] == {"CUDA_VISIBLE_DEVICES": "0"}
    assert (seen["pci"], seen["hidden"]) == ([BRIDGES[0], ADDRESSES[0]], [])
    assert seen["sys"] == ["live", "0x030200"]
    assert seen["driver"] == ["/.singularity.d/libs/libcuda.so.1", "/usr/share/nvidia/nvoptix.bin"]
    status, verdict = nvidia.verify(ran.bundle)
    gpu = {"vendor": "nvidia", "model": gpu_rig.NVIDIA_MODEL, "driver": DRIVER}
    assert (status, verdict["gpus"]) == (0, [gpu | {"device": "/dev/nvidia0"}])
    said = nvidia.heldout("verify", ran.bundle, "--trust", nvidia.trust).stdout
    assert f"GPUs observed: 1 x {gpu_rig.NVIDIA_MODEL}, driver {DRIVER}" in said


def test_a_service_gets_its_share_and_the_model_the_rest(nvidia):
    harness = SERVICE_CLIENT + HARNESS.replace(
        "look()], open", "json.loads(ask('J', b'x')[1])], open"
    )
    tables = {"resources": {"gpus": 2}, "services": {"j": service(nvidia, MODEL, gpus=1)}}
    ran = nvidia.run(nvidia.plan(MODEL, harness, **tables))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    model, judge = json.loads((nvidia.open(ran.bundle) / "out/seen").read_text())
    assert model["devices"] == CONTROL | {"/dev/nvidia0": 0}
    assert judge["devices"] == CONTROL | {"/dev/nvidia1": 1}
    assert judge["pci"] == [BRIDGES[1], ADDRESSES[1]]


def test_device_files_of_mode_0660_need_the_runners_account_in_their_group(nvidia):
    closed = f"chgrp {GROUP} /dev/nvidia[01]; chmod 660 /dev/nvidia[01]"
    with nvidia.nodes_changed(closed, "chmod 666 /dev/nvidia[01]"):
        nvidia.assert_refused(2, "/dev/nvidia0 cannot be opened (Permission denied")
        nvidia.lab.sh(f"echo gpu:x:{GROUP}:heldout-run >>/etc/group")
        _, seen = nvidia.seen_with(2)
    assert seen["devices"] == CONTROL | {"/dev/nvidia0": 0, "/dev/nvidia1": 1}
    assert seen["variables"] == {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("gpus", "change", "undo", "words"),
    [
        (1, "mount -t tmpfs none /proc/driver", "umount /proc/driver", "no NVIDIA or AMD driver"),
        (2, "mv /dev/nvidia1 /dev/off", "mv /dev/off /dev/nvidia1", "1 of the node's 2 can be"),
        (
            1,
            "umount /etc/ld.so.cache",
            "mount --bind /run/imitated/ld.so.cache /etc/ld.so.cache",
            "the model lacks the driver's libcuda.so.1",
        ),
    ],
)
def test_a_run_that_lacks_a_gpu_gets_no_key(nvidia, gpus, change, undo, words):
    with nvidia.nodes_changed(change, undo):
        nvidia.assert_refused(gpus, words)


def test_version_1_gets_its_gpu_and_without_one_no_key(nvidia):
    nvidia.edit_site(lambda site: site.update(plan_versions=[1]))
    try:
        assert nvidia.seen_with(1)[1]["devices"] == CONTROL | {"/dev/nvidia0": 0}
        with nvidia.nodes_changed("mount -t tmpfs none /proc/driver", "umount /proc/driver"):
            nvidia.assert_refused(1, "no NVIDIA or AMD driver")
    finally:
        nvidia.edit_site(lambda site: site.update(plan_versions=[1, 2]))


def test_amd_gpus_go_through_rocm(amd):
    on_nodes(amd.lab, "chmod 0 /dev/dri/renderD128")  # as when a cgroup keeps it for another job
    ran, seen = amd.seen_with(1)
    assert seen["devices"] == {"/dev/kfd": 0, "/dev/dri/renderD129": 1}
    assert seen["variables"] == {"ROCR_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0"}
    assert (seen["pci"], seen["sys"]) == ([BRIDGES[1], ADDRESSES[1]], ["simd_count"])
    [gpu] = amd.verify(ran.bundle)[1]["gpus"]
    assert (gpu["vendor"], gpu["model"], gpu["driver"]) == ("amd", gpu_rig.AMD_MODEL, "6.8.5")


def test_the_receipt_records_the_reset_and_a_failed_one_drains_the_node(nvidia):
    def reset_with(script, gpus=1):
        command = json.dumps(["/bin/sh", "-c", script])
        write = (
            f"umask 022; echo 'version = 1\ngpu_reset = {command}' >/etc/heldout/node-policy.toml"
        )
        on_nodes(nvidia.lab, write)
        ran = nvidia.asking_for(gpus)
        return ran, predicate(ran.bundle, "receipt.json").get("gpus_reset")

    ran, reset = reset_with("exit 1", gpus=0)
    assert (ran.status, reset) == (0, None)
    ran, reset = reset_with("touch /run/lab/was-reset")
    assert (ran.status, reset, nvidia.lab.path("/run/lab/was-reset").exists()) == (0, True, True)
    ran, reset = reset_with("exit 1")
    assert_ended(nvidia, ran, "failed", "wipe-failed", keys=1)
    assert reset is False and "did not reset the GPUs" in " ".join(ran.stderr.split())
    drained = f"sinfo --noheader --nodes={ran.record['job']['node']} --format=%T"
    until(lambda: "drain" in nvidia.lab.sh(drained))
    again = f"SLURM_JOB_ID={ran.record['job']['id']} /usr/local/lib/heldout/bin/node epilog"
    assert nvidia.lab.attempt(again, ran.record["job"]["node"]).returncode, "it forgot the GPUs"
