//! RISC-V guests under RVVM, on a vdisk.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use vblk_redox_guest::{MIB, noise};

use crate::system::*;

const DISK: &str = "/scheme/vdisk/plain";

/// Waits for each text on the guest's console, and types what follows it.
fn converse(kernel: &str, more: &[&str], script: &[(&str, &str)]) {
    let mut vblk = Command::new("vblk");
    vblk.args([
        "vm",
        "plain",
        "--",
        "/test/fw_jump.bin",
        "-k",
        kernel,
        "-m",
        "256M",
        "-nogui",
        "-nonet",
    ]);
    let mut vm = vblk.args(more).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keyboard, mut screen) = (vm.stdin.take().unwrap(), vm.stdout.take().unwrap());
    let (mut seen, mut script, mut bytes) = (String::new(), script.iter().peekable(), [0; 4096]);
    while let Ok(len @ 1..) = screen.read(&mut bytes) {
        let text = String::from_utf8_lossy(&bytes[..len]);
        print!("{text}");
        seen += &text;
        while let Some((text, reply)) = script.next_if(|step| seen.contains(step.0)) {
            assert!(
                reply.is_empty() || open_to_write(DISK).is_err(),
                "the VMM is not the only writer"
            );
            seen.drain(..seen.find(text).unwrap() + text.len());
            keyboard.write_all(reply.as_bytes()).unwrap();
        }
    }
    assert_eq!((vm.wait().unwrap().code(), script.next()), (Some(0), None));
    println!();
}

pub fn run() {
    refused("vblk vm nothing -- x", "no [disk.nothing]");
    let mut expected = noise(6, 8 * MIB);
    fs::write(DISK, &expected).unwrap();

    // Each guest sums a part of the disk, and copies it to another place.
    let sum = format!("==> {:08x}", crc32fast::hash(&expected[..64 << 10]));
    let script = [
        ("autoboot", "\n"),
        ("=> ", "pci enum; nvme scan; nvme read 84000000 0 80; crc32 84000000 10000\n"),
        (&sum, ""),
        ("=> ", "nvme write 84000000 801 80\n"),
        ("written: OK", ""),
        ("=> ", "poweroff\n"),
    ];
    converse("/test/u-boot.bin", &[], &script);
    expected.copy_within(..64 << 10, 0x801 * 512);
    assert!(fs::read(DISK).unwrap() == expected);
    ok("U-Boot under RVVM reads and writes its vdisk");

    let sum = format!("{:08x}", crc32fast::hash(&expected[..2 * MIB]));
    let arguments = fs::read_to_string("/test/cmdline").unwrap();
    converse("/test/linux.bin", &["-cmdline", &arguments], &[(&sum, ""), ("copied", "")]);
    expected.copy_within(..2 * MIB, 4 * MIB);
    assert!(fs::read(DISK).unwrap() == expected);
    ok("Debian's riscv64 kernel under RVVM reads and writes its vdisk");
}
