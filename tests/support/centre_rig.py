"""A bare lab, and the centre's guide as commands to give it."""

import re
import tomllib

import tomli_w

from checkout import CHECKOUT
from heldout_simulate.lab import layout
from rig import HELDOUT

ROOT = CHECKOUT
GUIDE = (ROOT / "docs/guides/centre.md").read_text()
SITE_FILE = re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]
DESK, SHARED = "/run/lab/admin", "/run/lab/shared"
BIN = "/usr/local/lib/heldout/bin"
# sudo and mount each keep a folder of their own in /run.
_LOOK = """{ find /etc /run -path /run/lab -prune -o -path /run/munge -prune -o -path /run/sudo \
-prune -o -path /run/mount -prune -o -printf '%p %M %U %G %l\\n'
find /usr/local/lib -maxdepth 2
find /etc -type f -exec cksum {} +; cut -d' ' -f2-4 /proc/mounts; }"""


def prepare(lab, **slurm):
    """The guide's site file, with the lab's user and probes. Its nodes share /etc: diskless."""
    lab.sh(f"/run/lab/bin/parties; mkdir -p {DESK}/bin {SHARED}/heldout")
    lab.sh(f"ln -s /run/lab/bin/on {DESK}/bin/ssh; ln -s {HELDOUT} {DESK}/bin")
    site = tomllib.loads(_for_lab(SITE_FILE))
    site["probes"] = {
        "address": f"{layout.LOGIN_ADDRESS}:{layout.PROBE_TCP_PORT}",
        "resolver": f"{layout.LOGIN_ADDRESS}:{layout.PROBE_UDP_PORT}",
        "name": f"{layout.PROBE_NAME}:{layout.PROBE_TCP_PORT}",
    }
    site["node"]["diskless"] = True
    site["slurm"] |= slurm
    lab.path(f"{DESK}/centre.toml").write_text(tomli_w.dumps(site))


def _for_lab(text):
    return text.replace("/shared/", f"{SHARED}/").replace("heldout-job", "operator")


def step(number):
    return commands(f"{number}. ")


def commands(heading, block=0):
    section = GUIDE.split(f"\n## {heading}")[1].split("\n## ")[0]
    return _for_lab(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[block])


def as_admin(lab, script):
    return lab.sh(f"umask 022; cd {DESK}; PATH={DESK}/bin:$PATH\n{script}")


def look(lab):
    return {(node, line) for node in layout.NODES for line in lab.sh(_LOOK, node).splitlines()}
