"""The node's deb and rpm, and the digest that names what is in them. The tests run in order."""

import json
import os
import shlex
import subprocess
from types import SimpleNamespace

import pytest

from centre_rig import BIN, DESK, SHARED, as_admin, look, prepare, step
from heldout_app.centre import node_package
from rig import HELDOUT, Lab, until

RENDERED, SETUP = f"{SHARED}/heldout/rendered", "/opt/heldout-node/bin/setup"
RECOMPUTE = (
    "find -L . -type f ! -path ./release.sha256 | LC_ALL=C sort | "
    "xargs -d'\\n' sha256sum | sha256sum"
)
# The host's /opt and its list of packages stay as they are.
OWN_PACKAGES = """mkdir -p /run/dpkg/updates /run/opt/upper /run/opt/work; touch /run/dpkg/status
mount -t overlay -o lowerdir=/opt,upperdir=/run/opt/upper,workdir=/run/opt/work none /opt"""
DPKG = "dpkg --admindir=/run/dpkg --log=/dev/null --force-depends"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Two builds, made side by side, in different folders and under different umasks."""
    folders = [tmp_path_factory.mktemp("package") / name for name in ("one", "another")]
    started = [
        subprocess.Popen([HELDOUT, "site", "package", "-o", folder], stdout=-1, umask=umask)
        for folder, umask in zip(folders, (0o022, 0o077), strict=True)
    ]
    said = [process.communicate()[0].decode() for process in started]
    assert [process.returncode for process in started] == [0, 0]
    [deb], [rpm] = folders[0].glob("*.deb"), folders[0].glob("*.rpm")
    return SimpleNamespace(folders=folders, deb=deb, rpm=rpm, release=said[0].split()[-1])


def test_two_builds_are_identical(built):
    one, another = ({p.name: p.read_bytes() for p in f.iterdir()} for f in built.folders)
    assert len(one) == 3 and [name for name in one if one[name] != another[name]] == []
    listed = {part["name"] for part in json.loads(one["sbom.cdx.json"])["components"]}
    assert {"CPython", "cryptography", "pydantic", "base.sif"} <= listed


def test_anybody_can_compute_the_digest_from_the_deb_and_rpm_lists_the_same_files(built, tmp_path):
    subprocess.run(["dpkg-deb", "--extract", built.deb, tmp_path], check=True)
    code = tmp_path / "opt/heldout-node"
    assert (
        subprocess.check_output(RECOMPUTE, shell=True, cwd=code).split()[0].decode()
        == built.release
    )
    rpm, variables = node_package.rpm_program("rpm")
    columns = "[%{FILEUSERNAME} %{FILEMODES:perms} %{FILEDIGESTS}  %{FILENAMES}\n]"
    query = [rpm, f"--dbpath={tmp_path}/db", "-qp", f"--queryformat={columns}", built.rpm]
    rows = subprocess.check_output(query, env=os.environ | variables, text=True).splitlines()
    assert {row.split()[0] for row in rows} == {"root"}
    assert {row.split()[1] for row in rows} <= {
        "-rw-r--r--",
        "-rwxr-xr-x",
        "drwxr-xr-x",
        "lrwxrwxrwx",
    }
    packed = {row[16:].replace("/opt/heldout-node", ".") for row in rows if row[5] == "-"}
    listed = (code / "release.sha256").read_text().splitlines()
    plain = {line for line in listed if not (code / line[66:]).is_symlink()}
    assert plain == {line for line in packed if not line.endswith("release.sha256")}


@pytest.fixture(scope="module")
def centre(built, released, tmp_path_factory):
    """A cluster with the last release's install, which has then been upgraded to the package."""
    with Lab(tmp_path_factory.mktemp("bare"), "--bare") as lab:
        prepare(lab, prologs=[f"{DESK}/own"])
        lab.sh(f"cd {DESK}; printf '#!/bin/sh\\ntouch {DESK}/own-ran\\n' >own; chmod 755 own")
        lab.sh(f"cp {built.deb} {DESK}/node.deb")
        for node in ("n1", "n2"):
            lab.sh(OWN_PACKAGES, node)
        lab.before = look(lab)
        as_admin(lab, "grep -Ev '^(node_network|allow_lists)' centre.toml >earlier.toml")
        as_admin(
            lab, step(2).replace("heldout site render centre", f"{released} site render earlier")
        )
        as_admin(lab, step(3) + step(4))
        as_admin(lab, f"heldout site render centre.toml -o {RENDERED}")
        for node in ("n1", "n2"):
            lab.sh(f"{DPKG} --install {DESK}/node.deb; {SETUP} install {RENDERED}", node)
        until(lambda: lab.sh("sinfo -h -p heldout -o %T") == "idle")
        yield lab


