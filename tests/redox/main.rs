//! Boots Redox in QEMU, once for each phase, on the same drives. docs/redox.md says what it needs.
//!
//! `cargo test --test redox -- REDOX [PHASE…]`. What the phases do is in `guest/`.

mod image;

use std::os::unix::fs::FileExt;
use std::path::Path;

use vblk_redox_guest::{SNAPSHOT, STACK};
use vblk_testkit::{MIB, Stack, noise, tool};

/// `make` sets up what most of the others need, and `linux` needs `reboot` too.
const PHASES: [&str; 10] = [
    "make",
    "reboot",
    "linux",
    "operate",
    "record",
    "writers",
    "no-rdrand",
    "kills",
    "vm",
    "bench",
];

/// Each drive's name, options, and the MiB of its namespaces.
const DRIVES: [(&str, &str, &[u64]); 3] = [
    ("a", "addr=4", &[96, 8, 64]),
    ("b", "addr=5", &[96, 16]),
    ("c", "addr=6,use-intel-id=on", &[64, 4]),
];

fn make_drives(stack: &Stack) {
    for (name, _, namespaces) in DRIVES {
        (1..)
            .zip(namespaces)
            .for_each(|(id, mib)| drop(image::sparse(&stack.path(&format!("{name}{id}")), *mib)));
    }
    let mut sfdisk = stack.tool("sfdisk -q a2").spawn();
    sfdisk.tell("label: gpt\na2p2: start=1M, size=1M\na2p3: start=2M, size=2M");
    sfdisk.wait().ok();
    stack.open("a2").write_all_at(&noise(2, 2 * MIB), 2 << 20).unwrap();
    ["a3", "c1"].into_iter().for_each(|benchmarked| stack.write(benchmarked, noise(0, 64 * MIB)));
}

/// Shows the console, and gives its lines.
fn boot(dir: &Path, cpu: &str) -> Vec<String> {
    // With a display, the bootloader waits for a key.
    let mut qemu = tool(dir, "qemu-system-x86_64 -accel tcg -machine q35 -smp 2 -m 2G -no-reboot")
        .args(&format!("-cpu {cpu}"))
        .args("-nic none -vga none -display none -monitor none -serial stdio -drive file=boot.img,format=raw");
    for (name, options, namespaces) in DRIVES {
        qemu = qemu.args(&format!("-device nvme,id={name},serial={name},{options}"));
        for id in 1..=namespaces.len() {
            qemu = qemu.args(&format!(
                "-drive file={name}{id},id={name}{id},format=raw,if=none,cache=unsafe \
                 -device nvme-ns,bus={name},drive={name}{id},nsid={id}"
            ));
        }
    }
    let (mut qemu, mut lines) = (qemu.spawn(), Vec::new());
    while let Some(line) = qemu.line(lines.len()) {
        println!("{line}");
        lines.push(line);
    }
    assert!(lines.iter().any(|line| line == "phase passed"), "the phase did not pass");
    // The drives' stacks start before the root file system, in a folder that they cannot read.
    let mut early = lines.iter().take_while(|line| !line.contains("switchroot to /usr"));
    assert_eq!(early.find(|line| line.starts_with("warning: ")), None);
    lines
}

/// Opens the drives' images as files, compares them with what Redox saw, and changes them.
fn visit_linux(stack: &mut Stack, console: &[String]) {
    let files = "file = { a.path = 'a1', b.path = 'b1' }\nmirror.safe.on = ['a', 'b']";
    stack.configure(&[files, STACK, SNAPSHOT].concat());
    stack.write("test.key", noise(99, 64));
    stack.up();
    for disk in ["fs", "then", "plain"] {
        let sum = crc32fast::hash(&stack.nbd(&format!("{disk}.nbd")).read_all().unwrap());
        assert!(console.contains(&format!("checksum {disk} {sum}")), "{disk} is {sum} on Linux");
    }
    stack.run("snap create pool/plain@linux").ok();
    stack.nbd("plain.nbd").write(0, &noise(5, 8 * MIB)).unwrap();
    stack.down();
    assert!(stack.read("c2").starts_with(&noise(3, MIB + 7)));
    println!("ok Linux reads the same bytes from the same images");
}

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let Some((redox, chosen)) =
        args.split_first().filter(|it| it.1.iter().all(|it| PHASES.contains(&&**it)))
    else {
        eprintln!("usage: scripts/test-redox REDOX [PHASE…], with phases of {PHASES:?}");
        std::process::exit(2);
    };
    let phases: Vec<_> = PHASES
        .into_iter()
        .filter(|it| chosen.is_empty() || chosen.iter().any(|other| other == it))
        .collect();
    let mut stack = Stack::new(env!("CARGO_BIN_EXE_vblk"), "");
    vblk_testkit::classifier::example(&stack, "protect");
    image::make(&Path::new(redox).canonicalize().expect(redox), stack.dir(), &phases);
    make_drives(&stack);
    let mut console = Vec::new();
    for phase in &phases {
        if *phase == "linux" {
            visit_linux(&mut stack, &console);
        }
        println!("\n=== {phase}");
        console = boot(stack.dir(), if *phase == "no-rdrand" { "core2duo" } else { "max" });
    }
    println!("\nAll of {phases:?} passed.");
}
