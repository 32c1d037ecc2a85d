# shellcheck shell=sh
# Checks every file that fill.sh left against its manifest.
mount -t ext4 /dev/vda /mnt
echo "manifest $(md5sum </mnt/manifest)"
(cd /mnt && md5sum -c manifest >/tmp/report) || { grep -v 'OK$' /tmp/report; exit 1; }
[ "$(grep -c 'OK$' /tmp/report)" = "$(find /mnt/kept /mnt/churn -type f | wc -l)" ]
umount /mnt
