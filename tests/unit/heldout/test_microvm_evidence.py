"""The property `microvm`, on forged evidence, and what plans and sites may say of microVMs."""

from types import SimpleNamespace

import pytest

from forge import OTHER, Forged, frozen_run, seen
from further_forge import GUEST, in_microvm
from heldout import comparison
from heldout.config import config_files, planfile
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats import observed as formats
from heldout.formats.exchange import DATA_KEY
from heldout.formats.plan import Plan, Resources, Terms
from heldout.formats.record import Member
from heldout.statements import unverified
from heldout.verdict import cautions, programs, properties, result
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import first_failed
from heldout_app.centre.site_check import microvm as site_check
from heldout_app.centre.site_check.findings import Facts
from heldout_app.evaluator import memory_fit, pin_microvm
from heldout_app.progress import silent
from heldout_images import microvm as images
from heldout_node.node_policy import NodePolicy
from heldout_node.runner.memory import Memory
from heldout_node.runner.microvm import Host
from heldout_node.settings import Accounts

REQUIRED = {"terms": {"require": ["microvm"]}, "versions": {"terms": 2}}
KVM = {"origin": "host", "type": "devtmpfs", "source": "/kvm", "target": "/dev/kvm"}


def forged(**hooks):
    return Forged(frozen_run(2), **hooks)


def plan_of(run):
    return unverified(Plan, run.members[Member.PLAN])


def mounting(mount):
    def add(observed):
        for view in observed["processes"]["model"]:
            view["mounts"].append(mount | {"writable": True})

    return add


def test_the_property_needs_an_observed_guest():
    verdict = forged(**in_microvm(**REQUIRED)).verdict(Demands(properties=["microvm"]))
    assert (verdict.verified, verdict.properties, verdict.cautions) == (True, ["microvm"], [])
    assert "QEMU emulated it" in str(verdict.not_established)
    assert first_failed(forged(**REQUIRED).verdict().checks).id == "properties"
    demanded = forged().verdict(Demands(properties=["microvm"]))
    assert first_failed(demanded.checks).id == "required-microvm"


@pytest.mark.parametrize(
    ("hooks", "check", "words"),
    [
        (in_microvm(observe={"microvm": None}), "containers", "not observed in a microVM"),
        (in_microvm(observe={"microvm.kernel": OTHER}), "containers", "another kernel"),
        (in_microvm(observe={"microvm.devices": ["e1000"]}), "containers", "device e1000"),
        (in_microvm(observe={"microvm.restored": True}), "containers", "from a snapshot"),
        (in_microvm(observe={"copies.model.kernel": None}), "images", "kernel"),
        (in_microvm(observe=mounting(KVM | {"source": "/sda"})), "containers", "/dev/kvm"),
        (in_microvm(plan={"resources.gpus": 1}), "plan-rules", "cannot have GPUs"),
        (seen({"microvm": GUEST}), "containers", "a microVM that the plan lacks"),
        (seen(mounting(KVM)), "containers", "/dev/kvm"),
    ],
)
def test_a_guest_that_is_not_the_plans_is_refused(hooks, check, words):
    failed = first_failed(forged(**hooks).verdict().checks)
    assert (failed.id, words in failed.detail) == (check, True), failed


def test_the_verdict_says_whether_it_was_kvm_and_whose_kernel():
    def observe(observed):
        mounting(KVM)(observed)
        observed["microvm"] |= {"accelerator": "kvm", "site_kernel": OTHER}

    verdict = forged(**in_microvm(observe=observe)).verdict()
    assert "under KVM" in verdict.settings["microVM observed"]
    assert "QEMU emulated it" not in str(verdict.not_established)
    assert [caution.id for caution in verdict.cautions] == ["own-kernel"]


