# shellcheck shell=sh
# Verifies writes to an NBD and an NVMe/TCP disk until it is told to stop. The test defines `attach`.
export PATH=/host:"$PATH"
# Linux's NVMe/TCP worker spins at nice -20 while a process on its CPU is in the middle of sending.
renice -n -20 -p $$
attach
until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
echo "controller $(cat /sys/class/nvme/nvme0/cntlid)"

# Each round writes other data than the last, so a write that is lost or done twice shows.
load() {
    round=0
    while [ ! -e /tmp/stop ]; do
        round=$((round + 1))
        head -c 2097152 /dev/urandom >"/tmp/$1"
        size=$((4096 << round % 3 * 4))
        for half in 0 1; do
            at=$((half * 1048576 / size))
            dd if="/tmp/$1" of="/dev/$1" bs=$size skip=$at seek=$at count=$((1048576 / size)) \
                oflag=direct status=none &
        done
        wait
        dd if="/dev/$1" bs=1M count=2 iflag=direct status=none | cmp - "/tmp/$1"
        echo "verified-$1 $round"
    done
}
load vda &
vda=$!
load nvme0n1 &
nvme0n1=$!
read -r _ </dev/console
: >/tmp/stop
wait $vda
wait $nvme0n1
if dmesg | grep -i -E 'I/O error|reconnect|error recovery|timeout'; then exit 1; fi
echo "still $(cat /sys/class/nvme/nvme0/cntlid)"
