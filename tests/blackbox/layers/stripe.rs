//! A stripe is all of its members, in the order of their headers, or it does not open.

use std::fs;

use serde_json::json;
use vblk_testkit::{KIB, MIB, Stack, assert_same, assert_says, noise};

use super::{STRIPE, allocated};
use crate::reload::{load, reload};
use crate::{BARE, FILLED, MIRROR, assert_filled, fill, small, started, used};

const FILES: [&str; 3] = ["a.img", "b.img", "c.img"];

/// Six members, which is more than one route can name.
fn six_members(size: &str) -> Stack {
    let stack = small(&[STRIPE, "stripe.wide.on = ['a', 'b', 'c', 'd', 'e', 'f']"]);
    for name in 'a'..='f' {
        stack.set(&format!("file.{name} = {{ path = '{name}.img', size = '{size}' }}"));
    }
    started(stack)
}

#[test]
fn chunks_go_to_the_members_in_turn_whatever_the_order_later() {
    let mut stack = used(small(&[STRIPE]));
    for (number, chunk) in noise(1, FILLED).chunks(64 * KIB).enumerate() {
        let stored = stack.read_at(FILES[number % 3], MIB + number / 3 * 64 * KIB, 64 * KIB);
        assert_same(&stored, chunk, "a chunk");
    }
    stack.set("stripe.wide.on = ['c', 'a', 'b']\nfile = { a.path = 'b.img', b.path = 'a.img' }");
    stack.unset("stripe.wide.chunk_size");
    stack.up();
    assert_eq!(stack.nbd("web.nbd").size(), 93 * MIB);
    assert_filled(&stack, 1);

    let (load, pid) = (load(&stack), stack.pid("wide"));
    stack.set("stripe.wide.on = ['b', 'c', 'a']");
    assert_eq!(stack.run("reload").ok(), "nothing has changed\n");
    assert_eq!(stack.pid("wide"), pid);
    load.advance(200);
    stack.freeze_and_kill("wide");
    load.advance(200);
    load.finish();
}

#[test]
fn a_missing_foreign_or_duplicated_member_is_refused_by_name() {
    let (mut stack, other) = (used(small(&[STRIPE])), used(small(&[STRIPE])));
    let (b, missing) = (stack.read("b.img"), "member 2 of 3, known as b, is missing");
    for (content, says) in [
        (other.read("b.img"), &["b is a member of another stripe than a", missing][..]),
        (stack.read("c.img"), &["b and c are copies of the same member", missing]),
        (noise(2, 2 * MIB), &["b is no member: it holds other data", missing]),
        (b[..31 * MIB].into(), &["member b has been cut short"]),
    ] {
        stack.write("b.img", content);
        stack.refuses("up", 1, says);
    }
    fs::remove_file(stack.path("b.img")).unwrap();
    stack.refuses("up", 1, &["member b cannot be used", "b.img does not exist"]);
    fs::remove_file(stack.path("vblk.record")).unwrap();
    assert_says(&stack.up_refused().fails(1), &["b is no member: it is blank", missing]);
    assert_eq!(allocated(&stack, "b.img"), 0);
    stack.write("b.img", b);

    stack.set("stripe.wide.on = ['a', 'c']");
    stack.refuses("up", 1, &["stripe \"wide\"", missing]);
    stack.set("stripe.wide = { on = ['a', 'b', 'c'], chunk_size = '128K' }");
    stack.refuses("up", 1, &["chunk_size = 128K, but the stripe was made with 64K"]);
    stack.set("stripe.wide.chunk_size = '64K'");
    stack.up();
    assert_filled(&stack, 1);
}

#[test]
fn it_is_made_over_data_only_when_asked() {
    let mut stack = used(small(&[]));
    stack.set(STRIPE);
    let before = stack.read("a.img");
    let said = stack.up_refused().fails(1);
    assert_says(&said, &["a is no member of a stripe", "`vblk format wide`"]);
    assert!(stack.read("a.img") == before && allocated(&stack, "b.img") == 0);
    stack.run("format wide --yes").ok();
    stack.up();
    fill(&stack, 2);
    stack.down();

    stack.configure(BARE);
    stack.set(MIRROR);
    stack.refuses("up", 1, &["it holds a member of a stripe"]);
}

