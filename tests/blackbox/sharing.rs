//! Limits, weights and counts on a real stack. How well they hold is for the router's own tests,
//! whose clock stands still, and for the benchmark.

use serde_json::{Value, json};
use vblk_testkit::{KIB, Load, MIB, Op, assert_says, noise, wait_until};

use crate::reload::{load, reload};
use crate::{SNAP, small, started};

#[test]
fn limits_and_weights_change_under_load() {
    let other = "snap.pool.volumes.other = '8M'\ndisk.other = { on = 'pool/other', vhost_user = 'other.vhost' }";
    let stack = started(small(&[SNAP, other]));
    let loads = [load(&stack), Load::start(stack.vhost("other.vhost"), 2, 16, 4 * MIB)];
    for round in 1..=12 {
        let (iops, weight) = (500 * round, 1 << round);
        let changes = reload(
            &stack,
            &format!(
                "disk.web = {{ iops = {iops}, bandwidth = '{}M', weight = {weight} }}",
                10 * round
            ),
        );
        assert_eq!(changes["removed"], json!([]));
        loads.iter().for_each(|load| load.advance(100));
        if round % 4 == 0 {
            stack.kill("pool");
            ["iops", "bandwidth", "weight"]
                .iter()
                .for_each(|key| stack.unset(&format!("disk.web.{key}")));
            reload(&stack, "");
        }
    }
    drop(loads.map(Load::finish));
    assert!(stack.node("web")["usage"]["waited_nanoseconds"].as_u64().unwrap() > 0);
}

#[test]
fn a_low_limit_holds_up_neither_zeroing_nor_a_new_limit_nor_a_stop() {
    let mut stack = started(small(&["disk.web.bandwidth = 1"]));
    let mut client = stack.vhost("web.vhost");
    client.write_zeroes(0, 32 * MIB, true).unwrap();
    let writes =
        |stack: &vblk_testkit::Stack| stack.node("web")["usage"]["write"]["requests"].clone();
    (0..32).for_each(|slot| client.submit(slot, Op::Write(0, 4 * KIB)));
    client.send();
    // Each takes more than an hour's worth.
    for done in 1..=2 {
        wait_until("a write", || writes(&stack) == done);
        reload(&stack, &format!("disk.web.bandwidth = {}", done + 1));
    }
    stack.down();
}

#[test]
fn usage_is_exact_outlives_the_router_and_is_logged_at_the_end() {
    let mut stack = started(small(&[SNAP]));
    for _ in 0..2 {
        let mut client = stack.nbd("web.nbd");
        client.write(0, &noise(1, MIB)).unwrap();
        (0..3).for_each(|_| drop(client.read(512, 200 * KIB).unwrap()));
        client.zero(MIB, 4 * KIB, false).and_then(|()| client.trim(0, MIB)).unwrap();
        client.flush().unwrap();
        stack.kill("router");
    }
    assert!(stack.vhost("web.vhost").read(16 * MIB, 512).is_err());
    let usage = stack.node("web")["usage"].clone();
    let tally = |kind: &str| ["requests", "bytes"].map(|it| usage[kind][it].as_u64().unwrap());
    let kinds = ["write", "read", "zero", "flush"];
    assert_eq!(kinds.map(tally), [[2, 2 << 20], [6, 1200 << 10], [4, 2056 << 10], [2, 0]]);
    assert!(kinds.iter().all(|kind| usage[kind]["nanoseconds"].as_u64().unwrap() > 0));
    assert_eq!((&usage["errors"], &usage["waited_nanoseconds"]), (&json!(1), &json!(0)));
    assert_eq!(stack.node("pool")["usage"], Value::Null);
    stack.run("down").ok();
    assert_says(&stack.ended().stderr, &[&usage.to_string()]);
}
