//! eBPF classifiers from clang: the examples, swapping, maps, and those that break the rules.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use vblk_testkit::classifier::{compile, example};
use vblk_testkit::{
    KIB, MIB, Nbd, Op, Outcome, Signal, Stack, assert_same, assert_says, contains, noise,
};

use crate::manual::{SOURCE, build};
use crate::reload::{load, reload};
use crate::{OTHER_DISK, SNAP, VBLK, assert_filled, fill, small, started};

const SECOND_FILE: &str = "file.b = { path = 'b.img', size = '32M' }";

fn try_load(stack: &Stack, name: &str) -> Outcome {
    stack.run(&format!("classifier load web {}", stack.path(&format!("{name}.o")).display()))
}

/// A running stack whose disk has this example in its config.
fn with(name: &str, changes: &[&str]) -> Stack {
    let stack = small(changes);
    example(&stack, name);
    stack.set(&format!("disk.web.classifier = '{name}.o'"));
    started(stack)
}

fn word(stack: &Stack, map: &str) -> u64 {
    stack.run(&format!("classifier get web {map} 0")).ok().trim().parse().unwrap()
}

#[test]
#[ignore = "needs clang"]
fn swaps_under_load_lose_no_request() {
    let stack = started(small(&[SNAP]));
    ["pass", "protect", "replicate"].into_iter().for_each(|name| example(&stack, name));
    compile(&stack, "twice", "VBLK_BOUNDARY(4096);
        u64 calls;
        int classify(struct vblk_request *r) {
            calls++;
            if (r->offset % 4096 + r->len > 4096 || r->saved[3] != r->hop * r->offset) return VBLK_INVALID;
            r->saved[3] += r->offset;
            vblk_send(0, r->offset);
            return r->hop ? VBLK_FORWARD : VBLK_CALL_AGAIN;
        }");
    let load = load(&stack);
    for round in 0..3 {
        for name in ["pass", "twice", "protect", "replicate", "twice"] {
            try_load(&stack, name).ok();
            load.advance(100);
        }
        assert!(word(&stack, "calls") >= 100);
        stack.run(&format!("snap create pool/web@{round}")).ok();
        stack.kill("pool");
        load.advance(100);
        stack.run(&format!("snap delete pool/web@{round}")).ok();
        stack.run("classifier unload web").ok();
    }
    load.finish();
    assert_says(&stack.run("classifier show web").fails(1), &["has no classifier"]);
}

#[test]
#[ignore = "needs clang"]
fn a_protected_range_stays_so_through_every_restart_until_the_config_has_another_classifier() {
    let mut stack = started(small(&[]));
    fill(&stack, 1);
    example(&stack, "protect");
    try_load(&stack, "protect").ok();
    stack.run("classifier set web ranges 2 1M 0x1000").ok();
    let is_protected = |stack: &Stack| {
        let (mut client, old) = (stack.nbd("web.nbd"), &noise(1, 2 * MIB)[MIB - 512..][..8 * KIB]);
        client.write(MIB - 512, &old[..512]).unwrap();
        client.write(MIB + 4 * KIB, &old[4608..]).unwrap();
        client.write(MIB - 512, &old[..1024]).is_err()
            && client.zero(0, 2 * MIB, true).is_err()
            && client.trim(MIB + 3584, 512).is_err()
    };
    assert!(is_protected(&stack));
    stack.kill("router");
    try_load(&stack, "protect").ok();
    reload(&stack, "");
    assert!(is_protected(&stack));
    assert_eq!(word(&stack, "refused"), 6);

    std::fs::remove_file(stack.path("protect.o")).unwrap();
    assert_eq!(stack.stop(Signal::KILL).code, None);
    stack.up();
    assert!(is_protected(&stack));
    assert_filled(&stack, 1);
    assert_says(&stack.supervisor().stdout(), &["protect.o, as `vblk classifier` left it"]);
    assert_eq!(stack.run("classifier get web ranges 1 3").ok(), "0\n1048576\n4096\n");
    assert_says(&stack.run("classifier show web").ok(), &["protect.o", "ranges   16"]);
    assert_says(&stack.run("classifier set web ranges 15 1 2").fails(1), &["has 16 words"]);
    assert_says(&stack.run("classifier get web range").fails(1), &["no map \"range\"", "ranges"]);

    example(&stack, "pass");
    assert_eq!(reload(&stack, "disk.web.classifier = 'pass.o'")["changed"], json!(["web"]));
    assert!(!is_protected(&stack));
    stack.unset("disk.web.classifier");
    stack.restart();
    assert_eq!(stack.node("web").get("classifier"), None);
}

#[test]
#[ignore = "needs clang"]
fn a_reload_takes_a_classifier_whose_file_has_changed_unless_that_is_broken() {
    let stack = with("pass", &[]);
    fill(&stack, 1);
    stack.write("pass.o", "int classify();");
    assert_says(&stack.run("reload").fails(1), &["pass.o is refused", "nothing was changed"]);
    assert_says(&stack.run("check").fails(2), &["pass.o is refused"]);
    stack.kill("router");
    assert_filled(&stack, 1);
    compile(
        &stack,
        "pass",
        "int classify(struct vblk_request *r) { return r->op ? VBLK_NO_SPACE : VBLK_OK; }",
    );
    reload(&stack, "");
    assert_eq!(stack.vhost("web.vhost").read(0, 8 * KIB).unwrap(), [0; 8 * KIB]);
    assert!(stack.nbd("web.nbd").write(0, &[1; 512]).is_err());
}

#[test]
#[ignore = "needs clang"]
fn replication_keeps_two_nodes_alike_and_reads_from_the_second_when_the_first_fails() {
    let stack = with("replicate", &[SECOND_FILE, "disk.web.on = ['a', 'b']"]);
    let load = load(&stack);
    load.advance(2000);
    let (mut client, model) = load.finish();
    client.discard(16 * MIB, MIB).unwrap();
    assert_same(&stack.read("b.img"), &stack.read("a.img"), "the second node");
    assert_says(&stack.run("classifier unload web").fails(1), &["several nodes"]);

    stack.open("a.img").set_len(0).unwrap();
    model.verify(&client.read(0, model.span()).unwrap());
    assert!(word(&stack, "read_errors") > 0);
    assert!(client.write(16 * MIB, &[1; 512]).is_err() && client.flush().is_err());
    stack.kill("router");
    reload(&stack, "disk.web.iops = 100000");
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
    assert_says(&stack.run("down").fails(1), &["its last flush failed"]);
}

#[test]
#[ignore = "needs clang"]
fn encryption_routing_leaves_only_the_start_in_the_clear() {
    let crypt = "crypt.secret = { on = 'a', key_file = 'web.key', pbkdf = 'pbkdf2' }";
    let stack = with("encrypt", &[SECOND_FILE, crypt, "disk.web.on = ['secret', 'b']"]);
    let load = load(&stack);
    stack.kill("secret");
    load.advance(500);
    drop(load.finish());
    fill(&stack, 1);
    assert_filled(&stack, 1);
    let plain = noise(1, 2 * MIB);
    assert_same(&stack.read_at("b.img", 0, MIB), &plain[..MIB], "the clear part");
    assert!(
        ["a.img", "b.img"].iter().all(|file| !contains(&stack.read(file), &plain[MIB..][..64]))
    );
}

#[test]
#[ignore = "needs clang"]
fn one_that_breaks_a_rule_is_stopped_at_a_named_instruction_and_other_disks_run_on() {
    let stack = started(small(&[OTHER_DISK, "disk.other.vhost_user = 'other.vhost'"]));
    fill(&stack, 1);
    example(&stack, "pass");
    let neighbour = vblk_testkit::Load::start(stack.vhost("other.vhost"), 1, 16, 4 * MIB);
    for (body, why) in [
        ("for (;;) map[0]++;", ["goto", "used up its instructions"]),
        ("return map[r->len];", ["*(u64 *)", "map `map`"]),
        ("return ((volatile u8 *)r)[200];", ["*(u8 *)", "offset 200"]),
        ("*(volatile u64 *)r->len = 1; return 0;", ["*(u64 *)", "writes 8 bytes"]),
        ("vblk_send(0, r->disk_size); return VBLK_FORWARD;", ["call", "at offset 33554432"]),
        ("vblk_send(0, -r->len); return VBLK_FORWARD;", ["call", "which has 33554432 bytes"]),
        ("vblk_send(0, r->offset + 1); return VBLK_FORWARD;", ["call", "blocks of 512"]),
        ("vblk_send(r->nodes, 0); return VBLK_FORWARD;", ["call", "node 1, and `on` lists 1"]),
        ("vblk_send(0, 0); vblk_send(0, r->len); return VBLK_FORWARD;", ["call", "two nodes"]),
        ("vblk_send_as(r->op + VBLK_ZERO); return 0;", ["call", "only a discard"]),
        ("vblk_send(0, r->offset); return VBLK_CALL_AGAIN;", ["exit", "more than 8 hops"]),
        ("return r->op + VBLK_FORWARD;", ["exit", "has not called vblk_send"]),
        ("return r->op - 1;", ["exit", "-1, which is no verdict"]),
    ] {
        let source = format!(
            "volatile u64 map[2]; int classify(struct vblk_request *r) {{ (void)r; {body} }}"
        );
        compile(&stack, "bad", &source);
        try_load(&stack, "bad").ok();
        let mut client = stack.nbd("web.nbd");
        assert!(client.read(0, 4096).is_err(), "{body}");
        stack.wait_for_state("web", "failed");
        let detail = stack.node("web")["detail"].to_string();
        assert_says(&detail, &["stopped at instruction ", why[0], why[1]]);
        assert!(client.write(0, &[0; 512]).is_err() && client.flush().is_ok());
        neighbour.advance(50);
    }
    neighbour.finish();
    assert_eq!(stack.restarts("router"), 0);
    stack.kill("router");
    assert!(stack.nbd("web.nbd").write(0, &[0; 512]).is_err());
    try_load(&stack, "pass").ok();
    assert_eq!(stack.node("web")["state"], "ok");
    assert_filled(&stack, 1);
}

#[test]
#[ignore = "needs clang"]
fn what_is_no_classifier_is_refused_and_the_old_one_stays() {
    let stack = with("pass", &[]);
    compile(
        &stack,
        "helper",
        "void printk(void); int classify(struct vblk_request *r) { printk(); return r->op; }",
    );
    compile(
        &stack,
        "boundary",
        "VBLK_BOUNDARY(5000); int classify(struct vblk_request *r) { return r->op; }",
    );
    compile(&stack, "nameless", "int other(void) { return 0; }");
    stack.tool("mkfifo pipe.o").ok();
    for (name, why) in [
        ("helper", "printk"),
        ("boundary", "5000"),
        ("nameless", "classify"),
        ("pipe", "not a file"),
        ("absent", "No such file"),
    ] {
        assert_says(&try_load(&stack, name).fails(1), &["is refused", why]);
    }
    assert_eq!(stack.node("web")["classifier"], json!(stack.path("pass.o")));
}

#[test]
#[ignore = "needs clang"]
fn a_translation_cache_learns_from_its_function_and_then_goes_past_it() {
    let mut cargo = Command::new(env!("CARGO"));
    build(cargo.args(["build", "--offline", "--example", "scatter"]).current_dir(SOURCE));
    let exec = Path::new(VBLK).parent().unwrap().with_file_name("debug/examples/scatter");
    let function = format!("function.map = {{ on = 'a', exec = {exec:?}, args = ['8192'] }}");
    let stack = with("translate", &[&function, "file.a.size = '512M'\ndisk.web.on = ['map', 'a']"]);
    let load = load(&stack);
    stack.kill("map");
    load.advance(1000);
    let (mut client, model) = load.finish();
    let second = stack.read_at("a.img", 40_503 % 8192 * 64 * KIB, 64 * KIB);
    assert_same(&client.read(64 * KIB, 64 * KIB).unwrap(), &second, "the second cluster");

    let counts = || [word(&stack, "hits"), word(&stack, "misses"), stack.calls("map")];
    let [hits, misses, calls] = counts();
    model.verify(&client.read(0, model.span()).unwrap());
    assert_eq!(counts(), [hits + 128, misses, calls]);
    // Eight clusters of one set, which has four lines.
    let places = || (0..8).map(|it| (it * 1024 + 500) * 64 * KIB);
    places().for_each(|at| client.write(at, &noise(at as u64, 4 * KIB)).unwrap());
    for at in places() {
        assert_same(&client.read(at, 4 * KIB).unwrap(), &noise(at as u64, 4 * KIB), "a cluster");
    }
    assert!(word(&stack, "misses") >= misses + 12);
}

#[test]
#[ignore = "needs clang"]
fn a_write_through_is_flushed_on_the_node_of_every_hop() {
    let stack =
        small(&["slice.x = { on = 'a', size = '1M' }\nslice.y = { on = 'a', offset = '1M' }"]);
    compile(
        &stack,
        "chain",
        "int classify(struct vblk_request *r) { vblk_send(r->hop, r->offset); return r->hop ? VBLK_FORWARD : VBLK_CALL_AGAIN; }",
    );
    stack.set("disk.web = { on = ['x', 'y'], classifier = 'chain.o' }");
    let stack = started(stack);
    let (mut client, calls) = (stack.nbd("web.nbd"), || ["x", "y"].map(|node| stack.calls(node)));
    client.write(0, &[1; 512]).unwrap();
    // From here on, a slice is called only for flushes.
    let before = calls();
    client.request(Nbd::WRITE, Nbd::FUA, 0, 512, &[2; 512]).unwrap();
    assert_eq!(calls(), before.map(|calls| calls + 1));
}

#[test]
#[ignore = "needs clang"]
fn only_a_reload_that_works_takes_a_new_object() {
    let stack = with("pass", &[SNAP]);
    example(&stack, "protect");
    try_load(&stack, "protect").ok();
    stack.run("classifier set web ranges 0 0 1M").ok();
    stack.run("snap create pool/web@old").ok();
    let is_protected = || stack.nbd("web.nbd").write(0, &[1; 512]).is_err();
    compile(&stack, "pass", "u64 other;\n#include \"pass.c\"");
    stack.run("snap rollback pool/web@old").ok();
    assert!(is_protected());
    stack.set("slice.late = { on = 'pool/web@old', offset = '1T' }");
    assert_says(&stack.run("reload").fails(1), &["gone back"]);
    assert!(is_protected());
    stack.set("slice.late.offset = 0");
    assert_says(&stack.run("reload").ok(), &["goes by the config again"]);
    assert!(!is_protected());
}

#[test]
#[ignore = "needs clang"]
fn a_disk_that_had_failed_starts_with_the_classifier_of_the_config_then() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let stack =
        started(small(&[OTHER_DISK, &format!("disk.web.nbd = '{}'", taken.local_addr().unwrap())]));
    compile(
        &stack,
        "deny",
        "int classify(struct vblk_request *r) { (void)r; return VBLK_IO_ERROR; }",
    );
    reload(&stack, "disk.web = { nbd = 'web.nbd', classifier = 'deny.o' }");
    assert!(stack.nbd("web.nbd").write(0, &[1; 512]).is_err());
}

#[test]
#[ignore = "needs clang"]
fn a_request_that_waits_for_its_turn_is_not_overtaken() {
    let stack = small(&[]);
    compile(
        &stack,
        "slow",
        "volatile u64 sink, next;
        int classify(struct vblk_request *r) {
            for (int i = 0; i < 800; i++) sink++;
            return r->offset == 512 * next++ ? VBLK_OK : VBLK_INVALID;
        }",
    );
    stack.set("disk.web.classifier = 'slow.o'");
    let stack = started(stack);
    let (mut client, mut done) = (stack.vhost("web.vhost"), Vec::new());
    (0..64).for_each(|slot| client.submit(slot, Op::Read(512 * slot, 512)));
    while !client.is_idle() {
        client.complete(&mut done);
    }
    assert!(done.iter().all(|(_, result)| result.is_ok()), "{done:?}");
}
