"""`export` and `import`."""

import hashlib
import json
import os
import shutil
import subprocess
import tracemalloc
import warnings
import zipfile
from importlib import resources

import pytest
import tomli_w

from heldout.config import planfile
from heldout.errors import EvidenceError, InputError
from heldout_app import progress
from heldout_app.auditor.bundle_checks import digest_of
from heldout_app.home.home import Home
from heldout_app.reproduce.handover import packing, unpacking
from heldout_images import images, tools
from rig import HELDOUT, Desk

BY_SEED = """
import json
text = open("/data/items.txt").read()
json.dump({"accuracy": hash(text) % 9973 / 9973}, open("/out/metrics.json", "w"))
"""


def write_plan(path, image, **tables):
    plan = {"name": path.stem, "harness": {"image": str(image)}}
    plan["metrics"] = {"accuracy": {"min": 0, "max": 1}}
    path.write_text(tomli_w.dumps(plan | tables))
    return path


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("exporter"))
    desk.artifact = desk.image(BY_SEED)
    desk.sealed = desk.seal(text="a held-out item")
    return desk


@pytest.fixture
def plan(desk, tmp_path):
    (tmp_path / "data/empty").mkdir(parents=True)
    (tmp_path / "data/items.txt").write_text("a public item")
    return write_plan(tmp_path / "plan.toml", desk.artifact, dataset={"public": "data"})


def export(desk, *plans, bundles=(), name="x.zip"):
    output = plans[0].parent / name
    packing.export(Home(desk.home), plans, bundles, output, progress.silent)
    return output


def unpack(path):
    return unpacking.unpack(path, path.parent / "got", progress.silent)


def members(path):
    with zipfile.ZipFile(path) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def bare_machine():
    """Shell for new namespaces: squashfs-tools is installed, and heldout's cache is empty."""
    steps, cache = ["ip link set lo up"], tools.SYSTEM_CACHE
    if not shutil.which("unsquashfs"):
        package = tools.debian(["squashfs-tools"])
        steps.append(f"mount -t overlay -o lowerdir={package}/usr:/usr none /usr")
    return "; ".join([*steps, f"! test -d {cache} || mount -t tmpfs none {cache}"])


