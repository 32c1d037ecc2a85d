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

#[test]
fn a_killed_router_tears_no_sector() {
    const LEN: usize = 16 * KIB;
    let config = "file.a = { path = 'a.img', size = '1M' }
        disk.web = { on = 'a', vhost_user = 'web.vhost' }";
    let mut stack = start(config);
    for round in 0..30 {
        let mut client = stack.vhost("web.vhost");
        let router = stack.proc("router");
        for pass in 0..40u8 {
            let mut done = Vec::new();
            while !client.is_idle() {
                client.complete(&mut done);
            }
            for slot in 0..Vhost::SLOTS {
                client.buffer(slot)[..LEN].fill(pass);
                client.submit(slot, Op::Write(slot * LEN, LEN));
            }
            client.send();
        }
        // The router is most likely at those writes, and the first of them end before the last.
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
