# shellcheck shell=sh
# Waits for disks to reach the size that it is told, in MiB, and writes to their last sector.
# The test defines `attach` ahead of this.
export PATH=/host:"$PATH"
attach
until [ -b /dev/nvme0n1 ] && [ -b /dev/nvme1n1 ]; do sleep 0.1; done
echo "attached all"
while read -r size disks </dev/console; do
    for disk in $disks; do
        until [ "$(cat "/sys/block/$disk/size")" = $((size * 2048)) ]; do sleep 0.1; done
        echo "$disk" | dd of="/dev/$disk" bs=512 seek=$((size * 2048 - 1)) conv=sync,fsync status=none
    done
    echo "grown-$size all"
done
