# shellcheck shell=sh
# Writes to three disks on a pool that is full, and outlasts its own timeouts. The test defines
# `attach` ahead of this.
export PATH=/host:"$PATH"
trap '' PIPE
until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
attach
until [ -b /dev/nvme1n1 ]; do sleep 0.1; done
disks='vda nvme0n1 nvme1n1'
for path in /sys/block/nvme*; do
    if [ -e "$path/queue/io_timeout" ]; then echo 500 >"$path/queue/io_timeout"; fi
done

head -c 1048576 /dev/urandom >/tmp/data
writers=
for disk in $disks; do
    dd if=/tmp/data of="/dev/$disk" bs=1M oflag=direct status=none &
    writers="$writers $!"
done
# By itself Linux makes six attempts.
for controller in nvme0 nvme1; do
    until [ "$(dmesg | grep -c "$controller: .*\(timeout, aborting\|starting error recovery\)")" -ge 8 ]; do
        if dmesg | grep -q 'I/O error'; then exit 1; fi
        sleep 0.3
    done
done
echo "waiting $(awk '{ print $2 }' /sys/block/vda/inflight)"
for writer in $writers; do wait "$writer"; done
for disk in $disks; do
    dd if="/dev/$disk" bs=1M count=1 iflag=direct status=none | cmp - /tmp/data
done
if dmesg | grep 'I/O error'; then exit 1; fi
