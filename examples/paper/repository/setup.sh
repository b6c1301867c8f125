#!/bin/sh
# A set-up that takes the machine for its own, as many do.
set -eu

if [ "${HELDOUT_BUILD-}" != 1 ] || [ ! -x /.heldout/bin/sudo ]; then
    echo "This script deletes a system folder. Run it only through heldout build." >&2
    exit 1
fi

sudo mkdir -p /etc/heldout-paper
echo 2 | sudo tee /etc/heldout-paper/classes
sudo rm -rf /usr/share/zoneinfo
