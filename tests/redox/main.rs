//! Boots the cookbook's image in QEMU, once for each phase, on the same drives. docs/redox.md says
//! what it needs.
//!
//! `cargo test --test redox -- REDOX [--rebuild] [PHASE…]`. What the phases do is in `guest/`.

mod image;
mod machine;
mod root;

use std::os::unix::fs::FileExt;
use std::path::Path;

use machine::{Drive, Machine, OLD_CPU};
use vblk_redox_guest::{SNAPSHOT, STACK};
use vblk_testkit::{MIB, Stack, noise};

/// `make` sets up what most of the others need, and `linux` needs `reboot` too.
const PHASES: [&str; 14] = [
    "make",
    "reboot",
    "linux",
    "operate",
    "network",
    "record",
    "writers",
    "no-rdrand",
    "kills",
    "hangs",
    "vm",
    "vm-kills",
    "bench",
    "root",
];

/// Each drive's name, options, and the MiB of its namespaces.
const DRIVES: [(&str, &str, &[u64]); 3] = [
    ("a", "addr=4", &[96, 8, 64, 64]),
    ("b", "addr=5", &[96, 16]),
    ("c", "addr=6,use-intel-id=on", &[64, 4]),
];

fn make_drives(stack: &Stack) -> Vec<Drive> {
    let mut drives =
        vec![Drive { name: "root", options: "addr=3", namespaces: vec![image::IMAGE.into()] }];
    for (name, options, sizes) in DRIVES {
        let namespaces: Vec<_> = (1..=sizes.len()).map(|id| format!("{name}{id}")).collect();
        namespaces
            .iter()
            .zip(sizes)
            .for_each(|(file, mib)| drop(image::sparse(&stack.path(file), *mib)));
        drives.push(Drive { name, options, namespaces });
    }
    let mut sfdisk = stack.tool("sfdisk -q a2").spawn();
    sfdisk.tell("label: gpt\na2p2: start=1M, size=1M\na2p3: start=2M, size=2M");
    sfdisk.wait().ok();
    stack.open("a2").write_all_at(&noise(2, 2 * MIB), 2 << 20).unwrap();
    ["a3", "a4", "c1"]
        .into_iter()
        .for_each(|benchmarked| stack.write(benchmarked, noise(0, 64 * MIB)));
    stack.write("net.img", noise(10, 4 * MIB));
    drives
}

/// Starts the tests' stack on Linux, with the drives' images as files.
fn up_on_linux(stack: &mut Stack, more: &str) {
    let files = "file = { a.path = 'a1', b.path = 'b1' }\nmirror.safe.on = ['a', 'b']";
    stack.configure(&[files, STACK, more].concat());
    stack.write("test.key", noise(99, 64));
    stack.up();
}

fn format_on_linux(stack: &mut Stack) {
    up_on_linux(stack, "");
    stack.nbd("plain.nbd").write(0, &noise(9, 8 * MIB)).unwrap();
    stack.down();
}

/// Compares the disks with what Redox saw, and changes them.
fn visit_linux(stack: &mut Stack, console: &[String]) {
    up_on_linux(stack, SNAPSHOT);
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

fn boot(stack: &Stack, drives: &[Drive], phase: &str) -> Vec<String> {
    println!("\n=== {phase}");
    // That phase makes keys, which takes RDRAND.
    let mut machine =
        Machine::start(stack.dir(), if phase == "record" { "max" } else { OLD_CPU }, drives);
    machine.run_phase(phase);
    // The drives' stacks start before the root file system, in a folder that they cannot read.
    let mut early = machine.lines.iter().take_while(|line| !line.contains("switchroot to /usr"));
    assert_eq!(early.find(|line| line.starts_with("warning: ")), None);
    machine.lines
}

fn main() {
    let mut args: Vec<_> = std::env::args().skip(1).collect();
    let is_rebuilt = args.extract_if(.., |it| it == "--rebuild").count() > 0;
    let Some((redox, chosen)) =
        args.split_first().filter(|it| it.1.iter().all(|it| PHASES.contains(&&**it)))
    else {
        eprintln!(
            "usage: scripts/test-redox REDOX [--rebuild] [PHASE…], with phases of {PHASES:?}"
        );
        std::process::exit(2);
    };
    let phases: Vec<_> = PHASES
        .into_iter()
        .filter(|it| chosen.is_empty() || chosen.iter().any(|other| other == it))
        .collect();
    let mut stack = Stack::new(env!("CARGO_BIN_EXE_vblk"), "");
    vblk_testkit::classifier::example(&stack, "protect");
    let (drives, mut console) = (make_drives(&stack), Vec::new());
    format_on_linux(&mut stack);
    let has_guests = phases.iter().any(|phase| phase.starts_with("vm"));
    image::make(
        &Path::new(redox).canonicalize().expect(redox),
        stack.dir(),
        has_guests,
        is_rebuilt,
    );
    // The root's drives are made from the image as it is before any boot.
    std::fs::copy(stack.path(image::IMAGE), stack.path("unused.img")).unwrap();
    for &phase in &phases {
        match phase {
            "linux" => visit_linux(&mut stack, &console),
            "root" => {
                stack.rename("unused.img", image::IMAGE);
                root::run(&stack);
                continue;
            }
            _ => {}
        }
        console = boot(&stack, &drives, phase);
        assert!(phase != "network" || stack.read("net.img").starts_with(&noise(11, MIB)));
    }
    println!("\nAll of {phases:?} passed.");
}
