#!/bin/sh
# A plug-in for nbdkit that serves far.img, but cannot read the third block of a mirror on it.
bad=$((1024 * 1024 + 8192))
case $1 in
get_size) stat -c %s far.img ;;
can_write) ;;
pread)
    if [ "$4" -le $bad ] && [ $(($4 + $3)) -gt $bad ]; then
        echo EIO >&2
        exit 1
    fi
    dd if=far.img skip="$4" count="$3" iflag=skip_bytes,count_bytes bs=128K status=none
    ;;
pwrite) dd of=far.img seek="$4" oflag=seek_bytes conv=notrunc bs=128K status=none ;;
*) exit 2 ;;
esac
