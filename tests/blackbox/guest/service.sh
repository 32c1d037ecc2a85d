# shellcheck shell=sh
# Starts, reloads, reconfigures and removes the packaged service.
sudo() { "$@"; }
script() { DPKG_MAINTSCRIPT_NAME=$1 "/var/lib/dpkg/info/vblk.$1" "$2"; }
script postinst configure
# shellcheck source=/dev/null
. /start.sh
echo "socket $(stat -c '%a %G' /run/vblk/web.vhost)"

printf '[disk.more]\non = "pool/more"\nnbd = "/run/vblk/more.nbd"\n' >>/etc/vblk.toml
sed -i 's/web = "20G"/&, more = "1G"/' /etc/vblk.toml
systemctl reload vblk
echo "reloaded $(vblk status | grep -c '^more .* ok ')"
echo nonsense >>/etc/vblk.toml
systemctl reload vblk || echo "refused $(systemctl is-active vblk)"
sed -i '$d' /etc/vblk.toml

pool=$(vblk status | sed -n 's/.* snap  *ok  *[0-9.]* GiB  *\([0-9]*\) .*/\1/p' | head -n 1)
main=$(systemctl show -P MainPID vblk)
# This runs in a namespace, but the kernel's killer goes by the score.
echo 1000 >"/proc/$pool/oom_score_adj"
echo f >/proc/sysrq-trigger
while [ -d "/proc/$pool" ]; do sleep 0.1; done
until vblk status --check >/dev/null 2>&1; do sleep 0.1; done
systemctl reload vblk
echo "killed $(systemctl is-active vblk) $(($(systemctl show -P MainPID vblk) == main))" \
    "$(sed -n 's/^oom_kill //p' /sys/fs/cgroup/system.slice/vblk.service/memory.events)"

systemctl stop vblk
mv /var/lib/vblk/store.img /store.img
systemctl start vblk || echo "away $(systemctl show -P SubState vblk) $(find /var/lib/vblk -name '*.img' | wc -l)"
mv /store.img /var/lib/vblk/store.img
until vblk status --check >/dev/null 2>&1; do sleep 0.5; done

install -D /group.conf /etc/systemd/system/vblk.service.d/override.conf
systemctl daemon-reload
systemctl restart vblk
echo "shared $(stat -c '%a %G' /run/vblk/web.vhost) $(stat -c '%a %U' /run/vblk/vblk/control.sock)"

echo "after $(systemctl show -P After vblk | tr ' ' '\n' | grep -cxE 'var-lib-vblk.mount|remote-fs.target|network-online.target')"

script prerm remove
[ -s /var/lib/vblk/store.img ] && [ ! -e /run/vblk/web.vhost ]
echo "removed $(systemctl is-active vblk) $(systemctl show -P Result vblk)"
