# shellcheck shell=sh
# Serves /dev/vda as Linux's NVMe/TCP target, through a page cache that dies with the guest.
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
mount -t configfs none /sys/kernel/config
cd /sys/kernel/config/nvmet || exit
namespace=subsystems/nqn.2026-01.test:far/namespaces/1
mkdir subsystems/nqn.2026-01.test:far $namespace ports/1
echo 1 >subsystems/nqn.2026-01.test:far/attr_allow_any_host
# Not `buffered_io`, with which the target fails a read of a range that is only partly cached.
losetup /dev/loop0 /dev/vda
printf /dev/loop0 >$namespace/device_path
echo 0b0e1f43-52b6-4a39-9d0c-7e2a1c5d8f10 >$namespace/device_uuid
# Linux has reservations from 6.13 on.
[ ! -e $namespace/resv_enable ] || echo 1 >$namespace/resv_enable
echo 1 >$namespace/enable
echo tcp >ports/1/addr_trtype
echo ipv4 >ports/1/addr_adrfam
echo 10.0.2.15 >ports/1/addr_traddr
echo 4420 >ports/1/addr_trsvcid
ln -s "$PWD/subsystems/nqn.2026-01.test:far" ports/1/subsystems/
echo "serving now"
read -r _ </dev/console
