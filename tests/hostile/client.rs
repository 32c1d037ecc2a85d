//! A guest, a VMM or an NBD client that misbehaves harms no other disk.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use vblk_testkit::virtio::{self, Frontend, Guest, IN, INDIRECT, NEXT, OUT, REGION, WRITABLE};
use vblk_testkit::{KIB, MIB, Stack, assert_same, noise, wait_until};

use crate::{beside_a_load, shared_pool};

fn up() -> Stack {
    let mut stack = shared_pool();
    stack.up();
    stack.nbd("bad.nbd").write(0, &noise(1, MIB)).unwrap();
    stack
}

fn attach(stack: &Stack) -> (Frontend, Guest) {
    let mut vmm = virtio::negotiate(UnixStream::connect(stack.path("bad.vhost")).unwrap(), 0);
    let mut guest = Guest::new(0);
    guest.attach(&mut vmm);
    (vmm, guest)
}

fn assert_serves_the_next(stack: &Stack) {
    assert_same(&attach(stack).1.read(1024, 4096), &noise(1, MIB)[512 * KIB..][..4096], "the disk");
}

pub fn loops_and_wild_addresses() {
    let stack = up();
    beside_a_load(&stack, || {
        let (_vmm, mut guest) = attach(&stack);
        for address in [2 * REGION - 512, 2 * REGION, usize::MAX - 511] {
            assert_ne!(guest.request(OUT, 1024, &[(address, 1024, 0)]), 0);
            assert_ne!(guest.request(IN, 0, &[(address, 1024, WRITABLE)]), 0);
        }
        let table = guest.put(&[0; 32]);
        guest.descriptor(table, (table, 16, NEXT), 1);
        guest.descriptor(table + 16, (table, 16, NEXT), 0);
        let head = guest.chain(&[(table, 32, INDIRECT)]);
        guest.offer(head);
        wait_until("the queue to stop", || guest.error.read().is_ok());
    });
    assert_serves_the_next(&stack);
    stack.wait_for_log(&["loops"]);
}

/// The router finds that out by a copy, by a system call, or by a look at the rings.
pub fn memory_that_is_cut_short() {
    let stack = up();
    beside_a_load(&stack, || {
        for (kind, flags, left) in [(OUT, 0, REGION), (IN, WRITABLE, REGION), (IN, WRITABLE, 0)] {
            let (vmm, mut guest) = attach(&stack);
            guest.file.set_len(left as u64).unwrap();
            if left == 0 {
                guest.kick();
            } else {
                guest.send(kind, 0, &[(REGION - 4096, 256 * KIB, flags)]);
            }
            wait_until("the router to hang up", || virtio::has_ended(&vmm));
            assert!(left == 0 || guest.used() == 0, "it was acknowledged");
        }
    });
    assert_serves_the_next(&stack);
    stack.wait_for_log(&["cut its memory short"]);
}

pub fn a_jammed_doorbell() {
    let stack = up();
    beside_a_load(&stack, || {
        let (vmm, mut guest) = attach(&stack);
        guest.jam_call();
        for _ in 0..100 {
            guest.want_calls(true);
            guest.read(0, 512);
        }
        (vmm, guest)
    });
    assert_serves_the_next(&stack);
}

fn nbd_request(command: u16, len: u32) -> Vec<u8> {
    let head = [0x2560_9513u32, command.into()].map(u32::to_be_bytes);
    [head.as_flattened(), &[0; 16], &len.to_be_bytes()].concat()
}

pub fn nbd_clients_that_stall_or_ask_too_much() {
    const READ: u16 = 0;
    const WRITE: u16 = 1;
    let stack = up();
    beside_a_load(&stack, || {
        let mut clients = [(); 4].map(|()| stack.nbd("bad.nbd"));
        // Never reads its answers; announces 4 GiB; stops inside its data; stops inside a header.
        clients[0].send_raw(&nbd_request(READ, 16 << 20).repeat(1000)).unwrap();
        clients[1].send_raw(&[nbd_request(WRITE, u32::MAX), noise(2, MIB)].concat()).unwrap();
        clients[2].send_raw(&[nbd_request(WRITE, 16 << 20), noise(2, MIB)].concat()).unwrap();
        clients[3].send_raw(&nbd_request(WRITE, 512)[..9]).unwrap();
        let greeted = |_| {
            let mut socket = UnixStream::connect(stack.path("bad.nbd")).unwrap();
            socket.read_exact(&mut [0; 18]).and_then(|()| socket.write_all(&[0, 0])).unwrap();
            socket
        };
        let silent: Vec<_> = (0..200).map(greeted).collect();
        assert_same(&stack.nbd("bad.nbd").read(0, MIB).unwrap(), &noise(1, MIB), "the disk");
        (clients, silent)
    });
}