def test_the_upgraded_nodes_keep_their_keys_and_sign_the_packages_digest(centre, built):
    def operator(script):
        return centre.attempt(f"/run/lab/bin/as operator sh -ec {shlex.quote(script)}")

    home = (
        step(5).partition("heldout site check")[0] + "echo poll_seconds=0.25 >>.heldout/site.toml"
    )
    said = operator(
        f"{home}; sed -i '1i plan_versions = [1, 2]' .heldout/site.toml\n"
        "heldout demo --bundle demo.zip"
    )
    assert said.returncode == 0, said.stderr
    verify = "heldout verify demo.zip --trust .heldout/trust.toml --level centre --node-release"
    assert f"node release: sha256 {built.release}" in operator(f"{verify} {built.release}").stdout
    assert operator(f"{verify} {'0' * 64}").returncode == 4
    assert centre.path(f"{DESK}/own-ran").exists()
    counts = [centre.attempt("cat /run/heldout/metrics.prom", node).stdout for node in ("n1", "n2")]
    assert 'heldout_node_wipes_total{result="clean"} 1' in "".join(counts)


def test_a_changed_compiled_file_is_found_and_changes_what_the_node_signs(centre, built):
    verify = f"{BIN}/node verify --release {built.release}"
    signed = (
        "cd /opt/heldout-node; python/bin/python3 -I -S -B -c 'import sys, pathlib; "
        'sys.path.append("/usr/local/lib/heldout/lib"); from heldout_node import release; '
        'print(release.running(pathlib.Path("/run/heldout")))\''
    )
    assert built.release in centre.sh(verify, "n1") and centre.sh(signed, "n1") == built.release
    assert "and not 0" in centre.attempt(f"{verify[:-64]}{'0' * 64}", "n1").stderr
    centre.sh("chmod o+w /opt/heldout-node/bin", "n1")
    assert "can be changed by another user" in centre.attempt(verify, "n1").stderr
    change = "chmod o-w bin; printf x >>$(ls lib/heldout/__pycache__/sif.*); touch lib/x.py"
    centre.sh(f"cd /opt/heldout-node; {change}", "n1")
    refused = centre.attempt(verify, "n1")
    assert refused.returncode == 1 and "changed: lib/heldout/__pycache__/sif." in refused.stderr
    assert "added: lib/x.py" in refused.stderr and centre.sh(signed, "n1") != built.release
    centre.sh("rm /opt/heldout-node/lib/x.py", "n1")


def test_the_package_stays_while_it_is_needed_and_then_leaves_nothing(centre):
    centre.sh("mkdir -p /run/heldout/runs/7", "n1")
    assert "job 7 has node memory" in centre.attempt(f"{DPKG} -i {DESK}/node.deb", "n1").stderr
    centre.sh("rmdir /run/heldout/runs/7", "n1")
    assert "setup uninstall" in centre.attempt(f"{DPKG} --remove heldout-node", "n1").stderr
    as_admin(centre, step(6).replace(f"{RENDERED}/node", SETUP))
    for node in ("n1", "n2"):
        centre.sh(f"{DPKG} --purge heldout-node; test ! -e /opt/heldout-node", node)
    changed = {line for _, line in look(centre) ^ centre.before}
    assert [line for line in changed if "/run/dpkg" not in line and "/run/opt" not in line] == []
