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

install -D /group.conf /etc/systemd/system/vblk.service.d/override.conf
systemctl daemon-reload
systemctl restart vblk
echo "shared $(stat -c '%a %G' /run/vblk/web.vhost) $(stat -c '%a %U' /run/vblk/vblk/control.sock)"

script prerm remove
[ -s /var/lib/vblk/store.img ] && [ ! -e /run/vblk/web.vhost ]
echo "removed $(systemctl is-active vblk) $(systemctl show -P Result vblk)"
