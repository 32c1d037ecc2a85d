# shellcheck shell=sh
# Boots systemd, with no units but the package's and one that runs /service.sh.
units=/etc/systemd/system
mkdir -p $units /run
printf 'root:x:0:0::/:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nkvm:x:100:\n' >/etc/group
echo ID=test >/etc/os-release
for target in sysinit basic multi-user shutdown; do echo '[Unit]' >$units/$target.target; done
mkdir $units/service.d
printf '[Service]\nStandardOutput=file:/dev/console\n' >$units/service.d/console.conf
cat >$units/test.service <<END
[Unit]
DefaultDependencies=no
[Service]
ExecStart=/bin/sh -c '/bin/sh -eu /service.sh; echo \$\$? >/verdict'
Environment=PATH=/host:/usr/bin:/bin
END
container='test' unshare -pfm --mount-proc /lib/systemd/systemd --unit=test.service \
    --log-target=console --log-level=warning --show-status=no </dev/null &
until [ -s /verdict ]; do sleep 1; done
exit "$(cat /verdict)"
