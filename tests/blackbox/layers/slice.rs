//! A slice shows its own bytes and no others, through any reload.

use serde_json::json;
use vblk_testkit::{MIB, assert_same, assert_says, noise};

use super::{SLICE, allocated};
use crate::reload::{load, reload};
use crate::{assert_filled, fill, small, started};

const REST: &str = r#"
slice.rest = { on = "a", offset = "20M" }
disk.other = { on = "rest", nbd = "other.nbd" }
"#;

#[test]
fn neighbours_keep_to_their_own_bytes() {
    let stack = started(small(&[SLICE, REST]));
    let (mut part, mut rest) = (stack.nbd("web.nbd"), stack.nbd("other.nbd"));
    assert_eq!([part.size(), rest.size()], [16 * MIB, 12 * MIB]);
    part.write(0, &noise(1, 16 * MIB)).unwrap();
    rest.write(0, &noise(2, 12 * MIB)).unwrap();
    assert!(part.write(16 * MIB - 512, &[0; 1024]).is_err());
    let mut image = [vec![0; 4 * MIB], noise(1, 16 * MIB), noise(2, 12 * MIB)].concat();
    assert_same(&stack.read("a.img"), &image, "the file");

    part.trim(8 * MIB, 8 * MIB).and_then(|()| rest.zero(512, 4 * MIB, true)).unwrap();
    image[12 * MIB..20 * MIB].fill(0);
    image[20 * MIB + 512..][..4 * MIB].fill(0);
    assert_same(&stack.read("a.img"), &image, "the file");
    assert!(allocated(&stack, "a.img") < 17 * MIB);
}

#[test]
fn one_that_does_not_fit_its_child_is_refused() {
    let sectors =
        "crypt.secret = { on = 'a', key_file = 'key', format = 'plain', sector_size = 4096 }";
    let stack = small(&[SLICE, sectors]);
    stack.write("key", noise(1, 64));
    for (keys, says) in [
        ("offset = '32M'", "offset = 33554432 is past the end of secret"),
        ("offset = '17M'", "size = 16777216 reaches past the end of secret"),
        ("offset = 512", "offset = 512 is no multiple of the 4096-byte blocks of secret"),
        ("offset = 0, size = 4608", "size = 4608 is no multiple of the 4096-byte blocks"),
    ] {
        stack.set(&format!("slice.part = {{ on = 'secret', {keys} }}"));
        assert_says(&stack.up_refused().fails(1), &["slice \"part\"", says]);
    }
}

#[test]
fn it_grows_under_load_by_its_size_or_with_its_child() {
    let stack = started(small(&[SLICE]));
    let (load, size) = (load(&stack), || stack.nbd("web.nbd").size() / MIB);
    assert_eq!(reload(&stack, "slice.part.size = '20M'")["changed"], json!(["part", "web"]));
    assert_eq!(size(), 20);

    stack.set("slice.part.size = '29M'");
    assert_says(&stack.run("reload").fails(1), &["past the end of a", "gone back"]);
    assert_eq!(size(), 20);
    load.advance(200);

    stack.unset("slice.part.size");
    assert_eq!(reload(&stack, "file.a.size = '64M'")["changed"], json!(["a", "part", "web"]));
    assert_eq!(size(), 60);
    assert_eq!(reload(&stack, "slice.part.size = '60M'")["removed"], json!([]));
    load.finish();
}

#[test]
fn one_that_has_grown_stays_so_when_the_reload_fails_later() {
    let stack = started(small(&[SLICE]));
    let load = load(&stack);
    stack.set("slice.part.size = '20M'\nslice.wild = { on = 'part', offset = '1G' }");
    stack.set("disk.other = { on = 'wild', nbd = 'wild.nbd', read_only = true }");
    assert_says(&stack.run("reload").fails(1), &["slice \"wild\"", "gone back"]);
    assert_eq!(stack.nbd("web.nbd").size(), 20 * MIB);
    load.advance(200);
    load.finish();
}

#[test]
fn one_that_moves_or_shrinks_is_another_node() {
    let stack = started(small(&[SLICE]));
    let (client, config) = (stack.nbd("web.nbd"), stack.read("vblk.toml"));
    fill(&stack, 1);
    for change in ["slice.part.offset = '5M'", "slice.part.size = '8M'"] {
        stack.write("vblk.toml", &config);
        stack.set(change);
        stack.refuses("reload", 1, &["cut off a client of disk \"web\""]);
    }
    drop(client);
    assert_says(&stack.run("reload --force").ok(), &["removed part, web"]);
    assert_eq!(stack.nbd("web.nbd").size(), 8 * MIB);
    assert_filled(&stack, 1);
}

#[test]
fn none_takes_the_bytes_of_a_leg_that_is_only_now_dropped() {
    let mirror = "file.b = { path = 'b.img', size = '12M' }\nmirror.safe.on = ['rest', 'b']";
    let stack = started(small(&[SLICE, REST, mirror, "disk.other.on = 'safe'"]));
    stack.unset("slice.rest");
    stack.set("mirror.safe.on = ['b']\nslice.part.size = '24M'");
    stack.refuses("reload", 1, &["slice \"part\" would take bytes of slice \"rest\""]);
    assert_eq!(reload(&stack, "slice.part.size = '16M'")["removed"], json!(["rest"]));
    reload(&stack, "slice.part.size = '24M'");
    assert_eq!(stack.nbd("web.nbd").size(), 24 * MIB);
}

#[test]
fn a_leg_that_moves_onto_other_data_is_refused() {
    let mirror = "file.b = { path = 'b.img', size = '8M' }\nmirror.safe.on = ['part', 'b']";
    let stack = started(small(&[SLICE, mirror, "slice.part.size = '8M'\ndisk.web.on = 'safe'"]));
    fill(&stack, 1);
    stack.write_at("a.img", 20 * MIB, &noise(2, MIB));
    stack.set("slice.part.offset = '20M'");
    assert_says(&stack.run("reload").fails(1), &["other data", "gone back"]);
    assert_same(&stack.read_at("a.img", 20 * MIB, MIB), &noise(2, MIB), "the other data");
    stack.wait_for_state("safe", "ok");
    assert_filled(&stack, 1);
}
