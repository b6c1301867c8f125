"""fresh_root.py [FOLDER]: `make demo`, then `make test`, in a minimal Debian 12 root folder.

Run it as root from the checkout. The root has the committed files, and before each step only the
packages that the README names for it. With FOLDER, the root is made there and kept.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from heldout_images import tools

# How this host reaches its package mirrors.
NETWORK = ("hosts", "resolv.conf", "pip.conf", "ssl/certs/ca-certificates.crt")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "DEBIAN_FRONTEND": "noninteractive",
    **dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"), CERTIFICATES),
}
# Not chroot, in which the kernel makes no user namespace.
ENTER = """
mount --bind "$0" "$0"; cd "$0"
mount --rbind /dev dev; mount --rbind /sys sys; mount -t proc proc proc
pivot_root . mnt; umount --lazy /mnt; hostname fresh; cd /srv/heldout; exec "$@"
"""


def inside(root, *command):
    for name in NETWORK:
        if Path("/etc", name).exists():
            (root / "etc" / name).unlink(missing_ok=True)
            shutil.copy(Path("/etc", name), root / "etc" / name)
    apart = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
    subprocess.run([*apart, "sh", "-ec", ENTER, root, *command], env=ENVIRONMENT, check=True)


def main(root):
    needs = re.findall(
        r"^apt-get install (.*?) +# for make (\w+)", Path("README.md").read_text(), re.M
    )
    packages = {target: names.split() for names, target in needs}
    options = ["--mode=root", "--variant=apt", f"--include={','.join(packages['demo'])}"]
    mmdebstrap = tools.program("mmdebstrap", "mmdebstrap")
    tools.call(["unshare", "--mount", mmdebstrap, *options, "bookworm", root], "make Debian 12")
    tools.call(["git", "clone", ".", root / "srv/heldout"], "copy the checkout")
    inside(root, "make", "demo")
    inside(root, "apt-get", "update", "-qq")
    inside(root, "apt-get", "install", "-qq", "--no-install-recommends", *packages["test"])
    shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
    inside(root, "make", "test")


if __name__ == "__main__":
    if os.geteuid() or not shutil.which("micromamba"):
        sys.exit("fresh_root: this needs root, and micromamba on PATH.")
    try:
        with tempfile.TemporaryDirectory(prefix="heldout-fresh-", dir="/var/tmp") as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else f"{scratch}/root").absolute())
    except subprocess.CalledProcessError as error:
        sys.exit(f"fresh_root: `{' '.join(map(str, error.cmd[10:]))}` failed")
