"""What version 2 adds to a node's signed evidence: GPUs, cgroups, mounts and the GPUs' reset."""

import pytest

from forge import OTHER, Forged, frozen_run, seen, with_gpus
from heldout.encoding import sha256
from heldout.errors import ReasonError
from heldout.verdict.conditions import Case, check_all
from heldout.verdict.result import check_run
from heldout.verdict.verifier import first_failed


def verdict(version=2, **hooks):
    return Forged(frozen_run(version), **hooks).verdict()


def fault(version=2, **hooks):
    failed = first_failed(verdict(version, **hooks).checks)
    return failed and f"{failed.id}: {failed.detail}"


def mounts(change, role="model"):
    return seen({f"processes.{role}.0.mounts": change})


def adding(target, source=None, origin="host", type="ext4", writable=False, role="model"):
    added = {"target": target, "source": source or target, "origin": origin, "type": type}
    return mounts(lambda found: [*found, added | {"writable": writable}], role)


def without(target):
    return mounts(lambda found: [mount for mount in found if mount["target"] != target])


def test_the_verdict_gives_count_model_and_driver():
    found = verdict(**with_gpus(count=2))
    assert found.settings["GPUs observed"] == "2 x NVIDIA H100, driver 570.86.15"
    assert [gpu["device"] for gpu in found.gpus] == ["/dev/nvidia0", "/dev/nvidia1"]
    assert "GPUs observed" not in verdict().settings


def test_a_released_node_gave_all_of_its_gpus_and_named_none():
    found = verdict(1, **with_gpus(count=2) | {"plan": {"resources.gpus": 1}})
    assert found.verified and "records no model or driver" in found.settings["GPUs observed"]


def test_a_released_run_that_fell_back_on_the_cpu_says_so_and_would_get_no_key_today():
    forged = Forged(frozen_run(1), plan={"resources.gpus": 1})
    found = forged.verdict()
    assert found.verified and [caution.id for caution in found.cautions] == ["gpus-missing"]
    assert found.settings["GPUs observed"] == "fewer than the plan asked for"
    digests = {name: sha256(data) for name, data in forged.members.items()}
    checked = check_run(forged.members, digests, forged.trust)[1]
    with pytest.raises(ReasonError, match="has no GPU device"):
        check_all(Case.of(checked, checked.record.body.job, 1, 0))
    assert "the plan asks for 1 GPU" in fault(2, plan={"resources.gpus": 1})


@pytest.mark.parametrize(
    ("words", "then"),
    [
        ("0 were observed", seen({"gpus": []})),
        ("1 were observed", seen({"gpus": lambda gpus: gpus * 2})),
        ("the model has no GPU device", without("/dev/nvidia0")),
        ("the model has /dev/nvidia0, /dev/nvidia1", adding("/dev/nvidia1", "/nvidia1")),
        ("lacks /dev/nvidia-uvm", without("/dev/nvidia-uvm")),
        ("lacks the driver's libcuda.so.1", without("/.singularity.d/libs/libcuda.so.1")),
        ("lacks /dev/kfd", seen({"gpus.0.vendor": "amd"})),
    ],
)
def test_other_gpus_than_the_plans_are_refused(words, then):
    found = fault(**with_gpus(then))
    assert found.startswith("gpus:") and words in found


VULKAN = "/usr/share/vulkan/icd.d/nvidia_icd.json"


@pytest.mark.parametrize(
    ("admitted", "then"),
    [
        (True, adding(VULKAN)),
        (True, adding("/usr/bin/rocm-smi", "/opt/rocm/bin/rocm-smi")),
        (False, adding(VULKAN, writable=True)),
        (False, adding(VULKAN, "/scratch")),
        (False, adding(VULKAN, role="harness")),
        (False, adding("/usr/share/vulkan/icd.d")),
        (False, adding("/dev/nvidia-caps", "/nvidia-caps")),
        (False, adding("/dev/dri", "/dri")),
        (False, adding("/dev/amd/renderD128", "/sda")),
    ],
)
def test_only_the_drivers_own_files_are_admitted(admitted, then):
    found = fault(**with_gpus(then))
    assert found is None if admitted else "has a mount that the plan lacks" in found


@pytest.mark.parametrize(
    ("words", "hooks"),
    [
        ("cgroup was not observed", seen({"cgroups": None})),
        ("the runner has left the job's cgroup", seen({"cgroups.runner": OTHER})),
        ("the harness has left the job's cgroup", seen({"processes.harness.0.cgroup": OTHER})),
        ("the model has left the job's cgroup", seen({"processes.model.0.cgroup": None})),
        ("lacks its /sys", without("/sys")),
        ("lacks its /etc/hosts", without("/etc/hosts")),
        ("at /sys", adding("/sys", "/model/sys", "node-memory", writable=True)),
        ("at /mnt", adding("/mnt", "/", "private", "fuse.squashfuse_ll")),
        ("at /usr", adding("/usr", origin="private", type="fuse.squashfuse_ll", writable=True)),
        ("at /usr", adding("/usr", type="squashfs")),
    ],
)
def test_a_container_out_of_its_place_is_refused(words, hooks):
    found = fault(**hooks)
    assert found.startswith("containers:") and words in found


@pytest.mark.parametrize(("reset", "reason"), [(True, None), (False, "wipe-failed")])
def test_a_run_succeeds_only_if_the_gpus_reset_did(reset, reason):
    found = verdict(receipt={"gpus_reset": reset})
    assert (found.verified, found.reason) == (True, reason)
    [receipt] = [check.detail for check in found.checks if "reset the GPUs" in check.detail]
    assert ("could NOT" in receipt) != reset


@pytest.mark.parametrize("percent", [0, 88])
def test_overwritten_free_memory_is_shown_and_gives_no_property(percent):
    found = verdict(receipt={"free_memory_overwritten": percent})
    [receipt] = [check.detail for check in found.checks if check.id == "wipe-receipt"]
    assert (found.verified, found.reason, list(found.properties)) == (True, None, [])
    assert f"overwrote {percent}% of its free memory" in receipt


def test_a_run_of_version_1_has_no_receipt_that_its_readers_would_refuse():
    assert verdict(2, versions={"receipt": 1}).verified
    assert "of version 2, and its plan is of version 1" in fault(1, versions={"receipt": 2})
