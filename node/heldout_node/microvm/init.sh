#!/bin/busybox sh
# The guest's start: mount the image under a writable layer, and become the agent.
# If a step fails, this ends, the kernel panics, and QEMU exits.
set -e
/bin/busybox mkdir -p /dev /proc /sys /lower /disk /machine
/bin/busybox mount -t proc proc /proc # through which the shell finds the other programs
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
for module in /modules/*; do
    [ ! -f "$module" ] || insmod "$module"
done
rm -rf /modules
mount -t squashfs -o ro /dev/vda /lower
mount -t ext4 -o noinit_itable,discard /dev/vdb /disk
mkdir -p /disk/upper /disk/work
mount -t overlay -o lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work root /machine
cd /machine
mkdir -p dev proc sys run etc tmp var/tmp home/heldout /dev/shm /dev/pts
chmod 1777 tmp var/tmp
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount -t tmpfs shm /dev/shm
mount -t devpts pts /dev/pts
mount -t tmpfs -o mode=755 run run
mount -o rbind /dev dev
mount -o bind /proc proc
mount -o bind /sys sys
ip link set lo up
# The image becomes the root of all that enters it, while this process keeps the initramfs.
mount -o move . /
until set -- /dev/vport*p1 && [ -e "$1" ]; do sleep 0.05; done
exec /usr/bin/python3 -I -S -B -X utf8 -c \
    'import sys; sys.path.append("/"); from microvm.agent import main; main(sys.argv[1])' "$1"
