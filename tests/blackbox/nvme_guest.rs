//! Linux's own NVMe drivers, and the firmware, on the virtual controller.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vblk_testkit::{DEADLINE, MIB, Machine, Nbd, Stack, assert_says, noise, reserve_port};

use crate::{FULL_STACK, SNAP, small, stack, started};

/// The end of the line that `up` prints for an endpoint.
fn usage(stack: &mut Stack, kind: &str) -> String {
    let said = stack.supervisor().stdout();
    said.lines()
        .find_map(|line| Some(line.split_once(kind)?.1.split_once(": ")?.1.into()))
        .expect(kind)
}

pub fn vfio_user_device(stack: &mut Stack) -> String {
    usage(stack, "QEMU as NVMe").replace('\'', "")
}

/// The shell commands that connect a guest to the stack's target, and what QEMU needs for that.
pub fn over_tcp(stack: &mut Stack, port: u16) -> (String, &'static str) {
    // QEMU's own network, in which that address is the host's loopback.
    let connect = usage(stack, "NVMe/TCP").replace("127.0.0.1", "10.0.2.2");
    let nqn = connect.rsplit(' ').next().unwrap();
    let attach = format!(
        "mkdir -p /etc/nvme
        cat /proc/sys/kernel/random/uuid >/etc/nvme/hostid
        echo nqn.2014-08.org.nvmexpress:uuid:$(cat /etc/nvme/hostid) >/etc/nvme/hostnqn
        ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
        nvme discover -t tcp -a 10.0.2.2 -s {port} | grep {nqn}
        {connect} --hdr-digest --data-digest --reconnect-delay 1"
    );
    (attach, "-netdev user,id=net,ipv6=off -device virtio-net-pci,netdev=net,romfile=")
}

fn check_reports(lines: &[String], is_pci: bool) {
    let report = |name: &str| -> Value {
        let text = lines.iter().find_map(|line| line.strip_prefix(name)).expect(name);
        text.parse().expect(text)
    };
    let number =
        |value: &Value| value.as_f64().or(value.as_str().and_then(|it| it.parse().ok())).unwrap();
    let (controller, namespace, health) = (report("id-ctrl"), report("id-ns"), report("smart-log"));
    let text = |key: &str| controller[key].as_str().unwrap().trim();
    assert_eq!([text("sn"), text("mn"), text("fr")], ["web", "vblk", env!("CARGO_PKG_VERSION")]);
    assert_eq!([&controller["ver"], &controller["nn"], &controller["oncs"]], [0x10400, 1, 0xd]);
    assert_eq!(controller["oacs"], if is_pci { 0x100 } else { 0 });
    assert_eq!(namespace["nsze"], (128 - 16) << 11);
    assert_eq!([&namespace["noiob"], &namespace["npwg"], &namespace["npwa"]], [128, 127, 127]);
    assert_eq!(
        [&health["critical_warning"], &health["temperature"], &health["avail_spare"]],
        [0, 298, 100]
    );
    assert!(
        number(&health["data_units_written"]) > 36.0
            && number(&health["host_read_commands"]) > 50.0
    );
    assert_eq!(number(&health["media_errors"]), 0.0);
    assert_eq!(report("error-log")["errors"].as_array().unwrap().len(), 16);
    assert_says(&report("fw-log").to_string(), &[env!("CARGO_PKG_VERSION")]);

    let uuid = text("subnqn").rsplit(':').next().unwrap();
    assert_says(&report("ns-descs").to_string(), &[uuid]);
}

/// `attach` is the shell function that gets the guest its disk.
fn linux_uses_ext4(mut stack: Stack, attach: &str, qemu_args: &str, is_pci: bool) {
    let mut guest = Machine {
        script: &format!("attach() {{ {attach}; }}\n{}", include_str!("guest/nvme.sh")),
        modules: &["ext4", "nvme", "nvme-tcp", "virtio_net"],
        programs: &["fio", "nvme", "mke2fs"],
        qemu_args: &format!("{qemu_args} -action reboot=reset"),
        cpus: 3,
        mib: 1024,
        ..Machine::default()
    }
    .boot();
    let uuid = guest.hear("made");
    assert_eq!([guest.hear("queues"), guest.hear("chunk")], ["4", "128"]);
    guest.hear_more("verified", 1);
    // fio takes a while to start, so wait for its requests.
    let under_load = || {
        let calls = stack.calls("secret");
        vblk_testkit::wait_until("requests", || stack.calls("secret") > calls + 50);
    };
    for victim in ["secret", "router"] {
        under_load();
        stack.freeze_and_kill(victim);
    }
    under_load();
    guest.tell("reset");
    guest.hear("reset");
    guest.hear_more("verified", 1);
    guest.tell("stop");
    guest.hear("stopped");
    guest.hear("rebooting");
    check_reports(&guest.said("json"), is_pci);
    assert_says(&guest.said("effects")[0], &["Dataset Management"]);

    assert_eq!(guest.hear("kept"), uuid);
    guest.hear("exit");
    let refusals = guest.said("refused");
    assert_says(&refusals[0], &["Compare Failure"]);
    refusals[1..].iter().for_each(|it| assert_says(it, &["Invalid Command Opcode"]));
    assert_eq!(refusals.len(), 5);
    guest.finish();
    stack.down();
}

#[test]
#[ignore = "needs QEMU 10.1, a guest kernel, fio, nvme-cli and e2fsprogs"]
fn linux_uses_ext4_over_vfio_user() {
    let stack = stack(FULL_STACK);
    stack.set("disk.web.vfio_user = 'web.vfio'");
    let mut stack = started(stack);
    let device = vfio_user_device(&mut stack);
    linux_uses_ext4(stack, ":", &device, true);
}

