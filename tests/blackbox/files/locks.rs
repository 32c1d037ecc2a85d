//! Who else can get at a file that a stack has.

use std::thread;

use vblk_testkit::{assert_says, wait_until};

use crate::{assert_filled, fill, small, started, used};

#[test]
fn the_lock_on_a_file_never_lapses_between_routers() {
    let mut stack = started(small(&[]));
    fill(&stack, 1);
    let rival = stack.open("a.img");
    // It waits in the kernel, and so gets the lock if that is free for any instant.
    let rival = thread::spawn(move || rival.lock());
    for _ in 0..2 {
        stack.run("restart router").ok();
        stack.kill("router");
        stack.wait_for_state("web", "ok");
    }
    assert_filled(&stack, 1);
    assert!(!rival.is_finished());
    stack.down();
    rival.join().unwrap().unwrap();
}

/// NFS refuses an exclusive lock on a handle that cannot write.
#[test]
fn a_reader_asks_for_no_exclusive_lock_when_its_router_dies() {
    let mut stack = used(small(&[]));
    stack.set("file.a.read_only = true");
    stack.up();
    let other_reader = stack.open("a.img");
    other_reader.lock_shared().unwrap();
    stack.kill("router");
    stack.wait_for_state("web", "ok");
    assert_filled(&stack, 1);
}

#[test]
#[ignore = "needs QEMU"]
fn qemu_and_vblk_keep_each_other_from_writing() {
    let mut stack = started(small(&[]));
    stack.kill("router");
    let refusal = stack.tool("qemu-img resize -f raw a.img +1M").run().fails(1);
    assert_says(&refusal, &["lock"]);
    stack.down();

    let line = "qemu-storage-daemon --pidfile pid --blockdev driver=file,node-name=f,filename=a.img \
                --nbd-server addr.type=unix,addr.path=qemu.nbd --export nbd,id=e,node-name=f,writable=on";
    let _qemu = stack.tool(line).spawn();
    wait_until("QEMU to start", || stack.path("pid").exists());
    let reader =
        small(&[&format!("file.a = {{ path = {:?}, read_only = true }}", stack.path("a.img"))]);
    thread::scope(|scope| {
        for stack in [&stack, &reader] {
            scope.spawn(|| assert_says(&stack.up_refused().fails(1), &["a.img is in use"]));
        }
    });
}
