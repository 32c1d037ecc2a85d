# shellcheck shell=sh
# Makes ext4 and keeps it busy until the host says stop. Every file under kept/ is announced with
# its checksum once it is durable; the checksum is of what was meant, not of what reads back.

# The features are spelled out so that they do not depend on the host's e2fsprogs.
/host/mke2fs -q -F -b 4096 -I 256 /dev/vda \
    -O none,has_journal,extent,flex_bg,metadata_csum,dir_index,filetype,sparse_super,large_file
mount -t ext4 -o discard,errors=remount-ro /dev/vda /mnt
cd /mnt || exit
mkdir kept churn

keep() {
    head -c "$2" /dev/urandom >/tmp/data
    dd if=/tmp/data of="kept/$1" bs=64k conv=fsync status=none
    sync kept
    sum=$(md5sum </tmp/data)
    echo "${sum%% *}  kept/$1" >>/tmp/manifest
    echo "synced ${sum%% *}  kept/$1"
}

keeper() {
    trap ': >/tmp/stop' EXIT # the first failure stops everyone
    n=0
    while [ ! -e /tmp/stop ]; do
        n=$((n + 1))
        # Large at first, then small, so that a slow host cannot let the disk fill up.
        keep $n $((n < 40 ? n * 7919 % 97 * 10007 : 100))
    done
}

# Unsynced creating, renaming and deleting, to keep the journal and discards in motion.
churner() {
    trap ': >/tmp/stop' EXIT
    while [ ! -e /tmp/stop ]; do
        mkdir churn/new
        for name in a b c d; do head -c 300000 /tmp/out >churn/new/$name; done
        rm -rf churn/old
        mv churn/new churn/old
    done
}

keeper &
keeping=$!
churner &
churning=$!
(read -r _ </dev/console && : >/tmp/stop) &
wait $keeping
wait $churning

# Overwrite a file in place and add one: the snapshot must see neither.
dd if=/dev/urandom of=/tmp/data bs="$(stat -c %s kept/1)" count=1 iflag=fullblock status=none
dd if=/tmp/data of=kept/1 bs=64k conv=notrunc status=none
sed -i "1s/^[0-9a-f]*/$(md5sum </tmp/data | cut -d ' ' -f 1)/" /tmp/manifest
keep last 1000000
for name in a b c d; do
    echo "$(head -c 300000 /tmp/out | md5sum | cut -d ' ' -f 1)  churn/old/$name" >>/tmp/manifest
done
cp /tmp/manifest manifest
fstrim /mnt
cd /
umount /mnt
echo "manifest $(md5sum </tmp/manifest)"
