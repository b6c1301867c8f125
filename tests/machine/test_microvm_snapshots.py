"""A recipe that is built once in a microVM, forked for each experiment, and handed on."""

import http.server
import json
import shutil
import subprocess
import threading
import time
import tomllib

import pytest
import tomli_w

from checkout import CHECKOUT
from heldout import sif
from rig import HELDOUT, Desk

NUMBERS = (2, 3, 4)


def expected(number):
    return {"square": number**2, "loops": 12, "experiments": 1}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshot")
    shutil.copytree(CHECKOUT / "examples/microvm", folder, dirs_exist_ok=True)
    desk = Desk(folder)
    done = desk.heldout("build", "recipe.toml", "-o", "machine.sif")
    assert done.returncode == 0, done.stdout + done.stderr
    return desk


def changed(desk, name, part, offset):
    """A plan for a copy of the image in which one byte of this data object differs."""
    image = shutil.copyfile(desk.folder / "machine.sif", desk.folder / f"{name}.sif")
    with open(image, "r+b") as file:
        file.seek(sif.extent(image, part)[0] + offset)
        byte = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte[0] ^ 1]))
    plan = (desk.folder / "square-2.toml").read_text().replace("machine.sif", image.name)
    (path := desk.folder / f"{name}.toml").write_text(plan)
    return path


def test_three_experiments_fork_the_machine_and_a_fresh_home_repeats_them(built, tmp_path):
    random, bundles = set(), []
    for number in NUMBERS:
        before = int(time.time())
        ran = built.run(f"square-{number}.toml")
        assert ran.result["metrics"] == expected(number), ran.result
        out = built.open(ran.bundle) / "out"
        assert before <= int((out / "clock").read_text()) <= time.time()
        assert not (out / "python").read_text()
        assert "cloud" in (out / "kernel").read_text()
        random.add((out / "random").read_text())
        bundles.append(ran.bundle)
    assert len(random) == len(NUMBERS)
    verdict = built.verify(bundles[0])[1]
    assert verdict["settings"]["microVM observed"].endswith("forked from the snapshot")
    assert verdict["layers"][0]["name"] == "kernel"
    assert "microvm" not in verdict["properties"]
    assert "own-kernel" in [caution["id"] for caution in verdict["cautions"]]

    plans = [f"square-{number}.toml" for number in NUMBERS]
    assert built.heldout("export", *plans, "-o", tmp_path / "all.zip").returncode == 0

    def offline(*words):
        command = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
        command += ["env", f"HELDOUT_HOME={tmp_path / 'home'}", HELDOUT, *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    said = offline("import", "all.zip", "-o", "theirs")
    assert all(name in said for name in ("recipe.json", "inventory.cdx.json", "machine.json"))
    assert "kernel is the host's" not in said
    offline("init")
    for number, plan in zip(NUMBERS, plans, strict=True):
        said = offline("run", f"theirs/{plan}", "--bundle", f"{number}.zip", "--json")
        assert json.loads(said)["metrics"] == expected(number)
    trusts = ("--trust", built.trust, "--trust", tmp_path / "home/trust.toml")
    compared = json.loads(offline("compare", bundles[0], "2.zip", *trusts, "--json"))
    assert compared["differences"]["kernel"] == []


def test_the_second_build_comes_from_the_store_with_its_inventory(built):
    done = built.heldout("build", "recipe.toml", "-o", "again.sif", "--json")
    assert json.loads(done.stdout)["cached"]
    inventory = json.loads(
        sif.attachment(built.folder / "again.sif", "inventory.cdx.json", 1 << 24)
    )
    assert "coreutils" in [component["name"] for component in inventory["components"]]


def test_memory_that_qemu_cannot_restore_boots_cold_and_says_so(built):
    image = shutil.copyfile(built.folder / "machine.sif", built.folder / "cold.sif")
    # A machine with more memory stands in for another release of QEMU.
    start, size = sif.extent(image, "machine.json")
    with open(image, "r+b") as file:
        file.seek(start)
        text = file.read(size)
        file.seek(start)
        file.write(text.replace(b'"memory":536870912', b'"memory":671088640'))
    plan = (built.folder / "square-2.toml").read_text().replace("machine.sif", "cold.sif")
    (built.folder / "cold.toml").write_text(plan)
    ran = built.run("cold.toml")
    assert ran.result["metrics"] == {"square": 0, "loops": 0, "experiments": 1}, ran.result
    assert not (built.open(ran.bundle) / "out/python").read_text()  # so the disk is the set-up's
    assert "cold-boot" in [caution["id"] for caution in built.verify(ran.bundle)[1]["cautions"]]


def test_a_changed_kernel_or_snapshot_is_refused(built):
    done = built.heldout("check", changed(built, "kernel", "kernel.tar", 1 << 20))
    assert (done.returncode, "differs from its digest" in done.stderr) == (2, True)
    ran = built.run(changed(built, "memory", "memory.sparse", 100))
    assert ran.ending == (3, "failed", "microvm-failed")
    assert "memory is damaged" in ran.record["summary"]["detail"]


def test_a_snapshot_does_not_run_in_a_container(built):
    plan = (built.folder / "square-2.toml").read_text().replace('isolation = "microvm"', "")
    (built.folder / "container.toml").write_text(plan)
    done = built.heldout("check", "container.toml")
    assert (done.returncode, "is a frozen virtual machine" in done.stderr) == (2, True)


def test_a_plan_cannot_resize_a_snapshot(built):
    plan = tomllib.loads((built.folder / "square-2.toml").read_text())
    plan["harness"]["microvm"] = {"cpus": 2}
    (built.folder / "resized.toml").write_text(tomli_w.dumps(plan))
    done = built.heldout("check", "resized.toml")
    assert (done.returncode, "fixes microvm.cpus" in " ".join(done.stderr.split())) == (2, True)


def test_an_image_that_lacks_its_frozen_memory_is_not_booted_instead(built):
    image = (built.folder / "machine.sif").read_bytes()
    (built.folder / "lacking.sif").write_bytes(image.replace(b"memory.sparse", b"others.sparse", 1))
    plan = (built.folder / "square-2.toml").read_text().replace("machine.sif", "lacking.sif")
    (built.folder / "lacking.toml").write_text(plan)
    ran = built.run("lacking.toml")
    assert ran.ending == (3, "failed", "image-unusable")
    assert "holds no snapshot" in ran.record["summary"]["detail"]


def test_a_failed_set_up_is_kept_and_had_only_the_proxy(simulated):
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello from the mirror")

    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        (simulated.folder / "source").mkdir()
        fetch = f"import urllib.request as u; print(u.urlopen('http://{address}/').read())"
        script = f'ls /sys/class/net; python3 -c "{fetch}"; head -c 99M /dev/zero >/big || exit 7'
        (simulated.folder / "source/setup.sh").write_text(script)
        recipe = f'source = "source"\nsetup = "source/setup.sh"\nnetwork = ["{address}"]\n'
        recipe += 'isolation = "microvm"\nmicrovm = { memory = "256M", disk = "64M" }\n'
        (simulated.folder / "recipe.toml").write_text(recipe)
        done = simulated.heldout("build", "recipe.toml", "-o", "x.sif", "--json")
        server.shutdown()
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (3, 7), result
    assert result["output"].startswith("lo\nb'hello from the mirror'\n")
    assert "No space left on device" in result["output"]
    with open(result["stored"]) as finding:
        assert json.load(finding)["network"]["allowed"] == {address: 1}
    assert not (simulated.folder / "x.sif").exists()
