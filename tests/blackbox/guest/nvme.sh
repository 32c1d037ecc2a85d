# shellcheck shell=sh
# Uses ext4 on the only NVMe disk, over two boots. The test defines `attach` ahead of this.
export PATH=/host:"$PATH"
disk=/dev/nvme0n1
# Linux sends from the process that makes a request, and signals it if the target has just gone.
trap '' PIPE
# Linux's NVMe/TCP worker spins at nice -20 while a process on its CPU is in the middle of sending.
# At an ordinary priority that process gets 1% of the CPU, and its requests can time out.
renice -n -20 -p $$
attach
until [ -b $disk ]; do sleep 0.1; done

# Its first argument names its files, and the others go to fio.
load() {
    name=$1
    shift
    fio --name="$name" --directory=/mnt --numjobs=3 --size=6M --ioengine=libaio --direct=1 --iodepth=16 \
        --cpus_allowed=0-2 --cpus_allowed_policy=split --rw=randwrite --bssplit=4k/60:68k/30:1m/10 \
        --verify=crc32c --verify_fatal=1 --verify_state_save=0 --eta=never --output=/tmp/fio.log "$@"
}

report() {
    echo "json $1 $(nvme "$@" -o json | tr -d '\n')"
}

if mount -t ext4 $disk /mnt 2>/dev/null; then
    load kept --verify_only
    echo "kept $(cat /sys/block/nvme0n1/uuid)"
    umount /mnt
    nvme write-zeroes $disk -s 8 -c 15
    dd if=$disk of=/tmp/zeros bs=512 skip=8 count=16 iflag=direct status=none
    head -c 8192 /dev/zero | cmp - /tmp/zeros
    nvme compare $disk -s 8 -c 15 -z 8192 -d /tmp/zeros
    for refused in "compare $disk -s 2 -c 15 -z 8192 -d /tmp/zeros" "format $disk --force" \
        'fw-commit /dev/nvme0 -s 1 -a 1' 'security-recv /dev/nvme0' 'admin-passthru /dev/nvme0 -o 0xc0'; do
        # shellcheck disable=SC2086 # a list of words
        echo "refused $(nvme $refused 2>&1 | tr -d '\n')"
    done
else
    /host/mke2fs -q -t ext4 $disk
    mount -t ext4 $disk /mnt
    echo "made $(cat /sys/block/nvme0n1/uuid)"
    echo "queues $(cat /sys/class/nvme/nvme0/queue_count)"
    echo "chunk $(cat /sys/block/nvme0n1/queue/chunk_sectors)"
    (while [ ! -e /tmp/stop ]; do load busy --fsync=64 && echo "verified once" || exit 1; done) &
    busy=$!
    while read -r order </dev/console && [ "$order" != stop ]; do
        nvme reset /dev/nvme0
        echo "reset done"
    done
    : >/tmp/stop
    wait $busy
    echo "stopped now"
    load kept
    fstrim /mnt
    for command in id-ctrl smart-log error-log fw-log; do report $command /dev/nvme0; done
    echo "effects $(nvme effects-log /dev/nvme0 --csi 0 | tr -d '\n')"
    for command in id-ns ns-descs; do report $command $disk; done
    umount /mnt
    if dmesg | grep -E 'I/O error|EXT4-fs error|timeout'; then exit 1; fi
    # The next boot is another host, which may write only once this one has expired.
    if grep -q tcp /sys/class/nvme/nvme0/transport; then
        nvme set-feature /dev/nvme0 --feature-id 0x0f --value 2000
    fi
    echo "rebooting now"
    reboot -f
fi