def test_a_fresh_home_with_no_network_gets_the_same_numbers(desk, plan, tmp_path_factory):
    images.build(desk.artifact, plan.parent / "image.sif")
    write_plan(plan, "image.sif", seed=7, dataset={"public": "data"})
    first, second = desk.run(plan), tmp_path_factory.mktemp("second")
    done = desk.heldout("export", plan, "-o", second / "x.zip", "--bundle", first.bundle)
    assert (first.status, done.returncode) == (0, 0), first.stderr + done.stderr
    shutil.rmtree(plan.parent)
    env = {"HOME": str(second), "PATH": f"{os.path.dirname(HELDOUT)}:{tools.search_path()}"}
    env["HELDOUT_CACHE"] = str(second / "cache")
    alone = ["unshare", "--net", "--mount", "sh", "-ec"]
    bare = bare_machine()

    def offline(line):
        done = subprocess.run(
            [*alone, f"{bare}; {line}"], cwd=second, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    said = offline("heldout import x.zip -o 'the review'")
    assert "Reproduced does not mean correct" in said
    assert not (second / ".heldout").exists()
    steps = [line for line in said.splitlines() if line.startswith("  heldout ")]
    assert [step.split()[1] for step in steps] == ["init", "run", "trust", "compare"]
    assert "Runs 1 and 1 agree" in [offline(step) for step in steps][-1]
    again = offline("heldout verify 'the review/plan-again.zip' --trust .heldout/trust.toml --json")
    assert json.loads(again)["metrics"] == first.result["metrics"] != {}
    assert not list(second.glob("cache/*"))


def test_inputs_come_back_as_they_were_and_each_content_is_packed_once(desk, plan):
    (plan.parent / "b/data").mkdir(parents=True)
    shutil.copy(plan.parent / "data/items.txt", plan.parent / "b/data/\u00e9 copy")
    (plan.parent / "b/data/link").symlink_to("\u00e9 copy")
    (plan.parent / "b/shape.json").write_text("{}")
    expected = {"files": {"a": {"json_schema": "shape.json"}}}
    tables = {"dataset": {"public": "data"}, "validation": expected}
    twin = write_plan(plan.parent / "b/plan.toml", desk.artifact, **tables)
    packed = export(desk, plan, twin)
    assert list(members(packed).values()).count(b"a public item") == 1
    assert packed.read_bytes() == export(desk, plan, twin, name="y.zip").read_bytes()
    got = unpack(packed).plans

    def pinned(folder, typed):
        return [digest_of(str(folder / name), packed=True) for name in typed.paths()]

    for path, name in {plan: "plan.toml", twin: "plan-2.toml"}.items():
        assert pinned(plan.parent / "got", got[name]) == pinned(path.parent, planfile.read(path))
    assert got["plan.toml"].harness.image == got["plan-2.toml"].harness.image


def test_a_stored_images_recipe_and_inventory_are_laid_beside_it(desk, tmp_path):
    notes = {"recipe.json": b'{"script": "make"}', "inventory.cdx.json": b'{"components": []}'}
    (tmp_path / "root").mkdir()
    image = shutil.move(images.freeze(tmp_path / "root", notes), desk.home / "stored.sif")
    found = unpack(export(desk, write_plan(tmp_path / "plan.toml", image)))
    laid = {name: (tmp_path / "got" / name).read_bytes() for name in found.about}
    assert laid == {f"about/inputs/stored.sif/{name}": note for name, note in notes.items()}


def test_sealed_data_is_left_out_and_both_sides_are_told(desk, tmp_path):
    harness = {"image": str(desk.artifact), "allow": ["a.invalid:443"]}
    plan = write_plan(
        tmp_path / "p.toml", "", dataset={"sealed": str(desk.sealed)}, harness=harness
    )
    done = desk.heldout("export", plan, "-o", tmp_path / "x.zip")
    assert f"Left out the sealed data {desk.sealed.name}" in done.stdout
    whole = (tmp_path / "x.zip").read_bytes()
    for secret in (desk.sealed.read_bytes()[:80], b"a held-out item", bytes(desk.folder)):
        assert secret not in whole
    said = desk.heldout("import", tmp_path / "x.zip", "-o", tmp_path / "got").stdout
    assert "p.toml needs sealed data" in said
    assert "p.toml asks for the network: a.invalid:443" in said


@pytest.mark.parametrize(
    ("public", "words"),
    [
        ("{desk}/data-2", "would carry the plaintext"),
        ("{desk}/data-2/items.txt", "would carry the plaintext"),
        ("{desk}/home", "holds the heldout home"),
        ("{desk}/home/broker.sqlite", "lies in the heldout home"),
        ("{sealed}", "is sealed data or a private key"),
        ("gone", "does not exist"),
        (".", "would replace or change"),
    ],
)
def test_what_must_stay_behind_is_refused(desk, tmp_path, public, words):
    public = public.format(desk=desk.folder, sealed=desk.sealed)
    plan = write_plan(tmp_path / "plan.toml", desk.artifact, dataset={"public": public})
    with pytest.raises(InputError, match=words):
        export(desk, plan)
    assert list(tmp_path.iterdir()) == [plan]


@pytest.mark.parametrize("key", ["evaluator.key", "results.key"])
def test_a_key_among_the_inputs_is_refused(desk, plan, key):
    shutil.copy(desk.home / "keys" / key, plan.parent / "data/notes")
    with pytest.raises(InputError, match="notes is sealed data or a private key"):
        export(desk, plan)
    (plan.parent / "data/notes").unlink()
    (plan.parent / "data/notes").symlink_to(desk.home / "keys" / key)
    with pytest.raises(InputError, match="a link that leaves the folder"):
        export(desk, plan)


@pytest.mark.parametrize("name", ["a\nb", os.fsdecode(b"\xff")])
def test_a_name_that_cannot_be_listed_is_refused(desk, plan, name):
    (plan.parent / "data" / name).touch()
    with pytest.raises(InputError, match="a file's name"):
        export(desk, plan)


def test_only_a_true_bundle_is_packed(desk, plan):
    with pytest.raises(EvidenceError, match="not a readable zip"):
        export(desk, plan, bundles=[desk.home / "keys/results.key"])


def test_a_file_that_changes_meanwhile_is_refused(desk, plan):
    def meddle(doing, fraction):
        if doing == "hashing inputs/data/items.txt":
            (plan.parent / "data/items.txt").write_text("A PUBLIC ITEM")

    with pytest.raises(InputError, match="changed while"):
        packing.export(Home(desk.home), [plan], [], plan.parent / "x.zip", meddle)


ITEM = f"sha256/{hashlib.sha256(b'a public item').hexdigest()}"


def item(listed):
    return next(file for file in listed["files"] if file["path"].endswith("items.txt"))


def as_link(zipped, listed):
    info = zipfile.ZipInfo(ITEM)
    info.external_attr = 0o120777 << 16
    zipped[info] = zipped.pop(ITEM)


def pointing_at(path):
    def change(zipped, listed):
        [file] = (file for file in listed["files"] if file["path"] == "plan.toml")
        data = zipped.pop(f"sha256/{file['sha256']}").replace(b"inputs/data", path.encode())
        file.update(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
        zipped[f"sha256/{file['sha256']}"] = data

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda z, m: z.update({ITEM: b"A PUBLIC ITEM"}), "does not have the listed digest"),
        (lambda z, m: item(m).update(size=1), "is not of the listed size"),
        (lambda z, m: z.pop(ITEM), "items.txt .* is missing"),
        (lambda z, m: z.update({"../extra": b"x"}), "is not in the manifest"),
        (lambda z, m: z.update({zipfile.ZipInfo(ITEM): z[ITEM]}), "is repeated"),
        (as_link, "is not a regular file"),
        (lambda z, m: item(m).update(path="../items.txt"), "not a plain relative path"),
        (lambda z, m: item(m).update(path="/items.txt"), "not a plain relative path"),
        (lambda z, m: m["folders"].append("about"), "not a plain relative path"),
        (lambda z, m: item(m).update(path="a" * 256), "too long"),
        (lambda z, m: item(m).update(path="plan.toml"), "is repeated"),
        (lambda z, m: m["left_out"].append("plan.toml/a"), "in no listed folder"),
        (lambda z, m: m["plans"].append("other.toml"), "not a listed file"),
        (lambda z, m: m["plans"].append(item(m)["path"]), "not at the top"),
        (lambda z, m: m.update(version=2), "upgrade heldout"),
        (pointing_at("../data"), "which is not in the export"),
        (pointing_at('"'), "not valid TOML"),
    ],
)
def test_a_changed_export_is_refused_and_leaves_nothing(desk, plan, change, words):
    packed = export(desk, plan)
    content = members(packed)
    listed = json.loads(content.pop("manifest.json"))
    change(content, listed)
    with zipfile.ZipFile(packed, "w") as zipped, warnings.catch_warnings(action="ignore"):
        for name, data in (content | {"manifest.json": json.dumps(listed)}).items():
            zipped.writestr(name, data)
    before = set(plan.parent.iterdir())
    with pytest.raises(EvidenceError, match=words):
        unpack(packed)
    assert set(plan.parent.iterdir()) == before


