"""The two file systems that a set-up starts from: the base, and the base with apt and pip."""

import tempfile
from pathlib import Path

from heldout.errors import InputError
from heldout_app.reproduce.image_build import sandbox
from heldout_images import images, tools

# Debian's essential packages, which every other takes for granted, and the installers.
_PACKAGES = (
    "apt base-files base-passwd bsdutils ca-certificates debconf debianutils dpkg hostname "
    "init-system-helpers login ncurses-base ncurses-bin perl-base python3-pip python3-venv "
    "sysvinit-utils util-linux"
)
# As debootstrap does it: all is unpacked already, so each package's scripts find their tools.
_INSTALL = """
export DEBIAN_FRONTEND=noninteractive
rm -r /var/lib/dpkg/status.d /usr/bin/awk /etc/passwd /etc/group
rm -f /usr/bin/which
ln -s mawk /usr/bin/awk
touch /var/lib/dpkg/status
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
mkdir -p /etc/dpkg/dpkg.cfg.d
for name in doc info locale man; do echo "path-exclude=/usr/share/$name/*"; done \\
    >/etc/dpkg/dpkg.cfg.d/heldout
echo 'path-include=/usr/share/doc/*/copyright' >>/etc/dpkg/dpkg.cfg.d/heldout
rm -rf /usr/share/info/* /usr/share/locale/* /usr/share/man/*
dpkg="dpkg --force-depends --force-unsafe-io --force-confold"
cd /debs
for name in base-passwd base-files dpkg libc6 perl-base; do $dpkg --install "$name"_*.deb; done
rm /usr/bin/awk
$dpkg --install mawk_*.deb debconf_*.deb
$dpkg --unpack ./*.deb
$dpkg --configure --pending
rm -r /debs
"""


def trunk(*, installers: bool) -> Path:
    plain = images.base_trunk()
    if not installers:
        return plain
    name = tools.entry_name("installers", plain.parent.name, _PACKAGES, _INSTALL)
    return tools.cached(name, lambda entry: _add_installers(plain, entry)) / "root.squashfs"


def _add_installers(plain: Path, entry: Path) -> None:
    tools.announce("adding apt and pip to the base image")
    with tempfile.TemporaryDirectory(prefix="heldout-base-") as name:
        scratch = Path(name)
        root = scratch / "root"
        images.unpack(plain, root)
        (root / "debs").mkdir()
        packages = [*images.base_packages(), *_PACKAGES.split()]
        tools.unpack_debian(packages, scratch / "debian", standalone=True, keep=root / "debs")
        tools.call(["cp", "-a", f"{scratch}/debian/.", root], "unpack the packages")
        ended = sandbox.run(root, ["/bin/sh", "-ec", _INSTALL], seconds=1800)
        if ended.status != 0:
            said = ended.output.decode(errors="replace")[-2000:]
            raise InputError(
                f"cannot add apt and pip to the base image:\n{said}\n"
                "Check that this machine's apt sources are those of one Debian release."
            )
        images.pack(root, entry / "root.squashfs")
