"""Sound centres that are not set up like the lab. A run works at each, or says why not."""

import subprocess

import pytest

from gpu_rig import on_nodes
from heldout_images import tools
from heldout_simulate.lab import layout
from no_key_rig import Bench, assert_ended
from rig import Lab, predicate, until

CONF = layout.APPTAINER_PREFIX / "etc/apptainer/apptainer.conf"
OURS = layout.SHARED / "apptainer.conf"


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("centre")
    with Lab(folder / "home") as lab:
        lab.sh(f"install -m 644 {CONF} {OURS}")
        on_nodes(lab, f"mount --bind {OURS} {CONF}")
        yield Bench(folder, lab)


@pytest.mark.parametrize(
    ("usual", "setting", "root"),
    [
        ("enable overlay = yes", "enable overlay = driver", "fuse.fuse-overlayfs"),
        ("enable overlay = yes", "enable overlay = no", "tmpfs"),
        ("enable underlay = yes", "enable underlay = preferred", "tmpfs"),
    ],
)
def test_each_way_in_which_apptainer_builds_a_root(centre, usual, setting, root):
    file = centre.lab.path(OURS)
    text = file.read_text()
    file.write_text(text.replace(f"\n{usual}\n", f"\n{setting}\n"))
    try:
        ran = centre.run(centre.echo())
    finally:
        file.write_text(text)
    assert ran.ending == (0, "succeeded", None), ran.stderr
    [view, *_] = predicate(ran.bundle, "request.json")["observed"]["processes"]["model"]
    assert [mount["type"] for mount in view["mounts"] if mount["target"] == "/"] == [root]


@pytest.mark.parametrize(
    ("switch", "allowance", "harness"),
    [
        ("node_network", "node-network", {"network": "node"}),
        ("allow_lists", "allow-list", {"allow": ["127.0.0.1:9"]}),
    ],
)
def test_the_node_enforces_the_centres_switch_whatever_the_terms_and_the_gate_allow(
    centre, switch, allowance, harness
):
    policy = f"version = 1\n{switch} = false"
    on_nodes(centre.lab, f"umask 022; echo '{policy}' >/etc/heldout/node-policy.toml")
    try:
        ran = centre.run(centre.echo(sealed=centre.seal("--allow", allowance), harness=harness))
    finally:
        on_nodes(centre.lab, "rm /etc/heldout/node-policy.toml")
    assert_ended(centre, ran, "refused", "site-policy")
    assert switch in ran.stderr and "request.json" not in ran.members


def test_a_node_that_runs_nscd(centre):
    lab = centre.lab
    lab.path("/run/lab/nscd").write_bytes((tools.debian(["nscd"]) / "usr/sbin/nscd").read_bytes())
    lab.sh("chmod 755 /run/lab/nscd; printf 'enable-cache %s yes\\n' passwd group >/etc/nscd.conf")
    on_nodes(lab, "mkdir /run/nscd")
    script = "echo $$ >/run/nscd/ours; exec /run/lab/nscd --foreground"
    places = [[*lab.enter, "/run/lab/bin/on", node] for node in layout.NODES]
    daemons = [subprocess.Popen([*place, "sh", "-c", script]) for place in places]
    try:
        for node in layout.NODES:
            until(lambda node=node: not lab.attempt("/run/lab/nscd -g", node).returncode)
        ran = centre.run(centre.echo())
    finally:
        on_nodes(lab, "kill $(cat /run/nscd/ours)")
        for daemon in daemons:
            daemon.wait()
    assert ran.ending == (0, "succeeded", None), ran.stderr


def test_a_mount_that_hangs_names_the_image_and_the_time_limit(centre):
    lab, helper = centre.lab, layout.APPTAINER_PREFIX / "bin/squashfuse_ll"
    code = lab.path(layout.PREFIX / "lib/heldout_node/runner/launcher.py")
    text = code.read_text()
    code.write_text(text.replace("OWN_SECONDS = 60", "OWN_SECONDS = 2"))  # so as not to wait
    lab.sh("printf '#!/bin/sh\\nexec /bin/sleep 200\\n' >/run/lab/slow; chmod 755 /run/lab/slow")
    on_nodes(lab, f"mount --bind /run/lab/slow {helper}")
    try:
        ran = centre.run(centre.echo())
    finally:
        on_nodes(lab, f"umount {helper}")
        code.write_text(text)
    assert_ended(centre, ran, "failed", "image-unusable")
    said = " ".join(ran.stderr.split())
    assert "the relay's image was not mounted and started within 2 seconds" in said