def test_the_kernel_is_part_of_the_model_and_a_layer_of_its_own():
    changes = {"copies.model.manifests.kernel": OTHER, "microvm.kernel": OTHER}
    runs = [
        forged(**h) for h in ({}, in_microvm(), in_microvm({"kernel.manifest": OTHER}, changes))
    ]
    assert len({programs.of(plan_of(run))["model"].digest for run in runs}) == 3

    def flat(run):
        digests = {name: sha256(data) for name, data in run.members.items()}
        return [
            comparison.flatten(plan_of(run), result.check_run(run.members, digests, run.trust)[1])
        ]

    plain, first, second = map(flat, runs)
    assert "kernel" not in comparison.differing_by_layer(plain, plain)
    assert comparison.differing_by_layer(plain, first)["kernel"] == ["guest's kernel"]
    differences = comparison.differing_by_layer(first, second)
    assert {layer for layer, names in differences.items() if names} == {"kernel"}


SERVED = {"image": "m", "routes": ["POST /predict"]}
MICROVM = {"isolation": "microvm"}


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"model": SERVED | MICROVM, "resources": {"gpus": 1}}, "cannot have GPUs, since"),
        ({"harness": {"image": "h"} | MICROVM}, "only the model, or a harness that runs alone"),
        ({"services": {"judge": SERVED | MICROVM}}, "only the model"),
        ({"model": SERVED | {"microvm": {"memory": "1G"}}}, 'needs isolation = "microvm"'),
        ({"model": SERVED | MICROVM | {"microvm": {"memory": 512}}}, "microvm.memory"),
    ],
)
def test_a_plan_file_is_refused_with_the_reason(tables, words):
    plan = {"name": "x", "dataset": {"sealed": "d"}, "model": SERVED, "harness": {"image": "h"}}
    plan["metrics"] = {"accuracy": {"min": 0, "max": 1}}
    with pytest.raises(InputError, match=words):
        config_files.validate(planfile.PlanFile, plan | tables, "the plan")


def test_a_file_that_is_no_kernel_is_refused(tmp_path):
    (tmp_path / "notes").write_text("6.1")
    for name, words in {"notes": "not a Linux kernel", "gone": "not exist", "": "boot/"}.items():
        with pytest.raises(InputError, match=words):
            images.kernel(tmp_path / name)


@pytest.fixture
def package(tmp_path):
    """An unpacked kernel package whose only module is ext4. Returns the folder of its modules."""
    (tmp_path / "kernel/boot").mkdir(parents=True)
    (tmp_path / "kernel/boot/vmlinuz-1").write_bytes(bytes(0x202) + b"HdrS")
    (modules := tmp_path / "kernel/lib/modules/1").mkdir(parents=True)
    (modules / "modules.builtin").write_text(" ".join(set(images._DRIVERS) - {"ext4"}))
    (modules / "modules.dep").write_text("\next4.ko:\n\n")
    (modules / "ext4.ko").touch()
    return modules


@pytest.mark.parametrize("named", ["{}/secret", "../../../../secret", "link", "gone"])
def test_a_kernels_index_names_nothing_outside_its_folder(tmp_path, package, named):
    assert images.unpacked(tmp_path / "kernel").load_order(["ext4"]) == [package / "ext4.ko"]
    (tmp_path / "secret").write_text("an item")
    (package / "link").symlink_to(tmp_path / "secret")
    (package / "modules.dep").write_text(f"ext4.ko: {named.format(tmp_path)}")
    with pytest.raises(InputError, match="not within it"):
        images.kernel(tmp_path / "kernel")


def test_a_kernels_modules_are_no_link_to_another_folder(tmp_path, package):
    package.symlink_to(package.rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="not within it"):
        images.unpacked(tmp_path / "kernel")


def test_a_guests_disk_must_hold_the_data(tmp_path, package):
    def pin(**sizes):
        given = {"image": "h", "microvm": {"kernel": "kernel/boot/vmlinuz-1", **sizes}} | MICROVM
        typed = planfile.Harness.model_validate(given)
        return pin_microvm.pin(typed, tmp_path / "h", tmp_path, Resources(), silent, 3 << 30)[0]

    assert pin().disk == 8 << 30
    with pytest.raises(InputError, match=r"Raise microvm\.disk"):
        pin(disk="3G")


