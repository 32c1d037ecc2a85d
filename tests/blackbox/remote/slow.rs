//! Remote legs that answer, but slowly.

use serde_json::json;
use vblk_testkit::bench::Cell;
use vblk_testkit::{MIB, Stack, assert_says};

use super::{Kind, Server};
use crate::{assert_filled, fill, stack, started};

/// A mirror of these servers, as the legs `far` and `other`.
fn mirror_of(servers: &[Server; 2]) -> Stack {
    let other = servers[1].node().replace("remote.far", "remote.other");
    let top = "mirror.safe.on = ['far', 'other']
        disk.web = { on = 'safe', vhost_user = 'web.vhost', nbd = 'web.nbd' }";
    let stack = stack(&format!("{}\n{other}\n{top}", servers[0].node()));
    stack.run("format safe --yes").ok();
    let stack = started(stack);
    stack.wait_for_state("safe", "ok");
    stack
}

/// The percentage of a second's random reads that the second leg gets.
fn share_of_the_second(servers: [&'static str; 2]) -> u64 {
    let servers = servers.map(|args| Server::new(Kind::Nbdkit(args)));
    let stack = mirror_of(&servers);
    let reads = || {
        let status = stack.call("metrics", json!({})).unwrap();
        ["far", "other"].map(|leg| {
            let node = status["nodes"].as_array().unwrap().iter().find(|it| it["name"] == leg);
            node.unwrap()["traffic"]["read"]["requests"].as_u64().unwrap()
        })
    };
    let (mut client, load) = (stack.vhost("web.vhost"), Cell::parse("read-8").unwrap());
    load.run([&mut client], 1.0);
    let before = reads();
    load.run([&mut client], 1.0);
    let [first, second] = [0, 1].map(|leg| reads()[leg] - before[leg]);
    100 * second / (first + second)
}

#[test]
#[ignore = "needs nbdkit"]
fn reads_spread_over_legs_that_are_alike_and_avoid_a_slow_one() {
    let usual = "--filter=delay file far.img rdelay=10ms";
    let slow = "--filter=delay file far.img rdelay=200ms";
    assert!((20..80).contains(&share_of_the_second([usual, usual])));
    assert!(share_of_the_second([slow, "file far.img"]) > 90);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_server_that_takes_one_write_at_a_time_slowly_leaves_and_returns_when_it_keeps_up() {
    let mut servers = [(); 2].map(|()| Server::new(Kind::Nbdkit("file far.img")));
    let mut stack = mirror_of(&servers);
    stack.down();
    servers[1].kill();
    servers[1].kind = Kind::Nbdkit("--filter=noparallel --filter=delay file far.img wdelay=400ms");
    servers[1].start();
    stack.set("remote.other.timeout = 1");
    stack.up();
    // Without the timeout, this would take minutes.
    let load = crate::reload::load(&stack);
    load.advance(2000);
    assert_says(&stack.run("status").ok(), &["leg other was too slow"]);
    let (client, model) = load.finish();
    drop(client);

    servers[1].kill();
    servers[1].kind = Kind::Nbdkit("file far.img");
    servers[1].start();
    stack.wait_for_state("safe", "ok");
    model.verify(&servers[1].home.read_at("far.img", MIB, model.span()));
    fill(&stack, 1);
    assert_filled(&stack, 1);
}
