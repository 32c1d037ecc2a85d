//! Black-box tests: the real executable, judged from outside by its clients and by other people's
//! tools. They share one binary, which links once, with a module per topic.
//!
//! Tests that need a tool are ignored by plain `cargo test`; `scripts/test` runs them all.

mod adrift;
mod ceph;
mod check;
mod classifier;
mod clients;
mod clone;
mod commands;
mod controller;
mod cost;
mod cryptsetup;
mod delete;
mod diff;
mod disks;
mod errors;
mod files;
mod fixtures;
mod guest;
mod host;
mod isolation;
mod keys;
mod layers;
mod legs;
mod local;
mod manual;
mod mirror;
mod nvme;
mod nvme_guest;
mod orders;
mod passphrases;
mod record;
mod redox_image;
mod reload;
mod remote;
mod requests;
mod restart;
mod sharing;
mod snap;
mod space;
mod takeover;
mod takeover_streams;
mod takeover_vmm;
mod upgrade;
mod vdisk;
mod vdisk_c;
mod watching;
mod workers;

use vblk_testkit::{MIB, Stack, assert_same, data_on, noise};

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");

/// A 128 MiB volume on crypt, snap, mirror and two files, with both front ends.
const FULL_STACK: &str = r#"
[file.a]
path = "a.img"
size = "512M"

[file.b]
path = "b.img"
size = "512M"

[mirror.safe]
on = ["a", "b"]

[snap.pool]
on = "safe"
volumes = { web = "128M" }

[crypt.secret]
on = "pool/web"
key_file = "web.key"
pbkdf = "pbkdf2"
allow_discards = true

[disk.web]
on = "secret"
vhost_user = "web.vhost"
nbd = "web.nbd"
"#;

/// A disk straight on a file. [`small`] adds the parts that follow to it.
const BARE: &str = r#"
file.a = { path = "a.img", size = "32M" }
disk.web = { on = "a", vhost_user = "web.vhost", nbd = "web.nbd" }
"#;

const MIRROR: &str = r#"
file.b = { path = "b.img", size = "32M" }
mirror.safe.on = ["a", "b"]
disk.web.on = "safe"
"#;

const SNAP: &str = r#"
snap.pool = { on = "a", volumes = { web = "16M" } }
disk.web.on = "pool/web"
"#;

const CRYPT: &str = r#"
crypt.secret = { on = "a", key_file = "web.key", pbkdf = "pbkdf2" }
disk.web.on = "secret"
"#;

/// A second disk, which shares nothing with the first.
const OTHER_DISK: &str = r#"
file.c = { path = "c.img", size = "8M" }
disk.other = { on = "c", nbd = "other.nbd" }
"#;

/// Each function that stores a header, with the name of its node.
const STORES: [(&str, &str); 3] = [(MIRROR, "safe"), (SNAP, "pool"), (CRYPT, "secret")];

/// The nodes of [`FULL_STACK`] that have a process, from the top down.
const FUNCTIONS: [&str; 3] = ["secret", "pool", "safe"];

/// A stack with this config, not yet started.
fn stack(config: &str) -> Stack {
    Stack::new(VBLK, config)
}

/// A running stack with this config.
#[track_caller]
fn up(config: &str) -> Stack {
    let mut stack = stack(config);
    stack.up();
    stack
}

/// [`BARE`] with these changes, not yet started.
#[track_caller]
fn small(changes: &[&str]) -> Stack {
    let stack = stack(BARE);
    changes.iter().for_each(|change| stack.set(change));
    stack
}

/// [`FULL_STACK`] on files that are quick to read whole, not yet started.
fn luks_stack() -> Stack {
    let stack = stack(FULL_STACK);
    stack.set("file.a.size = '64M'\nfile.b.size = '64M'\nsnap.pool.volumes.web = '32M'");
    stack
}

/// Like [`luks_stack`], without a passphrase hash to wait for.
fn plain_stack() -> Stack {
    let stack = luks_stack();
    stack.unset("crypt.secret.pbkdf");
    stack.set("crypt.secret.format = 'plain'");
    stack.write("web.key", noise(99, 64));
    stack
}

#[track_caller]
fn started(mut stack: Stack) -> Stack {
    stack.up();
    stack
}

/// A stack that was up once, and holds the data of seed 1.
#[track_caller]
fn used(stack: Stack) -> Stack {
    let mut stack = started(stack);
    fill(&stack, 1);
    stack.down();
    stack
}

/// How much [`fill`] writes.
const FILLED: usize = 2 * MIB;

/// Writes the start of the disk "web", without a flush.
#[track_caller]
fn fill(stack: &Stack, seed: u64) {
    stack.nbd("web.nbd").write(0, &noise(seed, FILLED)).unwrap();
}

#[track_caller]
fn assert_filled(stack: &Stack, seed: u64) {
    assert_same(&stack.nbd("web.nbd").read(0, FILLED).unwrap(), &noise(seed, FILLED), "the disk");
}

/// Compares their data.
#[track_caller]
fn assert_legs_identical(stack: &Stack) {
    assert_same(
        data_on(&stack.read("b.img")),
        data_on(&stack.read("a.img")),
        "leg b against leg a",
    );
}

/// A table with one space between any two cells or rows.
fn unaligned(table: &str) -> String {
    table.split_whitespace().collect::<Vec<_>>().join(" ")
}
