"""What the lab's virtual machine runs: its initrd, and then the script that makes it a node.

The machine has no disk. It mounts the lab's /usr and /etc read-only, and /run/lab, over 9p.
"""

import shutil
from pathlib import Path

from heldout_images import machines, tools
from heldout_node.root.attest import EVENT_LOG
from heldout_simulate.lab import etc, layout

_MODULES = ("virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay", "fuse")
# Apptainer cannot leave a root that is the initrd itself, so the root becomes a tmpfs.
_INIT = f"""\
#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod "$module"; done
share() {{
    /busybox mkdir -p "/new$2"
    /busybox mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "/new$2"
}}
/busybox mkdir /new
/busybox mount -t tmpfs -o mode=755 root /new
/busybox mkdir /new/run /new/dev
/busybox mount -t devtmpfs dev /new/dev
/busybox mount -t tmpfs -o mode=755,nosuid,nodev run /new/run
share usr /usr ro,cache=loose
share etc /lab/etc ro,cache=loose
share own /lab/own rw
share lab {layout.SHARED} rw,nosuid,nodev
for name in bin sbin lib lib64; do /busybox ln -s usr/$name /new/$name; done
/busybox cp /busybox /new/lab
exec /busybox switch_root /new /lab/busybox sh /lab/own/start
"""
_START = """\
set -e
export PATH={path}
cd /
mkdir -p proc sys etc root tmp var/tmp var/log lab/upper lab/work dev/shm dev/pts run/sshd
chmod 1777 tmp var/tmp
ln -s /run var/run
mount -t overlay -o lowerdir=/lab/etc,upperdir=/lab/upper,workdir=/lab/work etc etc
mount -t proc -o nosuid,nodev,noexec,{proc_options} proc proc
mount -t sysfs sys sys
mount -t securityfs security sys/kernel/security
mount -t cgroup2 cgroup sys/fs/cgroup
mount -t devpts pts dev/pts
mount -t tmpfs -o mode=1777,nosuid,nodev shm dev/shm
mount -t tmpfs -o mode=755 slurm {slurm_state}
mount --make-rshared /
hostname {node}
ip link set lo up
ip address add {address}/24 dev eth0
ip link set eth0 up

# What udev and systemd would have done.
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
chmod 666 dev/fuse
chgrp {runner} dev/tpmrm0
chmod 660 dev/tpmrm0
{folders}
mkdir sys/fs/cgroup/system.slice sys/fs/cgroup/init.scope
for folder in sys/fs/cgroup sys/fs/cgroup/system.slice; do
    # Slurm 22.05 overlooks the last controller that a cgroup lists, so that is not memory.
    echo +cpuset +cpu +memory +pids >$folder/cgroup.subtree_control
done
echo 1 >sys/fs/cgroup/init.scope/cgroup.procs

cp -p lab/own/config/* {config}
cat {event_log} >lab/own/event-log
sed -i 's/^root:[^:]*/root:*/' etc/shadow
/usr/sbin/sshd -f /lab/own/sshd_config -E {log}/sshd-{node}.log
mkdir {munge}
cp -p lab/own/munge.key {munge}
munged --key-file={munge}/munge.key --seed-file={munge}/seed --log-file={munge}/log
slurmd
touch lab/own/up
while true; do sleep 3600 & wait; done
"""


def initrd(kernel: machines.Kernel) -> Path:
    """The initrd. It is kept in the cache, so that every lab measures the same bytes."""
    modules, busybox = kernel.load_order(_MODULES), machines.busybox()

    def fill(entry: Path) -> None:
        (root := entry / "root").mkdir()
        (root / "modules").mkdir()
        for number, module in enumerate(modules):
            shutil.copy(module, root / f"modules/{number:02}-{module.name}")
        shutil.copy(busybox, root)
        etc.write(root / "init", _INIT, 0o755)
        with open(entry / "initrd", "wb") as archive:
            pack = "find . | ./busybox cpio -o -H newc"
            tools.call(["sh", "-c", pack], "make an initrd", cwd=root, output=archive)
        shutil.rmtree(root)

    name = tools.entry_name("lab-initrd", _INIT, *map(str, [busybox, *modules]))
    return tools.cached(name, fill) / "initrd"


def start_script() -> str:
    """What the machine's process 1 runs once it has its root."""
    folders = map(str.split, etc.shipped_lines("tmpfiles.conf"))
    return _START.format(
        path=tools.SYSTEM_PATH,
        proc_options=etc.proc_options(),
        slurm_state=layout.SLURM_STATE / layout.MACHINE_NODE,
        node=layout.MACHINE_NODE,
        address=layout.NODES[layout.MACHINE_NODE],
        runner=layout.RUNNER_ACCOUNT,
        folders="\n".join(f"mkdir -m {mode} {folder}" for _, folder, mode, *_ in folders),
        config=layout.CONFIG,
        event_log=EVENT_LOG,
        log=layout.LOG,
        munge=layout.MUNGE,
    )
