//! The C interface of the vdisk ring, and the parts of `vblk-rvvm` that do not need RVVM.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use vblk_testkit::{
    MIB, Process, Stack, assert_same, assert_says, noise, tool, wait_for, wait_until,
};

use crate::vdisk::VDISK;
use crate::{FUNCTIONS, SNAP, plain_stack, small, started};

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

static VDISK_TEST: LazyLock<PathBuf> =
    LazyLock::new(|| compile("vdisk", "lib/vdisk/c/tests/vdisk.c"));
static RVVM_REQUEST: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = ["tests/request", "options", "drive", "image"];
    compile("rvvm-request", &sources.map(|name| format!("vblk-rvvm/{name}.c")).join(" "))
});

/// The range that `vblk-rvvm/tests/request.c` changes.
const REQUESTED: Range<usize> = 176..200_176;

/// Cargo builds the archive beside this program, as a dependency, with a hash in its name. It
/// rebuilds a stale one, so the newest is of the present source.
fn library() -> PathBuf {
    let files = fs::read_dir(env::current_exe().unwrap().parent().unwrap()).unwrap();
    let archives = files.map(Result::unwrap).filter(|file| {
        let name = file.file_name().into_string().unwrap();
        name.starts_with("libvdisk-") && name.ends_with(".a")
    });
    let newest = archives.max_by_key(|file| file.metadata().unwrap().modified().unwrap());
    newest.expect("Cargo has not built libvdisk").path()
}

fn compile(name: &str, sources: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let gcc = tool(SOURCE.as_ref(), "gcc -O1 -Wall -Wextra -Werror -I lib/vdisk/c/include -o");
    gcc.arg(&program).args(sources).arg(library()).args("-lpthread -ldl -lm").ok();
    program
}

fn spawn(stack: &Stack, program: &Path, args: &str) -> Process {
    let mut command = Command::new(program);
    Process::spawn(command.args(args.split_whitespace()).current_dir(stack.dir()))
}

/// Checks, by another endpoint, what the C test leaves on the disk.
#[track_caller]
fn assert_has_pattern(stack: &Stack) {
    let pattern: Vec<u8> = (0..251).cycle().take(4 * MIB).collect();
    assert_same(&stack.nbd("web.nbd").read(0, 4 * MIB).unwrap(), &pattern, "the disk");
}

#[test]
fn c_client_changes_any_byte_range_and_fills_the_ring() {
    for block_size in [512, 4096] {
        let stack = started(small(&[SNAP, VDISK, &format!("disk.web.block_size = {block_size}")]));
        let said = spawn(&stack, &VDISK_TEST, "web.vdisk").wait().ok();
        let geometry = format!("size=16777216 block_size={block_size} granularity=65536");
        assert_eq!(said, format!("{geometry} read_only=0 unmaps=1\npassed\n"));
        assert_has_pattern(&stack);
    }
}

#[test]
fn c_client_cannot_change_a_read_only_disk() {
    let stack = started(small(&[VDISK, "disk.web.read_only = true"]));
    assert_says(&spawn(&stack, &VDISK_TEST, "web.vdisk").wait().ok(), &["read_only=1", "passed"]);
}

#[test]
fn c_client_outlives_the_router_and_every_function() {
    let stack = plain_stack();
    stack.set(VDISK);
    let stack = started(stack);
    let mut client = spawn(&stack, &VDISK_TEST, "web.vdisk load");
    assert_eq!(client.line(0).unwrap(), "ready");
    FUNCTIONS.into_iter().chain(["router"]).for_each(|victim| stack.freeze_and_kill(victim));
    assert_eq!(client.wait().ok(), "ready\npassed\n");
    assert_eq!(stack.restarts("router"), 1);
    assert_has_pattern(&stack);
}

#[test]
fn c_client_is_told_of_an_eviction() {
    let stack = started(small(&[VDISK]));
    let mut client = spawn(&stack, &VDISK_TEST, "web.vdisk hang-up");
    assert_eq!(client.line(0).unwrap(), "ready");
    stack.run("disk evict web").ok();
    assert_eq!(client.wait().ok(), "ready\npassed\n");
}

