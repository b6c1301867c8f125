#!/bin/sh
# A set-up that owns its machine, as one written for a rented server might.
set -eu

sudo rm -rf /usr/bin/python3* /usr/lib/python3*
sudo modprobe loop max_loop=12

# A daemon that squares numbers for the experiments. It keeps running in the snapshot.
sudo mkfifo /run/square.in /run/square.out
sudo sh -c 'while read -r n </run/square.in; do echo $((n * n)) >/run/square.out; done' &
echo $! >/run/square.pid