#[test]
fn a_damaged_copy_of_a_header_is_replaced() {
    let mut stack = used(small(&[STRIPE]));
    for copy in [0, 4 * KIB, 0] {
        stack.write_at("b.img", copy + 64, &[0xff; 8]);
        stack.up();
        assert_filled(&stack, 1);
        stack.down();
    }
    [0, 4 * KIB].into_iter().for_each(|copy| stack.write_at("b.img", copy + 64, &[0xff; 8]));
    stack.refuses("up", 1, &["member b cannot be used", "both copies"]);
}

#[test]
fn a_reload_cannot_change_its_members_or_its_chunks() {
    let stack = started(small(&[STRIPE]));
    let load = load(&stack);
    stack.set("file.d = { path = 'd.img', size = '32M' }");
    for on in ["['a', 'b']", "['a', 'b', 'd']", "['a', 'b', 'c', 'd']"] {
        stack.set(&format!("stripe.wide.on = {on}"));
        let said = stack.run("reload --force").fails(1);
        assert_says(&said, &["its members cannot change", "a, b, c", "nothing was changed"]);
    }
    assert!(!stack.path("d.img").exists());
    stack.unset("file.d");
    stack.set("stripe.wide = { on = ['a', 'b', 'c'], chunk_size = '4K' }");
    assert_says(&stack.run("reload").fails(1), &["made with 64K", "gone back"]);

    // A copy that was taken under load lacks what has been written since.
    fs::copy(stack.path("b.img"), stack.path("copy.img")).unwrap();
    stack.set("stripe.wide.chunk_size = '64K'\nfile.b.path = 'copy.img'");
    assert_says(&stack.run("reload").fails(1), &["cut off a client"]);
    load.advance(200);
    load.finish();
}

#[test]
fn it_grows_when_all_members_have_and_remembers_that() {
    let mut stack = started(small(&[STRIPE]));
    let load = load(&stack);
    reload(&stack, "file = { a.size = '64M', b.size = '41M' }");
    assert_eq!(stack.nbd("web.nbd").size(), 93 * MIB);
    reload(&stack, "file.c.size = '50M'");
    assert_eq!(stack.nbd("web.nbd").size(), 120 * MIB);
    stack.nbd("web.nbd").write(119 * MIB, &noise(2, MIB)).unwrap();
    load.finish();
    stack.restart();
    assert_same(&stack.nbd("web.nbd").read(119 * MIB, MIB).unwrap(), &noise(2, MIB), "the end");
    stack.down();
    stack.open("c.img").set_len(32 * MIB as u64).unwrap();
    assert_says(&stack.up_refused().fails(1), &["member c has been cut short"]);
}

#[test]
fn the_failure_of_any_member_fails_every_flush() {
    for name in 'a'..='f' {
        let stack = six_members("2M");
        let mut client = stack.nbd("web.nbd");
        client.flush().unwrap();
        stack.open(&format!("{name}.img")).set_len(MIB as u64).unwrap();
        assert!(client.flush().is_err() && client.flush().is_err(), "{name}");
        stack.wait_for_state("wide", "failed");
        assert_eq!(stack.node("wide")["detail"], json!(format!("{name} failed")));
    }
}

#[test]
fn a_large_discard_or_unmap_is_exact_and_takes_a_call_for_each_64_mib() {
    let stack = six_members("200M");
    let (mut client, data) = (stack.nbd("web.nbd"), noise(1, 2 * MIB));
    let (start, len) = (MIB + 512, 1024 * MIB);
    for unmaps in [true, false] {
        client.write(0, &data).and_then(|()| client.write(len, &data)).unwrap();
        let calls = stack.calls("wide");
        if unmaps { client.zero(start, len, true) } else { client.trim(start, len) }.unwrap();
        // And one for the part of a chunk at either end.
        assert_eq!(stack.calls("wide") - calls, 16 + 2);
        let (mut head, mut tail) = (data.clone(), data.clone());
        head[start..].fill(0);
        tail[..start].fill(0);
        assert_same(&client.read(0, 2 * MIB).unwrap(), &head, "the start");
        assert_same(&client.read(len, 2 * MIB).unwrap(), &tail, "the end");
        let taken: usize = ('a'..='f').map(|it| allocated(&stack, &format!("{it}.img"))).sum();
        assert!(taken < 3 * MIB, "{taken}");
    }
}