#[test]
fn rvvm_drive_flushes_each_change_and_its_trim_leaves_zeros() {
    // A discard would not leave zeros here: the range is not aligned, and the disk is encrypted.
    let stack = plain_stack();
    stack.set(VDISK);
    let stack = started(stack);
    stack.nbd("web.nbd").write(0, &noise(1, MIB)).unwrap();
    stack.write("raw.img", noise(1, MIB));
    let mut expected = noise(1, MIB);
    for (request, byte, flushes) in [("write", b'w', 1), ("trim", 0, 2)] {
        for drive in ["-vdisk web.vdisk", "-i raw.img"] {
            let outcome = wait_for("the last writer to be let go of", || {
                let outcome = spawn(&stack, &RVVM_REQUEST, &format!("{request} {drive}")).wait();
                (!outcome.stderr.contains("has a writer")).then_some(outcome)
            });
            let should_warn = request == "trim" && drive.starts_with("-vdisk");
            assert_eq!(outcome.stderr.contains("cannot unmap"), should_warn);
            assert_eq!(outcome.ok(), "opened\nsucceeded\n");
        }
        let count = format!("node=\"web\",kind=\"disk\",op=\"flush\"}} {flushes}\n");
        wait_until("a flush for each change", || stack.run("metrics").ok().contains(&count));
        expected[REQUESTED].fill(byte);
        assert_same(&stack.nbd("web.nbd").read(0, MIB).unwrap(), &expected, "the disk");
        assert_same(&stack.read("raw.img"), &expected, "the image");
    }
}

#[test]
fn rvvm_drive_fails_a_write_but_stops_the_guest_at_a_failed_trim_or_flush() {
    let mut stack = started(small(&[VDISK, "disk.web.read_only = true"]));
    let write = spawn(&stack, &RVVM_REQUEST, "write -vdisk web.vdisk").wait();
    assert_says(&write.stderr, &["a write failed: Read-only file system"]);
    assert_eq!(write.ok(), "opened\nfailed\n");

    let trim = spawn(&stack, &RVVM_REQUEST, "trim -vdisk web.vdisk").wait();
    assert_eq!(trim.stdout, "opened\n");
    assert_says(&trim.fails(1), &["a trim failed: Read-only file system", "has been stopped"]);

    let mut flush = spawn(&stack, &RVVM_REQUEST, "flush -vdisk web.vdisk");
    assert_eq!(flush.line(0).unwrap(), "opened");
    stack.down();
    assert_says(&flush.wait().fails(1), &["a flush failed: Broken pipe", "has been stopped"]);
}

#[test]
fn rvvm_options_are_read_or_refused_by_name() {
    let stack = small(&[]);
    let run = |args| spawn(&stack, &RVVM_REQUEST, args).wait();
    assert_eq!(run("fw.bin -k u-boot.bin -nogui -nonet").ok(), "fw.bin rv64 268435456 1\n");
    assert_eq!(run("-nogui fw.bin --mem 2g -smp 4 -rv32").ok(), "fw.bin rv32 2147483648 4\n");
    for (args, message) in [
        ("-nogui", "no firmware"),
        ("fw.bin other.bin", "other.bin: the firmware has been named already"),
        ("fw.bin -k", "-k: needs a value"),
        ("fw.bin -m 1.5G", "-m: takes a size"),
        ("fw.bin -m 99999999T", "-m: takes a size"),
        ("fw.bin -smp 0", "-smp: takes a positive number"),
        ("fw.bin -res 640x480", "-res: the guest has no display"),
        ("fw.bin -ata disk.img", "-ata: every disk is NVMe"),
        ("fw.bin -vfio_pci 00:02.0", "-vfio_pci: is not supported"),
    ] {
        assert_says(&run(args).fails(2), &[message]);
    }
}
