//! What `vblk up` refuses to start on. Each refusal names the node and the cause, has the right
//! exit status and leaves every file as it was: `Stack::refuses` checks all three.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};

use vblk_testkit::{KIB, MIB, Stack, assert_says, noise};

use crate::{
    CRYPT, MIRROR, OTHER_DISK, SNAP, STORES, assert_filled, fill, luks_stack, plain_stack, small,
    started, used,
};

#[test]
fn a_wrong_or_missing_key_is_refused_and_the_right_one_still_opens() {
    let mut stack = used(luks_stack());
    let key = stack.read("web.key");
    let wrong = [r#"crypt "secret""#, "web.key opens no key slot on pool/web"];

    stack.write("web.key", "something else");
    let message = stack.unchanged_by(|| stack.up_refused()).fails(1);
    assert_says(&message, &wrong);
    assert!(!message.contains("newline"), "{message}");

    stack.write("web.key", [&key[..], b"\n"].concat());
    stack.refuses("up", 1, &[wrong[0], wrong[1], "ends in a newline"]);

    fs::remove_file(stack.path("web.key")).unwrap();
    stack.refuses("up", 1, &[wrong[0], "web.key is missing"]);

    stack.write("web.key", key);
    stack.up();
    assert_filled(&stack, 1);
}

#[test]
fn a_plain_key_of_the_wrong_length_is_refused() {
    let stack = used(plain_stack());
    stack.write("web.key", noise(1, 65));
    stack.refuses("up", 1, &[r#"crypt "secret""#, "web.key has 65 bytes", "32 or 64"]);
}

#[test]
fn no_store_is_made_over_foreign_data() {
    for (layer, node) in STORES {
        // Also data far from where a header would go.
        for offset in [0, 32 * MIB - 512] {
            let stack = small(&[layer]);
            for name in ["a.img", "b.img"] {
                fs::File::create(stack.path(name)).unwrap().set_len(32 << 20).unwrap();
            }
            stack.write_at("a.img", offset, b"somebody's data");
            stack.refuses("up", 1, &["other data", &format!("`vblk format {node}`")]);
        }
    }
}

#[test]
fn no_store_is_made_over_one_of_another_kind() {
    for (old, found) in [(MIRROR, "a leg of a mirror"), (SNAP, "a thin pool"), (CRYPT, "LUKS")] {
        let old_stack = used(small(&[old]));
        for (new, node) in STORES.into_iter().filter(|(new, _)| *new != old) {
            let stack = small(&[new]);
            fs::hard_link(old_stack.path("a.img"), stack.path("a.img")).unwrap();
            fs::File::create(stack.path("b.img")).unwrap().set_len(32 << 20).unwrap();
            stack.refuses("up", 1, &[found, &format!("`vblk format {node}`")]);
        }
    }
}

/// Where a store has the two copies of its header.
fn header_copies(layer: &str) -> [Vec<(&'static str, usize)>; 2] {
    let files: &[_] = if layer == MIRROR { &["a.img", "b.img"] } else { &["a.img"] };
    let second = if layer == CRYPT { 16 * KIB } else { 4 * KIB };
    [0, second].map(|offset| files.iter().map(|file| (*file, offset)).collect())
}

fn edit_headers(stack: &Stack, places: &[(&str, usize)], edit: impl Fn(&mut [u8])) {
    for &(file, offset) in places {
        let mut block = stack.read_at(file, offset, 4 * KIB);
        edit(&mut block);
        stack.write_at(file, offset, &block);
    }
}

#[test]
fn one_damaged_header_copy_still_opens_and_two_are_refused() {
    // A byte that only the checksum cares about.
    let flip = |block: &mut [u8]| block[3000] ^= 1;
    for (layer, node) in STORES {
        let mut stack = used(small(&[layer]));
        let copies = header_copies(layer);
        let images: Vec<_> = copies[0].iter().map(|(file, _)| (file, stack.read(file))).collect();
        for copy in &copies {
            edit_headers(&stack, copy, flip);
            stack.up();
            assert_filled(&stack, 1);
            stack.down();
            images.iter().for_each(|(file, image)| stack.write_at(file, 0, &image[..MIB]));
        }
        edit_headers(&stack, &copies.concat(), flip);
        let cause = if layer == CRYPT { "neither copy" } else { "both copies of its header" };
        stack.refuses("up", 1, &[&format!("\"{node}\""), cause]);
    }
}

#[test]
fn a_header_of_a_newer_version_or_with_an_unknown_feature_is_refused() {
    const CHECKSUM: std::ops::Range<usize> = 8..12;
    let (version, features) = (12, 14);
    for (layer, node) in [(MIRROR, "safe"), (SNAP, "pool")] {
        for (field, found) in [(version, "version 128"), (features, "features 0x80")] {
            let stack = used(small(&[layer]));
            edit_headers(&stack, &header_copies(layer).concat(), |block| {
                block[field] = 0x80;
                block[CHECKSUM].fill(0);
                let sum = crc32fast::hash(block);
                block[CHECKSUM].copy_from_slice(&sum.to_le_bytes());
            });
            stack.refuses("up", 1, &[&format!("\"{node}\""), "newer vblk", found]);
        }
    }
    let stack = used(small(&[CRYPT]));
    edit_headers(&stack, &header_copies(CRYPT).concat(), |block| block[7] = 3);
    stack.refuses("up", 1, &[r#"crypt "secret""#, "version 3"]);
}

#[test]
fn a_file_that_another_stack_uses_is_refused() {
    let owner = started(small(&[]));
    fill(&owner, 1);
    let second = small(&[&format!("file.a.path = {:?}", owner.path("a.img"))]);
    owner.unchanged_by(|| second.refuses("up", 1, &[r#"file "a""#, "a.img is in use"]));
    assert_filled(&owner, 1);
}

#[test]
fn a_second_up_of_one_config_is_refused_and_spares_the_first() {
    let mut stack = started(small(&[]));
    fill(&stack, 1);
    stack.refuses("up", 1, &["in use", "`vblk down`"]);
    assert_filled(&stack, 1);
    stack.down();
}

#[test]
fn a_socket_path_that_is_too_long_is_a_config_error() {
    for key in ["disk.web.nbd", "disk.web.vhost_user", "run_dir"] {
        let stack = small(&[&format!("{key} = '{}'", "x".repeat(108))]);
        for command in ["check", "up"] {
            stack.refuses(command, 2, &["vblk.toml", "socket path", "the limit is 107"]);
        }
    }
}

#[test]
fn whatever_has_the_name_of_a_socket_is_left_alone() {
    let stack = used(plain_stack());
    for name in ["web.nbd", "web.vhost"] {
        stack.write(name, "somebody's notes");
        stack.refuses("up", 1, &[r#"disk "web""#, name, "something else has that name"]);
        fs::remove_file(stack.path(name)).unwrap();

        let _listener = UnixListener::bind(stack.path(name)).unwrap();
        stack.refuses("up", 1, &[r#"disk "web""#, name, "in use"]);
        UnixStream::connect(stack.path(name)).expect("the socket was taken from its owner");
        fs::remove_file(stack.path(name)).unwrap();
    }
}

#[test]
fn a_file_with_the_name_of_the_control_socket_is_left_alone() {
    let stack = used(small(&["run_dir = '.'"]));
    stack.write("control.sock", "somebody's notes");
    stack.refuses("up", 1, &["control.sock"]);
}

#[test]
fn a_missing_folder_is_named_and_not_made() {
    for (key, node) in [("file.a.path", r#"file "a""#), ("disk.web.nbd", r#"disk "web""#)] {
        let stack = used(small(&[]));
        fs::remove_file(stack.path("vblk.record")).unwrap();
        stack.set(&format!("{key} = 'unmounted/name'"));
        stack.refuses("up", 1, &[node, "unmounted does not exist"]);
        assert!(!stack.path("unmounted").exists());
    }
}

#[test]
fn a_missing_file_without_a_size_is_refused() {
    let stack = small(&[]);
    stack.unset("file.a.size");
    stack.refuses("up", 1, &[r#"file "a""#, "a.img does not exist", "`size`"]);
}

#[test]
fn a_node_that_cannot_open_fails_its_own_disk_and_no_other() {
    let mut stack = small(&[SNAP, OTHER_DISK]);
    let foreign = noise(1, 8 * MIB);
    stack.write("a.img", &foreign);
    stack.up();
    let states = ["pool", "web", "other"].map(|name| stack.node(name)["state"].clone());
    assert_eq!(states, ["failed", "failed", "ok"]);
    assert_says(&stack.run("status").ok(), &["`vblk format pool`"]);
    assert!(!stack.path("web.nbd").exists());

    let mut other = stack.nbd("other.nbd");
    other.write(0, &[7; 512]).unwrap();
    assert_eq!(other.read(0, 512).unwrap(), [7; 512]);
    stack.down();
    assert!(stack.read("a.img") == foreign);
}
