//! Key files that are odd, generated, changed or gone, and what the record knows of a crypt node.

use std::fs;

use serde_json::json;
use vblk_testkit::{MIB, Proc, Process, Stack, assert_says, noise, wait_until};

use super::{args, crypt, volume};
use crate::{CRYPT, SNAP, assert_filled, plain_stack, small, started, used};

#[track_caller]
pub fn wait_for_detail(stack: &Stack, node: &str, phrase: &str) {
    wait_until(phrase, || {
        let node = stack.node(node);
        node["state"] == "degraded" && node["detail"].to_string().contains(phrase)
    });
}

#[test]
fn an_odd_key_file_gets_its_cause_and_a_blank_one_makes_no_header() {
    let stack = used(volume("luks2"));
    for (content, cause) in [
        ("", "is empty"),
        ("\n", "only a newline"),
        ("\u{feff}one", "starts with a byte-order mark"),
        ("one\r\n", "CR LF"),
    ] {
        stack.write("web.key", content);
        assert_says(&stack.up_refused().fails(1), &["web.key opens no key slot", cause]);
    }
    let new = small(&[CRYPT]);
    for (content, cause) in [
        ("", "is empty"),
        ("\n", "only a newline"),
        ("\u{feff}\r\n", "only a newline"),
        (" \t\0\n", "only white space"),
    ] {
        new.write("web.key", content);
        assert_says(&new.up_refused().fails(1), &["web.key", cause]);
        assert_eq!(new.read_at("a.img", 0, MIB), vec![0; MIB]);
        stack.write("blank", content);
        stack.refuses(&args(&stack, "add", Some("one"), Some("blank")), 1, &["blank", cause]);
    }
}

/// `count` crypt nodes in one pool, with one key file and the usual hash.
fn many_nodes(count: usize) -> Stack {
    let stack = small(&[SNAP]);
    for n in 0..count {
        stack.set(&format!(
            "snap.pool.volumes.v{n} = '20M'\n\
             crypt.c{n} = {{ on = 'pool/v{n}', key_file = 'shared.key' }}\n\
             disk.d{n} = {{ on = 'c{n}', nbd = 'd{n}.nbd' }}"
        ));
    }
    stack
}

fn kdf_of(stack: &Stack, node: &str) -> serde_json::Value {
    stack.call("crypt.slots", json!({"node": node})).unwrap()["slots"][0]["kdf"].take()
}

#[test]
fn a_generated_key_skips_the_slow_hash_in_every_node_and_is_never_generated_twice() {
    let mut stack = started(many_nodes(2));
    for node in ["c0", "c1"] {
        assert_eq!(kdf_of(&stack, node)["iterations"], 1000);
    }
    stack.down();
    fs::remove_file(stack.path("shared.key")).unwrap();
    stack.set(
        "snap.pool.volumes.new = '20M'\ncrypt.new = { on = 'pool/new', key_file = 'shared.key' }",
    );
    stack.up();
    assert_says(
        &stack.node("new")["detail"].to_string(),
        &["is missing", "was made with that file"],
    );
    assert!(!stack.path("shared.key").exists());
}

#[test]
fn nodes_take_turns_at_the_slow_hash() {
    let stack = many_nodes(3);
    stack.write("shared.key", "a few words");
    let mut up = Process::spawn(&mut stack.command("up"));
    let supervisor = Proc(up.pid());
    let most = std::cell::Cell::new(0);
    let is_hashing = |child: &Proc| child.try_bytes("status", "VmRSS") > Some(128 * MIB);
    assert!(up.prints("vblk up to be ready", |out| {
        // Twice, as one may hand over to the next while we look.
        let hashing: Vec<_> = supervisor.children().into_iter().filter(is_hashing).collect();
        most.set(most.get().max(hashing.into_iter().filter(is_hashing).count()));
        out.lines().any(|line| line == "ready")
    }));
    assert_eq!(most.get(), 1);
    assert_eq!(kdf_of(&stack, "c2")["type"], "argon2id");
    stack.run("status --check").ok();
}

#[test]
fn a_node_is_degraded_while_its_key_file_would_not_open_it() {
    let mut stack = started(volume("luks2"));
    crypt(&stack, "change", None, Some("two"));
    stack.run("status --check").fails(1);
    wait_for_detail(&stack, "secret", "web.key no longer opens it");
    stack.write("web.key", "two");
    stack.wait_for_state("secret", "ok");
    stack.rename("web.key", "moved");
    wait_for_detail(&stack, "secret", "web.key is missing");
    crate::reload::reload(&stack, "crypt.secret.key_file = 'moved'");
    stack.wait_for_state("secret", "ok");
    stack.restart();

    let stack = started(plain_stack());
    let key = stack.read("web.key");
    stack.write("web.key", noise(1, 32));
    wait_for_detail(&stack, "secret", "no longer opens it");
    stack.write("web.key", key);
    stack.wait_for_state("secret", "ok");
}

#[test]
fn a_plain_volume_refuses_another_key_or_sector_size_until_that_is_adopted() {
    let stack = plain_stack();
    stack.set("crypt.secret.sector_size = 4096");
    let mut stack = used(stack);
    let key = stack.read("web.key");
    stack.write("web.key", noise(1, 64));
    assert_says(&stack.up_refused().fails(1), &["web.key or its sector size has changed"]);
    stack.write("web.key", key);
    stack.unset("crypt.secret.sector_size");
    assert_says(&stack.up_refused().fails(1), &["sector_size = 4096", "vblk adopt secret"]);
    stack.set("crypt.secret.sector_size = 4096");
    stack.up();
    assert_filled(&stack, 1);
    stack.down();
    stack.write("web.key", noise(1, 64));
    stack.run("adopt secret").ok();
    stack.up();
}

#[test]
fn a_known_header_is_not_swapped_or_made_anew_and_gets_no_new_key() {
    let stack = used(small(&[CRYPT]));
    let other = used(small(&[CRYPT]));
    stack.write("web.key", other.read("web.key"));
    stack.write_at("a.img", 0, &other.read_at("a.img", 0, MIB));
    stack.refuses("up", 1, &[r#"crypt "secret""#, "it had the LUKS volume"]);
    fs::remove_file(stack.path("web.key")).unwrap();
    stack.open("a.img").set_len(0).unwrap();
    stack.open("a.img").set_len(32 * MIB as u64).unwrap();
    stack.refuses("up", 1, &["vblk forget secret"]);
}
