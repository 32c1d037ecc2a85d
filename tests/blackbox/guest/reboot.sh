# shellcheck shell=sh
# Counts its boots on the disk, and reboots with writes in flight until it has seen three.
boots=$(($(dd if=/dev/vda bs=512 count=1 iflag=direct status=none | tr -d '\0') + 1))
printf %s $boots | dd of=/dev/vda bs=512 conv=sync oflag=direct status=none
for job in 1 2 3 4; do
    while :; do dd if=/dev/zero of=/dev/vda bs=1M seek=$((job * 4)) count=4 oflag=direct status=none; done &
done
sleep 0.5
echo "boot $boots"
[ $boots -ge 3 ] || reboot -nf
wait
