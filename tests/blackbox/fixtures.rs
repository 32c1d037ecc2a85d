//! Whatever a release has stored opens, whole, in every later one.
//!
//! Each numbered folder in `tests/fixtures` holds what [`make`] left, and is never changed. A release that
//! changes a format adds one: `VBLK_NEW_FIXTURE=NAME cargo test --test blackbox fixtures`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::json;
use vblk_testkit::{KIB, MIB, Signal, Stack, assert_same, noise, wait_until};

use crate::check::assert_sound;
use crate::snap::{names, pool};
use crate::{assert_legs_identical, stack, started};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
/// The README's stack on smaller files, as commit 6cd9e86 left it when it was killed. It has
/// content 1, the snapshot `monday` and its clone, then content 2 and a changed passphrase.
const WHOLE_STACK: &str = "whole-stack";
const FILES: [&str; 7] =
    ["a.img", "b.img", "pool.img", "luks.img", "plain.img", "luks.key", "plain.key"];

const CONFIG: &str = r#"
file.a = { path = "a.img", size = "4M" }
file.b = { path = "b.img", size = "4M" }
file.c = { path = "pool.img", size = "24M" }
file.d = { path = "luks.img", size = "17M" }
file.e = { path = "plain.img", size = "1M" }
mirror.safe.on = ["a", "b"]
snap.pool = { on = "c", cluster_size = "4K", volumes = { web = "4G" } }
crypt.luks2 = { on = "d", key_file = "luks.key", pbkdf = "pbkdf2" }
crypt.xts = { on = "e", key_file = "plain.key", format = "plain" }
disk.mirrored = { on = "safe", nbd = "mirrored.nbd" }
disk.thin = { on = "pool/web", nbd = "thin.nbd" }
disk.luks = { on = "luks2", nbd = "luks.nbd" }
disk.plain = { on = "xts", nbd = "plain.nbd" }
"#;

/// From the fourth folder on.
const STRIPE_FILES: [&str; 2] = ["left.img", "right.img"];
const STRIPE: &str = r#"
file.left = { path = "left.img", size = "2M" }
file.right = { path = "right.img", size = "2M" }
stripe.wide = { on = ["left", "right"], chunk_size = "4K" }
disk.striped = { on = "wide", nbd = "striped.nbd" }
"#;
const STRIPED: (&str, usize, u8) = ("striped.nbd", MIB + 512, 10);

const LEN: usize = 8 * KIB;
/// A disk, an offset, and which [`content`] is there.
const WRITTEN: [(&str, usize, u8); 7] = [
    ("mirrored.nbd", 0, 1),
    ("mirrored.nbd", 2 * MIB + 512, 2),
    ("luks.nbd", 512, 3),
    ("plain.nbd", 512, 4),
    ("thin.nbd", 512, 5),
    ("thin.nbd", 3000 * MIB, 6),
    ("thin.nbd", 6 * MIB, 7),
];

fn content(number: u8) -> Vec<u8> {
    (0..=250).cycle().skip(number.into()).take(LEN).collect()
}

/// Ends with a kill, so that a mirror has dirty regions, and a pool a log and a deletion to finish.
fn make() -> Stack {
    let stack = stack(CONFIG);
    stack.set(STRIPE);
    stack.write("plain.key", noise(1, 64));
    let mut stack = started(stack);
    let (mut thin, leaves) = (stack.nbd("thin.nbd"), || (4..1500).map(|leaf| leaf * 2 * MIB));
    leaves().for_each(|at| thin.write(at, &[9; 512]).unwrap());
    stack.run("snap create pool/web@brief pool/web@doomed").ok();
    stack.run("snap delete pool/web@brief").ok();
    leaves().for_each(|at| thin.trim(at, 4 * KIB).unwrap());
    thin.write(512, &content(8)).unwrap();
    stack.run("snap create pool/web@past").ok();
    stack.run("snap clone pool/web@past pool/copy").ok();
    thin.write(8 * MIB, &content(9)).unwrap();
    drop(thin);
    stack.run("snap rollback pool/web@past").ok();
    let mut thin = stack.nbd("thin.nbd");
    for (socket, offset, number) in WRITTEN.into_iter().chain([STRIPED]) {
        let mut disk = stack.nbd(socket);
        disk.write(offset, &content(number)).and_then(|()| disk.flush()).unwrap();
    }
    let children = ["router", "pool", "safe"].map(|node| stack.proc(node));
    // Not by the command, which is slow enough for all of the space to be freed.
    let doomed = json!({"snapshot": "pool/web@doomed"});
    stack.call("snap.delete", doomed).unwrap();
    thin.flush().unwrap();
    children[1].signal(Signal::STOP);
    assert_eq!(stack.stop(Signal::KILL).code, None);
    wait_until("the children to end", || children.iter().all(|child| child.has_ended()));
    stack
}