#[test]
#[ignore = "needs QEMU, a guest kernel, fio, nvme-cli and e2fsprogs"]
fn linux_uses_ext4_over_nvme_tcp() {
    let (stack, (address, _reserved)) = (stack(FULL_STACK), reserve_port());
    stack.set(&format!("disk.web.nvme_tcp = '{address}'"));
    let mut stack = started(stack);
    let (attach, network) = over_tcp(&mut stack, address.port());
    // An emulated guest can take more than Linux's own 5 s to stop its queues, and is silent then.
    linux_uses_ext4(stack, &format!("{attach} --keep-alive-tmo 60"), network, false);
}

#[test]
#[ignore = "needs QEMU 10.1"]
fn the_firmware_boots_from_the_disk_over_vfio_user() {
    let mut stack = started(small(&[crate::CRYPT, "disk.web.vfio_user = 'web.vfio'"]));
    // mov al, 42; out 0xf4, al; hlt
    let mut sector = [0xb0, 42, 0xe6, 0xf4, 0xf4].to_vec();
    sector.resize(510, 0);
    stack.nbd("web.nbd").write(0, &[&sector[..], &[0x55, 0xaa]].concat()).unwrap();
    let device = vfio_user_device(&mut stack);
    let qemu = stack
        .tool("qemu-system-x86_64 -accel tcg -nodefaults -no-reboot -display none -boot reboot-timeout=0")
        .args("-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=128M,share=on")
        .args(&format!("{device} -device isa-debug-exit,iobase=0xf4"));
    assert_eq!(qemu.run().fails(42 << 1 | 1), "");
    assert_eq!(stack.supervisor().stderr().matches("vfio-user").count(), 0);
}

/// Gives QEMU's monitor a command, and waits until the machine is in this state.
fn order(stack: &Stack, command: &str, state: &str) {
    let monitor = UnixStream::connect(stack.path("monitor")).unwrap();
    monitor.set_read_timeout(Some(DEADLINE)).unwrap();
    writeln!(&monitor, "{command}\ninfo status").unwrap();
    let mut lines = BufReader::new(&monitor).lines().map(Result::unwrap);
    assert_says(&lines.find(|line| line.contains("VM status")).unwrap(), &[state]);
}

#[test]
#[ignore = "needs QEMU 10.1, a guest kernel and nvme-cli"]
fn a_guest_waits_for_space_through_pauses_and_its_own_timeouts() {
    let (stack, (address, _reserved)) = (small(&[SNAP, "file.a.size = '8M'"]), reserve_port());
    stack.set(&format!(
        "snap.pool.volumes = {{ pci = '4M', tcp = '4M', filler = '16M' }}
        disk.pci = {{ on = 'pool/pci', vfio_user = 'pci.vfio' }}
        disk.tcp = {{ on = 'pool/tcp', nvme_tcp = '{address}' }}
        disk.filler = {{ on = 'pool/filler', nbd = 'filler.nbd' }}"
    ));
    let mut stack = started(stack);
    let mut nbd = stack.nbd("filler.nbd");
    nbd.send(Nbd::WRITE, 0, 0, 8 * MIB, &noise(1, 8 * MIB)).unwrap();
    stack.wait_for_state("pool", "full");
    let (device, (attach, network)) =
        (vfio_user_device(&mut stack), over_tcp(&mut stack, address.port()));
    let monitor = format!("-monitor unix:{},server,wait=off", stack.path("monitor").display());
    let mut guest = Machine {
        script: &format!("attach() {{ {attach}; }}\n{}", include_str!("guest/full.sh")),
        disks: &[&stack.path("web.vhost")],
        // ext4 brings the CRC that the digests need.
        modules: &["ext4", "nvme", "nvme-tcp", "virtio_net"],
        programs: &["nvme"],
        qemu_args: &format!("{device} {network} {monitor}"),
        cpus: 1,
        ..Machine::default()
    }
    .boot();
    assert_ne!(guest.hear("waiting"), "0");
    order(&stack, "stop", "paused");
    order(&stack, "cont", "running");
    order(&stack, "stop", "paused");
    stack.set("file.a.size = '64M'");
    stack.run("reload").ok();
    nbd.reply(0).unwrap();
    order(&stack, "cont", "running");
    guest.finish();
}

#[test]
#[ignore = "needs QEMU 10.1 and a guest kernel"]
fn a_guest_works_with_virtio_mem_and_without_indirect_descriptors() {
    let mut stack = started(small(&["disk.web.vfio_user = 'web.vfio'"]));
    let device = vfio_user_device(&mut stack);
    let mut guest = Machine {
        script: include_str!("guest/memory.sh"),
        disks: &[&stack.path("web.vhost")],
        modules: &["nvme", "virtio_mem"],
        // Linux does without indirect descriptors whenever it has no memory for their table.
        qemu_args: &format!(
            "{device} -global vhost-user-blk-pci.indirect_desc=off -m 512M,maxmem=3G
            -object memory-backend-memfd,id=more,size=2G,share=on,reserve=off
            -device virtio-mem-pci,memdev=more,requested-size=1200M"
        ),
        kernel_args: "memhp_default_state=online transparent_hugepage=never",
        cpus: 1,
        ..Machine::default()
    }
    .boot();
    assert_eq!(guest.hear("segments"), "126");
    guest.hear("plugged");
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", stack.pid("router"))).unwrap();
    assert!(maps.matches("memory-backend-memfd").count() > 509);
    guest.tell("stop");
    guest.finish();
}
