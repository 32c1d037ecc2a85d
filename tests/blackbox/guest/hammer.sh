# shellcheck shell=sh
# A verifying load on the raw disk, from both CPUs, until the host says stop. All I/O is direct.
# Each worker keeps a copy of its area in memory, so a write that was acknowledged and then lost
# is found even if it read back right at first.
area=16 # MiB
head -c 4194304 /dev/urandom >/tmp/noise

worker() {
    trap ': >/tmp/stop' EXIT # the first failure stops everyone
    start=$(($1 * area)) copy=/tmp/copy$1 piece=/tmp/piece$1
    dd if=/dev/zero of="$copy" bs=1M count=$area status=none
    dd if="$copy" of=/dev/vda bs=1M seek=$start oflag=direct status=none
    n=0
    while [ ! -e /tmp/stop ]; do
        n=$((n + 1))
        at=$((n % area))
        # Each piece starts at another byte of the noise, so no two are alike.
        dd if=/tmp/noise of="$piece" bs=1M count=1 iflag=skip_bytes skip=$((n * 2 + $1)) status=none
        case $((n % 3)) in
        0) how='bs=1M' ;;
        1) how='bs=16k' ;;
        2) how='bs=128k conv=fsync' ;;
        esac
        # What is about to be overwritten must still be there.
        check $at
        # shellcheck disable=SC2086 # a list of words
        dd if="$piece" of=/dev/vda $how seek=$((start + at))M oflag=direct,seek_bytes status=none
        dd if="$piece" of="$copy" bs=1M seek=$at conv=notrunc status=none
        check $at
        echo "verified $1 $n"
    done
    for at in $(seq 0 $((area - 1))); do check "$at"; done
}

check() {
    dd if=/dev/vda of="$piece.got" bs=1M skip=$((start + $1)) count=1 iflag=direct status=none
    dd if="$copy" of="$piece.want" bs=1M skip="$1" count=1 status=none
    cmp "$piece.got" "$piece.want"
}

worker 0 &
first=$!
worker 1 &
second=$!
(read -r _ </dev/console && : >/tmp/stop) &
wait $first
wait $second
if dmesg | grep -i -E 'I/O error|is not a head|out of range'; then exit 1; fi