fn verify(mut stack: Stack, has_clone: bool) {
    let (mut expected, mut written) = (vec!["pool/web", "pool/web@past"], WRITTEN.to_vec());
    if has_clone {
        stack.set("disk.copy = { on = 'pool/copy', nbd = 'copy.nbd' }");
        expected.push("pool/copy");
        written.push(("copy.nbd", 512, 8));
    }
    if stack.path(STRIPE_FILES[0]).exists() {
        stack.set(STRIPE);
        stack.set("stripe.wide.on = ['right', 'left']");
        written.push(STRIPED);
    }
    stack.set("disk.past = { on = 'pool/web@past', nbd = 'past.nbd' }");
    for _ in 0..2 {
        stack.up();
        assert_eq!(names(&stack), expected);
        assert_sound(&stack);
        for (socket, offset, number) in written.iter().copied().chain([("past.nbd", 512, 8)]) {
            let mut disk = stack.nbd(socket);
            assert_same(&disk.read(offset, LEN).unwrap(), &content(number), socket);
            if !disk.is_read_only() {
                disk.write(64 * KIB, &content(0)).unwrap();
            }
        }
        for (socket, offset) in [("past.nbd", 3000 * MIB), ("thin.nbd", 8 * MIB)] {
            assert_eq!(stack.nbd(socket).read(offset, LEN).unwrap(), [0; LEN]);
        }
        stack.wait_for_state("safe", "ok");
        wait_until("the space to be freed", || pool(&stack)["deleting"] == 0);
        stack.down();
        assert_legs_identical(&stack);
    }
}

#[test]
fn images_of_this_release_open() {
    let stack = make();
    if let Some(name) = std::env::var_os("VBLK_NEW_FIXTURE") {
        let folder = Path::new(FIXTURES).join(name);
        fs::create_dir(&folder).unwrap();
        for name in FILES.into_iter().chain(STRIPE_FILES) {
            let file = File::create(folder.join(format!("{name}.gz"))).unwrap();
            GzEncoder::new(file, Compression::best()).write_all(&stack.read(name)).unwrap();
        }
    }
    verify(stack, true);
}

#[test]
fn images_of_every_earlier_release_open() {
    let folders: Vec<_> = fs::read_dir(FIXTURES).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(folders.len() >= 6);
    for folder in folders.into_iter().filter(|folder| !folder.ends_with(WHOLE_STACK)) {
        println!("{}", folder.display());
        let stack = stack(CONFIG);
        let has_stripe = folder >= Path::new(FIXTURES).join("4");
        for name in FILES.into_iter().chain(STRIPE_FILES.into_iter().filter(|_| has_stripe)) {
            unpack(&folder, name, &stack);
        }
        verify(stack, folder >= Path::new(FIXTURES).join("3"));
    }
}

fn unpack(folder: &Path, name: &str, stack: &Stack) {
    let mut packed = GzDecoder::new(File::open(folder.join(format!("{name}.gz"))).unwrap());
    io::copy(&mut packed, &mut File::create(stack.path(name)).unwrap()).unwrap();
}

#[test]
fn a_whole_stack_of_the_release_before_the_record_opens_and_rolls_back() {
    let mut stack = crate::luks_stack();
    for name in ["a.img", "b.img", "web.key", "old.key"] {
        unpack(&Path::new(FIXTURES).join(WHOLE_STACK), name, &stack);
    }
    stack.set(
        "crypt.past = { on = 'pool/web@monday', key_file = 'web.key' }
        disk.monday = { on = 'past', nbd = 'monday.nbd' }
        crypt.cloned = { on = 'pool/copy', key_file = 'old.key' }
        disk.copy = { on = 'cloned', nbd = 'copy.nbd' }",
    );
    stack.up();
    for (socket, number) in [("web.nbd", 2), ("monday.nbd", 1), ("copy.nbd", 1)] {
        assert_same(&stack.nbd(socket).read(512, LEN).unwrap(), &content(number), socket);
    }
    assert_eq!(stack.node("web")["serial"], "web");
    stack.run("mirror wait safe").ok();
    assert_sound(&stack);
    stack.run("snap rollback pool/web@monday").ok();
    stack.restart();
    assert_same(&stack.nbd("web.nbd").read(512, LEN).unwrap(), &content(1), "the rollback");
    stack.down();
    assert_legs_identical(&stack);
}
