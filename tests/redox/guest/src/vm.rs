//! RISC-V guests under `vblk vm`, which runs RVVM on the vdisk ring.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use vblk_redox_guest::{MIB, noise};

use crate::system::*;

const KIB: usize = 1 << 10;
/// The guests use this much of the start of their disk.
const AREA: usize = 8 * MIB;
/// What the Linux guest prints once it is writing and verifying in a loop. A line of input ends that.
const LOOPING: &str = "looping";

fn path(disk: &str) -> String {
    format!("/scheme/vdisk/{disk}")
}

/// Waits for each text on the guest's console, and types what follows it. At [`LOOPING`] it calls
/// `under_load` first.
pub fn converse(
    disk: &str,
    kernel: &str,
    more: &[&str],
    script: &[(&str, &str)],
    mut under_load: impl FnMut(),
) {
    let mut vblk = Command::new("vblk");
    vblk.args(["vm", disk, "--", "/test/fw_jump.bin", "-k", kernel]);
    vblk.args(["-m", "256M", "-nogui", "-nonet"]);
    let mut vm = vblk.args(more).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keyboard, mut screen) = (vm.stdin.take().unwrap(), vm.stdout.take().unwrap());
    let (mut seen, mut script, mut bytes) = (String::new(), script.iter().peekable(), [0; 4096]);
    while let Ok(len @ 1..) = screen.read(&mut bytes) {
        let text = String::from_utf8_lossy(&bytes[..len]);
        print!("{text}");
        seen += &text;
        while let Some((text, reply)) = script.next_if(|step| seen.contains(step.0)) {
            if *text == LOOPING {
                under_load();
            }
            assert!(
                reply.is_empty() || open_to_write(&path(disk)).is_err(),
                "the VMM is not the only writer"
            );
            seen.drain(..seen.find(text).unwrap() + text.len());
            keyboard.write_all(reply.as_bytes()).unwrap();
        }
    }
    assert_eq!((vm.wait().unwrap().code(), script.next()), (Some(0), None));
    println!();
}

/// Writes noise to the area, and returns it.
fn fill(disk: &str, seed: u64) -> Vec<u8> {
    let data = noise(seed, AREA);
    let mut file = wait_for("the last writer to leave", || open_to_write(&path(disk)).ok());
    file.write_all(&data).unwrap();
    data
}

#[track_caller]
fn assert_holds(disk: &str, expected: &[u8]) {
    let mut found = vec![0; AREA];
    File::open(path(disk)).unwrap().read_exact(&mut found).unwrap();
    let difference = found.iter().zip(expected).position(|(found, expected)| found != expected);
    assert_eq!(difference, None, "the disk differs at this offset");
}

/// U-Boot sums a part of the disk, and copies it to another place.
fn run_u_boot(disk: &str) {
    let mut expected = fill(disk, 6);
    let sum = format!("==> {:08x}", crc32fast::hash(&expected[..64 * KIB]));
    let script = [
        ("autoboot", "\n"),
        ("=> ", "pci enum; nvme scan; nvme read 84000000 0 80; crc32 84000000 10000\n"),
        (&sum, ""),
        ("=> ", "nvme write 84000000 801 80\n"),
        ("written: OK", ""),
        ("=> ", "poweroff\n"),
    ];
    converse(disk, "/test/u-boot.bin", &[], &script, || ());
    expected.copy_within(..64 * KIB, 0x801 * 512);
    assert_holds(disk, &expected);
}

/// Boots Linux with `riscv-init.sh` on a disk, and checks what that leaves there. No request of the
/// guest may fail, whatever `under_load` does.
pub fn run_linux(disk: &str, under_load: impl FnMut()) {
    let mut expected = fill(disk, 7);
    let sum = format!("{:08x}", crc32fast::hash(&expected[..2 * MIB]));
    let arguments = fs::read_to_string("/test/cmdline").unwrap();
    let script = [
        (&*sum, ""),
        ("copied", ""),
        ("trimmed", ""),
        ("zeroed", ""),
        (LOOPING, "\n"),
        ("verified", ""),
    ];
    converse(disk, "/test/linux.bin", &["-cmdline", &arguments], &script, under_load);
    expected.copy_within(..2 * MIB, 4 * MIB);
    expected[6 * MIB..7 * MIB].fill(0);
    expected.copy_within(128 * KIB..256 * KIB, 7 * MIB);
    assert_holds(disk, &expected);
}

pub fn run() {
    refused("vblk vm nothing -- x", "no [disk.nothing]");
    refused("vblk vm plain -- /test/fw_jump.bin -nonet -res 640x480", "no display");
    fs::rename("/usr/bin/vblk-rvvm", "/usr/bin/vblk-rvvm.away").unwrap();
    refused("vblk vm plain -- /test/fw_jump.bin -nonet", "the package vblk-rvvm");
    fs::rename("/usr/bin/vblk-rvvm.away", "/usr/bin/vblk-rvvm").unwrap();
    ok("vblk vm says what it cannot do, and which package it needs");

    run_u_boot("plain");
    ok("U-Boot under RVVM reads and writes its vdisk");
    run_linux("plain", || ());
    ok("Debian's riscv64 kernel under RVVM reads, writes, flushes, trims and zeroes its vdisk");
}
