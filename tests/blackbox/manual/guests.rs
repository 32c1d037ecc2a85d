//! The ways to attach a disk: `vblk vm`, QEMU by hand, libvirt, and the host's own kernel.

use std::io::ErrorKind;
use std::path::Path;
use std::{fs, thread};

use vblk_testkit::{Drive, Lab, Process, Stack, assert_says, locate, tools_cache, wait_until};

use super::{example, follow, shell, stand_in};
use crate::{CRYPT, OTHER_DISK, VBLK, assert_filled, fill, small, stack, started};

pub const BOOTED: &str = "[booted]";

/// Prints [`BOOTED`] on the serial port, and turns a q35 machine off.
pub fn boot_sector() -> Vec<u8> {
    // The firmware's timer interrupt prints on that port too, so:
    // cli; mov dx, 0x3f8; and for each letter: mov al, letter; out dx, al
    let mut code = vec![0xfa, 0xba, 0xf8, 0x03];
    code.extend(BOOTED.bytes().flat_map(|letter| [0xb0, letter, 0xee]));
    // mov dx, 0x604; mov ax, 0x2000; out dx, ax; hlt
    code.extend([0xba, 0x04, 0x06, 0xb8, 0x00, 0x20, 0xef, 0xf4]);
    code.resize(510, 0);
    [code, vec![0x55, 0xaa]].concat()
}

/// Has the examples' QEMU emulate its CPU, since KVM does not work in every virtual machine that
/// offers it, and do without the network's boot ROM, which is not among the tools.
pub fn emulate(stack: &Stack) {
    let qemu = locate("qemu-system-x86_64");
    let script = format!("exec '{}' -accel tcg -global e1000e.romfile= \"$@\"", qemu.display());
    stand_in(stack, "qemu-system-x86_64", &script);
}

fn bootable(stack: Stack) -> Stack {
    let stack = started(stack);
    stack.nbd("web.nbd").write(0, &boot_sector()).unwrap();
    emulate(&stack);
    stack
}

#[test]
#[ignore = "needs QEMU 10.1"]
fn qemu_boots_by_each_set_up() {
    let stack = bootable(small(&[CRYPT, "disk.web.vfio_user = 'web.vfio'"]));
    for name in ["guests-vm", "guests-qemu", "controller-qemu"] {
        assert_says(&follow(&stack, name), &[BOOTED]);
    }
}

