"""The role, with real ansible-core, on a bare lab's nodes. Run by `make test-ansible`."""

import json
import re
import subprocess
import tomllib

import tomli_w

from centre_rig import DESK, ROOT, SHARED, as_admin, look, prepare, step
from heldout import statements
from heldout.crypto.keys import PrivateKey
from heldout.formats.node import Certificate
from heldout_simulate.lab import layout
from rig import HELDOUT, Lab


def play(lab, *options):
    settings = [f"HOME={DESK}", "LC_ALL=C.UTF-8", "PATH=/usr/sbin:/usr/bin"]
    settings.append(f"ANSIBLE_ROLES_PATH={ROOT}/slurm-conf/ansible/roles")
    playbook = [ROOT / "build/ansible/bin/ansible-playbook", "-i", f"{DESK}/hosts.json"]
    # The lab's nodes share their files, so they take turns.
    command = [*lab.enter, "env", "-i", *settings, *playbook, "--forks=1", f"{DESK}/play.json"]
    done = subprocess.run(
        [*command, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return sum(map(int, re.findall(r"changed=(\d+)", done.stdout)))


def test_the_role_installs_enrols_repeats_and_uninstalls(tmp_path):
    with Lab(tmp_path, "--bare") as lab:
        prepare(lab)
        site = tomllib.loads(lab.path(f"{DESK}/centre.toml").read_text()) | {"allow_lists": False}
        site["node"]["gpu_groups"] = ["video"]
        lab.path(f"{DESK}/centre.toml").write_text(tomli_w.dumps(site))
        hosts = {}
        for node in layout.NODES:
            python = f"{DESK}/python-{node}"
            enter = f'#!/bin/sh\nexec /run/lab/bin/on {node} {layout.PYTHON}/bin/python3 "$@"\n'
            lab.path(python).write_text(enter)
            lab.path(python).chmod(0o755)
            hosts[node] = {"ansible_python_interpreter": python, "ansible_connection": "local"}
            hosts[node]["ansible_remote_tmp"] = f"{DESK}/tmp"
        role = {
            "role": "heldout_node",
            "heldout_command": HELDOUT,
            "heldout_site_file": f"{DESK}/centre.toml",
            "heldout_rendered": f"{SHARED}/heldout/rendered",
            "heldout_site_key": f"{DESK}/site.key",
            "heldout_certificates": f"{DESK}/certificates",
        }
        lab.path(f"{DESK}/hosts.json").write_text(json.dumps({"all": {"hosts": hosts}}))
        book = [{"hosts": "all", "gather_facts": False, "roles": [role]}]
        lab.path(f"{DESK}/play.json").write_text(json.dumps(book))
        as_admin(lab, step(2))
        before = look(lab)

        assert play(lab, "--check", "--limit=n1") > 0
        assert look(lab) == before
        assert play(lab) > 0
        site_key = PrivateKey.from_pem(lab.path(f"{DESK}/site.key").read_bytes()).public
        assert site_key.text in lab.sh(f"cat {DESK}/certificates/site-trust.toml")
        for node in layout.NODES:
            signed = lab.sh("cat /etc/heldout/node-cert.json", node).encode()
            certificate = statements.verified(Certificate, signed, [site_key]).body
            key = PrivateKey.from_pem(lab.sh("cat /etc/heldout/node.key", node).encode())
            assert (certificate.node, certificate.key) == (node, key.public.text)
            assert lab.attempt("test -e /proc/1", node, "other").returncode == 1
            assert "\nallow_lists = false" in lab.sh("cat /etc/heldout/node-policy.toml", node)
            assert lab.sh("id -Gn", node, "heldout-run") == "heldout-run video"
        assert play(lab) == 0

        assert play(lab, "--limit=n1", "-e", "heldout_state=absent") == 1
        lab.sh("mount -o remount,hidepid=0,gid=0 /proc", "n1")
        assert [line for node, line in look(lab) ^ before if node == "n1"] == []