def test_a_guests_memory_must_fit_the_job():
    machine = plan_of(forged(**in_microvm())).tested.microvm
    memory_fit.check_guest(machine, machine.memory + 5, 5)
    with pytest.raises(InputError, match=r"Lower microvm\.memory"):
        memory_fit.check_guest(machine, machine.memory + 5, 6)


def test_a_fork_lacks_the_property_and_names_no_kernel_as_the_sites():
    """Its builder may have frozen another kernel than the plan names."""
    run = forged(**in_microvm({"snapshot": True}, {"microvm.restored": True}, **REQUIRED))
    plan, terms = plan_of(run), unverified(Terms, run.members[Member.TERMS])
    with pytest.raises(ReasonError, match="could hold any kernel"):
        properties.check_planned(terms, plan)
    seen_guest = formats.MicroVm.parse(GUEST | {"restored": True})
    assert [caution.id for caution in cautions._of_the_guest(plan, seen_guest)] == ["own-kernel"]
    with pytest.raises(EvidenceError, match="could hold any kernel"):
        properties._own_kernel(SimpleNamespace(plan=SimpleNamespace(body=plan)), DATA_KEY)


def test_a_node_needs_tools_and_leave_to_emulate(tmp_path):
    plan = plan_of(forged(**in_microvm()))
    memory = Memory(tmp_path, Accounts(tmp_path.stat().st_uid, tmp_path.stat().st_gid, None, None))
    with pytest.raises(ReasonError, match="site-policy: the node has no microvm_tools"):
        Host(plan, NodePolicy(microvm_emulation=True), memory)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/qemu").touch()
    policy = NodePolicy(microvm_tools=str(tmp_path), microvm_kvm=False)
    with pytest.raises(ReasonError, match="emulation is not true, and microvm_kvm is false"):
        Host(plan, policy, memory)
    Host(plan, policy.model_copy(update={"microvm_emulation": True}), memory)


@pytest.mark.parametrize(
    ("kernel", "words"), [(b"\x7fELF", "no bzImage"), (bytes(0x202) + b"HdrS", "no squashfs root")]
)
def test_qemu_is_given_no_other_format_to_parse(tmp_path, kernel, words):
    for name in ("tools/bin/qemu", "model/image", "model/kernel/vmlinuz", "model/machine/order"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(kernel)
    memory = Memory(tmp_path, Accounts(tmp_path.stat().st_uid, tmp_path.stat().st_gid, None, None))
    tools = str(tmp_path / "tools")
    policy = NodePolicy(microvm_tools=tools, microvm_kvm=False, microvm_emulation=True)
    host = Host(plan_of(forged(**in_microvm())), policy, memory)
    with pytest.raises(ReasonError, match=words):
        host.around(SimpleNamespace(kind="sif"), None)


TOOLS = 'microvm.tools yes\nnode-policy microvm_tools = "/opt/vm"\n'


@pytest.mark.parametrize(
    ("facts", "status", "words"),
    [
        ("absent kvm", "passed", "there is none"),
        (f"{TOOLS}kvm.mode 666 36", "passed", "use KVM"),
        (f"{TOOLS}kvm.mode 660 36\nrunner.groups 900 36", "passed", "use KVM"),
        (f"{TOOLS}kvm.mode 660 36\nrunner.groups 900", "failed", "closed to runs"),
        (f"{TOOLS}node-policy microvm_kvm = false\nkvm.mode 666 0", "failed", "is false"),
        (f"{TOOLS}node-policy microvm_emulation = true\nabsent kvm", "passed", "are emulated"),
        ('node-policy microvm_tools = "/opt/vm"\nabsent kvm', "failed", "holds no QEMU"),
    ],
)
def test_site_check_reports_kvm(facts, status, words):
    found = site_check.judge(Facts(facts))
    assert (found.status, words in found.detail, found.blocks) == (status, True, ())
