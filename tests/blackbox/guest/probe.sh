# shellcheck shell=sh
# Reports what the guest's driver makes of the raw disk.
disk=/sys/block/vda
# One column of the disk's statistics (the kernel's Documentation/block/stat.rst).
count() { awk "{ print \$$1 }" $disk/stat; }

echo "serial $(cat $disk/serial)"
set -- $disk/mq/*
echo "queues $#"

# Write on one CPU's queue and read on the other's.
head -c 4194304 /dev/urandom >/tmp/out
reads=$(count 1) writes=$(count 5)
taskset 1 dd if=/tmp/out of=/dev/vda bs=1M oflag=direct status=none
taskset 2 dd if=/dev/vda of=/tmp/in bs=1M count=4 iflag=direct status=none
echo "requests $(($(count 5) - writes)) $(($(count 1) - reads))"
cmp /tmp/out /tmp/in

blkdiscard -o 1048576 -l 2097152 /dev/vda
echo "discarded $(count 14)"
