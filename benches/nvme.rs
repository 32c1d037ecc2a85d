//! nvmed beside Linux's own driver, in one guest, on two emulated drives that are alike.
//!
//! The CPU and the drives are emulated, so this compares how much work each side makes for QEMU.
//! It says little about hardware. The same libblkio client drives every side, in turns.

use std::path::Path;

use vblk_testkit::bench::{Cell, Rounds, prefill};
use vblk_testkit::{Drive, Lab, MIB, Stack, Vhost};

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");
const ROUNDS: usize = 7;
const SIZE: u8 = 32;

fn compare() {
    let [ours, theirs] = Lab::PCI;
    let [under_vblk, bare] = [1, 2].map(|namespace| Lab::device(theirs, namespace));
    let mut stack = Stack::new(
        VBLK,
        &format!(
            r#"nvme.a.pci = "{ours}"
            file.b = {{ path = "{under_vblk}", direct = true }}
            disk.direct = {{ on = "a/1", vhost_user = "direct", zero_copy = true }}
            disk.copied = {{ on = "a/2", vhost_user = "copied" }}
            disk.kernel = {{ on = "b", vhost_user = "kernel" }}"#
        ),
    );
    stack.run(&format!("nvme bind {ours}")).ok();
    stack.up();
    let mut clients = Vec::from(["direct", "copied", "kernel"].map(|socket| stack.vhost(socket)));
    clients.push(Vhost::on_device(Path::new(&bare)).unwrap());
    clients.iter_mut().for_each(|client| prefill(client, usize::from(SIZE) * MIB));

    println!(
        "| 4 KiB random | nvmed, `zero_copy` | nvmed | vblk on Linux's driver | Linux's driver alone | Ratios of the first to the last two |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for name in ["read-1", "write-1", "read-32", "write-32"] {
        let (cell, mut rounds) = (Cell::parse(name).unwrap(), <[Rounds; 4]>::default());
        for _ in 0..ROUNDS {
            clients
                .iter_mut()
                .zip(&mut rounds)
                .for_each(|(it, rounds)| rounds.add(cell.measure(it, 1.0)));
        }
        let ratio = |other: usize| rounds[0].median().unwrap() / rounds[other].median().unwrap();
        let figures = rounds.each_ref().map(Rounds::summary).join(" | ");
        println!(
            "| {} | {figures} | {:.2}, {:.2} |",
            name.replace('-', ", depth "),
            ratio(2),
            ratio(3)
        );
    }
    drop(clients);
    stack.down();
}

fn main() {
    let drive = Drive { options: "", namespaces: &[(1, SIZE.into(), ""), (2, SIZE.into(), "")] };
    let console = Lab { drives: &[drive; 2], ..Lab::default() }.run(VBLK, "", compare);
    if !console.is_empty() {
        println!("Thousands of IOPS: median (range) of {ROUNDS} rounds of 1 s.\n");
        console.iter().filter(|line| line.starts_with('|')).for_each(|line| println!("{line}"));
    }
}
