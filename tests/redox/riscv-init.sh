#!/bin/busybox sh
# shellcheck shell=dash
# The RISC-V guest's first process. tests/redox/guest/src/vm.rs awaits each line that it prints, and
# then checks the disk.
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
disk=/dev/nvme0n1
until [ -b $disk ]; do sleep 1; done

dd if=$disk of=/start bs=1M count=2 && crc32 /start
dd if=/start of=$disk bs=1M seek=4 conv=fsync && echo copied
blkdiscard -o $((6144 << 10)) -l $((512 << 10)) $disk && echo trimmed
# This is also what `blkdiscard -z`, which busybox lacks, comes to: RVVM has no Write Zeroes.
dd if=/dev/zero of=$disk bs=512k seek=13 count=1 conv=fsync && echo zeroed

# Writes each of the first two 128 KiB of the disk at 7 MiB, and reads it back from the disk.
round() {
    for piece in 0 1; do
        dd if=/start of=/piece bs=128k skip=$piece count=1 status=none &&
            dd if=/piece of=$disk bs=128k seek=56 oflag=direct conv=fsync status=none &&
            dd if=$disk of=/back bs=128k skip=56 count=1 iflag=direct status=none &&
            cmp /piece /back || return
    done
}
loop() {
    until [ -e /stop ]; do round || return; done
    round
}
round && {
    loop &
    echo looping
    read -r _
    touch /stop
    wait $! && echo verified
}
poweroff -f
