//! Files in memory, which a busy router reaches through mappings.

use std::path::Path;

use vblk_testkit::{KIB, Load, MIB, Op, Stack, Vhost, wait_until};

use crate::{FULL_STACK, VBLK};

fn start(config: &str) -> Stack {
    let mut stack = Stack::new_in(Path::new("/dev/shm"), VBLK, config);
    stack.up();
    stack
}

fn maps_the_file(stack: &Stack) -> bool {
    std::fs::read_to_string(stack.proc("router").path("maps")).unwrap().contains("/a.img")
}

#[test]
fn the_full_stack_keeps_its_data_and_lets_go_of_the_files_when_idle() {
    let mut stack = start(FULL_STACK);
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    wait_until("a mapping", || maps_the_file(&stack));
    for node in ["secret", "pool", "safe"] {
        load.advance(3000);
        stack.kill(node);
    }
    load.advance(3000);
    let (client, model) = load.finish();
    drop(client);
    wait_until("the mappings to go", || !maps_the_file(&stack));
    assert_eq!(stack.restarts("router"), 0);
    stack.restart();
    model.verify(&stack.vhost("web.vhost").read(0, model.span()).unwrap());
}

const PLAIN: &str = "file.a = { path = 'a.img', size = '1M' }
    disk.web = { on = 'a', vhost_user = 'web.vhost' }";

fn drain(client: &mut Vhost) {
    let mut done = Vec::new();
    while !client.is_idle() {
        client.complete(&mut done);
    }
    done.into_iter().for_each(|(_, result)| result.unwrap());
}

/// Overwrites the disk again and again, each time with another byte that is not zero, until the
/// router has long been using a mapping for it. The last pass is left in flight.
fn keep_busy(stack: &Stack) -> Vhost {
    const LEN: usize = 16 * KIB;
    let (mut client, mut was_mapped) = (stack.vhost("web.vhost"), false);
    let mut bytes = (1..=u8::MAX).cycle();
    wait_until("a mapping", || {
        for byte in bytes.by_ref().take(10) {
            drain(&mut client);
            for slot in 0..Vhost::SLOTS {
                client.buffer(slot)[..LEN].fill(byte);
                client.submit(slot, Op::Write(slot * LEN, LEN));
            }
            client.send();
        }
        was_mapped || {
            was_mapped = maps_the_file(stack);
            false
        }
    });
    client
}

#[test]
fn a_killed_router_tears_no_sector() {
    let mut stack = start(PLAIN);
    for round in 0..30 {
        let router = stack.proc("router");
        let mut client = keep_busy(&stack);
        // The first writes end before the last, so the router is most likely at those.
        client.complete(&mut Vec::new());
        router.kill();
        wait_until("a new router", || stack.restarts("router") > 0);
        let image = stack.read("a.img");
        let torn = image.chunks(512).position(|it| it.iter().any(|byte| *byte != it[0]));
        assert_eq!(torn, None, "round {round}");
        drop(client);
        stack.restart();
    }
}

#[test]
fn a_file_that_is_cut_inside_a_sector_fails() {
    let stack = start(PLAIN);
    let mut client = keep_busy(&stack);
    drain(&mut client);
    stack.open("a.img").set_len(MIB as u64 - 100).unwrap();
    client.read(MIB - 4096, 4096).unwrap_err();
    stack.wait_for_state("a", "failed");
}