#[test]
#[ignore = "needs QEMU 10.1"]
fn vm_boots_from_its_first_disk_by_any_endpoint_with_any_path() {
    let stack = small(&[
        OTHER_DISK,
        "disk.other = { read_only = true, block_size = 4096, serial = 'a,b' }",
    ]);
    stack.write("c.img", vec![0; 8 << 20]);
    stack.write("seed.img", [0; 512]);
    let stack = bootable(stack);
    let run = |script: &str| Process::spawn(&mut shell(&stack, script)).wait();
    // It is refused until the router has seen the last VMM leave.
    let reload = || wait_until("the reload", || stack.run("reload").code == Some(0));
    stack.unset("disk.web.vhost_user");
    stack.unset("disk.web.nbd");
    for key in ["vhost_user", "vfio_user", "nbd"] {
        stack.set(&format!(r#"disk.web.{key} = "it's a \"{key}\", é=$x%20""#));
        reload();
        let printed = run("vblk vm web other --print -- -m 64").ok();
        assert_says(&printed, &[key, "size=64M", "serial=a,,b,logical_block_size=4096"]);
        for script in ["vblk vm web other -- -m 64 -drive file=seed.img,format=raw", &printed] {
            assert_says(&run(script).ok(), &[BOOTED]);
        }
        stack.unset(&format!("disk.web.{key}"));
    }
    stack.set("disk.web.vdisk = 'web.vdisk'");
    reload();
    assert_says(&run("vblk vm web").fails(1), &["no endpoint", "vhost_user = "]);
    assert_says(&run("vblk vm a").fails(2), &["no [disk.a]; it has ", "other"]);
    assert_says(&run("vblk vm other other").fails(2), &["named twice"]);
    assert_says(&run("vblk vm other -- -m lots").fails(2), &["-m", "lots"]);
    assert_says(
        &run(&format!("PATH=/nowhere '{VBLK}' vm other")).fails(1),
        &["has to be installed"],
    );
}

#[test]
#[ignore = "needs xmllint and libvirt's schemas"]
fn the_libvirt_domain_validates() {
    let (stack, schema) =
        (stack(""), tools_cache().join("other/usr/share/libvirt/schemas/domain.rng"));
    let validate = |xml: &str| {
        stack.write("web.xml", xml);
        stack.tool("xmllint --noout web.xml --relaxng").arg(&schema).run()
    };
    validate(example("guests-libvirt")).ok();
    assert_says(
        &validate(&example("guests-libvirt").replace("reconnect", "retry")).fails(3),
        &["fails"],
    );
}

fn mount_by_nbd_and_connect_by_nvme_tcp() {
    let mut stack = small(&[CRYPT, example("controller-config")]);
    stack.tool("ip link set lo up").ok();
    stack.up();
    stand_in(&stack, "modprobe", r#"[ -d "/sys/module/$1" ]"#);
    let run = |stack: &Stack, script: &str| Process::spawn(&mut shell(stack, script)).wait().ok();
    run(
        &stack,
        "sudo nbd-client -unix web.nbd -name web -C 4 /dev/nbd1; sudo mke2fs -q /dev/nbd1; sudo nbd-client -d /dev/nbd1",
    );
    follow(&stack, "guests-mount");
    fs::write("/mnt/note", "kept").unwrap();
    follow(&stack, "guests-unmount");
    stack.restart();

    let said = stack.supervisor().stdout();
    let uuid = &said.split_once("uuid:").unwrap().1[..36];
    run(
        &stack,
        "mkdir -p /etc/nvme; cd /etc/nvme; cat /proc/sys/kernel/random/uuid >hostid; echo nqn.2014-08.org.nvmexpress:uuid:$(cat hostid) >hostnqn",
    );
    assert_says(&run(&stack, &example("controller-connect").replace("UUID", uuid)), &[uuid]);
    let read = "until [ -b /dev/nvme1n1 ]; do sleep 0.1; done; mount /dev/nvme1n1 /mnt; cat /mnt/note; umount /mnt";
    assert_eq!(run(&stack, read), "kept");
    run(&stack, "nvme disconnect-all");
    stack.down();
}

/// The profiles stand for a guest's, without and with the rule that the package adds to it.
fn reach_the_socket_under_apparmor() {
    fs::create_dir_all("/run/vblk").unwrap();
    let stack = started(small(&["disk.web.vhost_user = '/run/vblk/web.vhost'"]));
    let rule = include_str!("../../../packaging/libvirt-qemu.apparmor");
    stack.write(
        "profiles",
        format!("profile bare {{ unix, }}\nprofile packaged {{ unix,\n{rule} }}"),
    );
    stack.tool("mount -t securityfs none /sys/kernel/security").ok();
    stack.tool("apparmor_parser --skip-cache profiles").ok();
    // This kernel does not check `connect`. Those that do ask for the same rights as opening does,
    // which a socket then refuses with another error.
    let is_denied = |profile: &str, socket: &Path| {
        let confined = || {
            let change = format!("changeprofile {profile}");
            fs::write("/proc/thread-self/attr/apparmor/current", change).unwrap();
            fs::File::options().read(true).write(true).open(socket).unwrap_err().kind()
        };
        thread::scope(|scope| scope.spawn(confined).join().unwrap()) == ErrorKind::PermissionDenied
    };
    let socket = Path::new("/run/vblk/web.vhost");
    assert_eq!([is_denied("bare", socket), is_denied("packaged", socket)], [true, false]);
    assert!(is_denied("packaged", &stack.path("run/control.sock")));
}

fn set_a_drive_up() {
    let mut stack = stack(example("nvme-config"));
    Lab::device(Lab::PCI[0], 1);
    assert_says(&follow(&stack, "nvme-bind"), &[Lab::PCI[0]]);
    stack.set("disk.web.nbd = 'web.nbd'");
    stack.up_with(&mut shell(&stack, &format!("echo yes | {{ {} }}", example("nvme-up"))));
    fill(&stack, 1);
    assert_filled(&stack, 1);
    stack.down();
}

#[test]
#[ignore = "needs QEMU, a guest kernel, nbd-client, nvme-cli and e2fsprogs"]
fn the_examples_that_need_the_hosts_kernel_work_in_a_guest() {
    let lab = Lab {
        drives: &[Drive { options: "", namespaces: &[(1, 48, "")] }],
        modules: &["nbd", "nvme-tcp", "ext4"],
        programs: &["nbd-client", "nvme", "mke2fs", "apparmor_parser"],
        ..Lab::default()
    };
    lab.test(VBLK, || {
        mount_by_nbd_and_connect_by_nvme_tcp();
        reach_the_socket_under_apparmor();
        set_a_drive_up();
    });
}