def test_a_cut_download_a_full_disk_and_an_existing_folder_are_named(desk, plan, monkeypatch):
    packed = export(desk, plan)
    with pytest.raises(InputError, match="exists already"):
        unpacking.unpack(packed, plan.parent / "data", progress.silent)
    full = shutil.disk_usage(plan)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(InputError, match="Make room"):
        unpack(packed)
    packed.write_bytes(packed.read_bytes()[:-30])
    with pytest.raises(EvidenceError, match="Ask for it again"):
        unpack(packed)


def test_a_large_file_is_streamed(desk, plan):
    with (plan.parent / "data/large").open("wb") as file:
        file.truncate(48 << 20)
    tracemalloc.start()
    try:
        unpack(export(desk, plan))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (plan.parent / "got/inputs/data/large").stat().st_size == 48 << 20


def test_a_plan_for_the_built_in_harness_can_be_moved_and_read_again(tmp_path):
    template = resources.files("heldout_cli").joinpath("plan-template.toml").read_text()
    for text in (template, template.partition("[metrics.accuracy]")[0]):
        (tmp_path / "plan.toml").write_text(text)
        typed = planfile.read(tmp_path / "plan.toml")
        assert typed.paths() == ["data.sealed", "model.sif"]
        (tmp_path / "again.toml").write_text(planfile.dumps(typed.relocated(str)))
        assert planfile.read(tmp_path / "again.toml") == typed
