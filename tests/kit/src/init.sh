#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: sets the machine up, runs the test's script and reports how it ended.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /mnt /proc /sys /tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
stty -echo
# Drivers for instructions that the emulated CPU lacks refuse to load, which does no harm.
for module in /modules/*; do insmod "$module"; done

echo
sh -eu -o pipefail /test.sh
status=$?
[ $status = 0 ] || dmesg | tail -n 30
echo "exit $status"
# Changing a setting waits until the console has sent everything.
stty echo
poweroff -f
