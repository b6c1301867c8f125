#!/bin/sh
# experiment.sh NUMBER: ask the set-up's daemon for a square, and its kernel module for a setting.
set -eu

square=0 loops=0
if [ -p /run/square.in ]; then
    echo "$1" >/run/square.in
    read -r square </run/square.out
fi
[ ! -d /sys/module/loop ] || read -r loops </sys/module/loop/parameters/max_loop

# Each experiment leaves a file, and counts those of all experiments so far.
touch "/var/experiment-$1"
set -- /var/experiment-*

date +%s >/out/clock
od -An -N16 -tx1 /dev/urandom >/out/random
uname -r >/out/kernel
command -v python3 >/out/python || true
echo "{\"square\": $square, \"loops\": $loops, \"experiments\": $#}" >/out/metrics.json
