# shellcheck shell=sh
# Plugs 1,200 MiB of virtio-mem, and then uses a virtio disk and an NVMe disk from scattered pages.
until [ "$(awk '/MemTotal/ { print $2 }' /proc/meminfo)" -gt 1500000 ]; do sleep 0.2; done
until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
echo "segments $(cat /sys/block/vda/queue/max_segments)"
# Freeing every other page leaves few that have a free neighbour.
mkdir /tmp/even /tmp/odd
for number in $(seq 1500); do
    echo >"/tmp/even/$number"
    echo >"/tmp/odd/$number"
done
head -c 4194304 /dev/urandom >/tmp/data
rm -r /tmp/odd
dd if=/tmp/data of=/dev/vda bs=4M oflag=direct status=none
dd if=/dev/nvme0n1 bs=4M count=1 iflag=direct status=none | cmp - /tmp/data
echo "plugged all"
read -r _ </dev/console
