#!/bin/busybox sh
# shellcheck shell=dash
# The RISC-V guest's first process: sums the start of its disk, and copies that further on.
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
until [ -b /dev/nvme0n1 ]; do sleep 1; done
dd if=/dev/nvme0n1 of=/start bs=1M count=2 && crc32 /start
dd if=/start of=/dev/nvme0n1 bs=1M seek=4 conv=fsync && echo copied
poweroff -f
