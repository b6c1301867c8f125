"""Imitates GPUs on a lab's nodes: device files, the drivers' files, and Slurm's count of them.

No GPU is behind them. GPU 0 is a second /dev/null and GPU 1 a second /dev/zero, so that a test can
tell which one a container got.
"""

from heldout_simulate.lab import layout

DRIVER = "570.86.15"
NVIDIA_MODEL, AMD_MODEL = "NVIDIA H100 80GB HBM3", "AMD Instinct MI300X"
ADDRESSES = ("0000:3b:00.0", "0000:86:00.0")
BRIDGES = ("0000:3a:00.0", "0000:85:00.0")
GROUP = 62044  # of the device files, if their mode is 0660
VENDOR_FILES = ("glvnd/egl_vendor.d/10_nvidia.json", "nvidia/nvoptix.bin")

# All of this happens in the node's own mount namespace, and leaves the host's files alone.
_PREPARE = f"""
mkdir /run/imitated; mount -t tmpfs -o mode=755 none /run/imitated; cd /run/imitated; umask 022
cover() {{
    mkdir -p "upper$1" "work$1"
    mount -t overlay -o "lowerdir=$1,upperdir=upper$1,workdir=work$1" none "$1"
}}
mkdir dev dev/pts dev/shm proc
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/fuse /dev/ptmx dev
cp -a /dev/fd /dev/stdin /dev/stdout /dev/stderr dev
mount --rbind /dev/pts dev/pts; mount --rbind /dev/shm dev/shm; mount --rbind dev /dev
# The kernel lets a container mount /proc only while one is mounted with nothing on top of it.
mount -t proc -o hidepid=2 none proc; mount -t tmpfs none /proc/driver
mkdir -p sys/devices/system sys/fs/cgroup sys/class/net/eth0 sys/class/pci_bus sys/bus/pci/devices
for part in cpu node; do
    mkdir sys/devices/system/$part; mount --bind /sys/devices/system/$part sys/devices/system/$part
done
mount --rbind /sys/fs/cgroup sys/fs/cgroup; mount --rbind sys /sys
pci() {{  # PATH CLASS
    mkdir -p "/sys/devices/$1"; echo "$2" >"/sys/devices/$1/class"
    echo secret >"/sys/devices/$1/config"; ln -s "../../../devices/$1" /sys/bus/pci/devices
}}
gpu() {{  # BRIDGE ADDRESS
    bridge=pci${{1%:*}}/$1; pci $bridge 0x060400; pci $bridge/$2 0x030200
    bus=devices/$bridge/pci_bus/${{2%:*}}; mkdir -p /sys/$bus
    echo 3 >/sys/$bus/cpuaffinity; ln -s ../../$bus /sys/class/pci_bus
}}
gpu {BRIDGES[0]} {ADDRESSES[0]}; gpu {BRIDGES[1]} {ADDRESSES[1]}
pci pci0000:00/0000:00:1f.6 0x020000
cover /usr/share; mount -t tmpfs none /var/cache
"""
_NVIDIA = f"""
mknod -m 666 /dev/nvidia0 c 1 3; mknod -m 666 /dev/nvidia1 c 1 5
for name in nvidiactl nvidia-uvm nvidia-uvm-tools nvidia-modeset; do
    mknod -m 666 /dev/$name c 1 3
done
mkdir /dev/nvidia-caps /sys/module /sys/module/nvidia; echo live >/sys/module/nvidia/initstate
minor=0
for address in {" ".join(ADDRESSES)}; do
    mkdir -p /proc/driver/nvidia/gpus/$address
    printf 'Model: \\t\\t {NVIDIA_MODEL}\\nBus Location: \\t %s\\nDevice Minor: \\t %s\\n' \\
        $address $minor >/proc/driver/nvidia/gpus/$address/information
    minor=$((minor + 1))
done
echo 'NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER}  Thu Jan 23' \\
    >/proc/driver/nvidia/version
for name in {" ".join(VENDOR_FILES)}; do install -D -m 644 /etc/hosts /usr/share/$name; done
install /bin/true /usr/bin/nvidia-smi
# A small library whose own name is as long as the driver's.
mkdir lib
sed s/libutil.so.1/libcuda.so.1/g /usr/lib/*-linux-*/libutil.so.1 >lib/libcuda.so.{DRIVER}
ldconfig -n lib; ldconfig -X -C /run/imitated/ld.so.cache /run/imitated/lib
mount --bind ld.so.cache /etc/ld.so.cache
"""
_AMD = f"""
mkdir /dev/dri; mknod -m 666 /dev/dri/renderD128 c 1 3; mknod -m 666 /dev/dri/renderD129 c 1 5
mknod -m 666 /dev/kfd c 1 3; mknod -m 666 /dev/dri/card0 c 1 3
nodes=/sys/devices/virtual/kfd/kfd/topology/nodes; mkdir -p $nodes/0 /sys/class/kfd /sys/class/drm
ln -s ../../devices/virtual/kfd/kfd /sys/class/kfd; echo 'simd_count 0' >$nodes/0/properties
mkdir -p /sys/module/amdgpu; echo 6.8.5 >/sys/module/amdgpu/version
minor=128
for address in {" ".join(ADDRESSES)}; do
    device=$(realpath /sys/bus/pci/devices/$address); echo '{AMD_MODEL}' >$device/product_name
    mkdir -p $nodes/$((minor - 127)) $device/drm/renderD$minor
    printf 'simd_count 1216\\ndrm_render_minor %s\\n' $minor >$nodes/$((minor - 127))/properties
    ln -s ../../../$address $device/drm/renderD$minor/device
    ln -s ../..${{device#/sys}}/drm/renderD$minor /sys/class/drm
    minor=$((minor + 1))
done
"""


def on_nodes(lab, script):
    for node in layout.NODES:
        lab.sh(script, node)


def tell_slurm(lab):
    """Have Slurm believe that each node has two GPUs, whatever is there."""
    lab.sh("mknod /run/lab/gpu0 c 1 3; mknod /run/lab/gpu1 c 1 5")
    lab.restart_slurm(
        r"sed -i 's/^NodeName=n1,n2 /GresTypes=gpu\n&Gres=gpu:2 /' slurm.conf"
        "\necho 'Name=gpu File=/run/lab/gpu[0-1]' >gres.conf"
    )


def imitate(lab, vendor):
    """Give each node two GPUs of this vendor, `nvidia` or `amd`, for the rest of the lab's life."""
    on_nodes(lab, _PREPARE + {"nvidia": _NVIDIA, "amd": _AMD}[vendor])
