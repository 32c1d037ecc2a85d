//! The vdisk ring and its client library, which are the same here as on Redox.

use std::io::ErrorKind;

use vblk_os::{Doorbell, shm};
use vblk_redox_guest::ring_load;
use vblk_ring::{Channel, Side};
use vblk_testkit::{MIB, Stack, assert_same, wait_for};
use vblk_vdisk::{Client, Connection, Op, POOL_BYTES, Request, Status};

use crate::{FUNCTIONS, SNAP, assert_filled, fill, plain_stack, small, started};

pub const VDISK: &str = "disk.web.vdisk = 'web.vdisk'";

/// Waits for the last writer to be let go of.
pub fn open(stack: &Stack) -> Client {
    wait_for("a ring", || Client::open(&stack.path("web.vdisk")).ok())
}

pub fn call(client: &mut Client, op: Op, offset: usize, len: usize, buffer: usize) -> Status {
    let mut result = None;
    client.submit(Request { tag: 7, op, offset: offset as u64, len: len as u64, buffer }).unwrap();
    client.wait(|tag, status| result = Some(status).filter(|_| tag == 7)).unwrap();
    result.unwrap()
}

#[test]
fn load_by_ring_notices_the_death_of_no_function() {
    let stack = plain_stack();
    stack.set(VDISK);
    let stack = started(stack);
    let (mut client, mut victims, mut count) = (open(&stack), FUNCTIONS.into_iter(), 0);
    let model = ring_load(&mut client, 1, || {
        count += 1;
        count % 2000 != 0 && count < 8000 || victims.next().inspect(|it| stack.kill(it)).is_some()
    });
    assert_eq!(FUNCTIONS.map(|node| stack.restarts(node)), [1; 3]);

    let mut image = vec![0; model.len()];
    assert_eq!(call(&mut client, Op::Read, 0, image.len(), 0), Status::Ok);
    client.pool().read(0, &mut image);
    assert_same(&image, &model, "the disk");
}

#[test]
fn client_learns_the_geometry_discards_and_is_the_only_writer() {
    let stack = started(small(&[SNAP, VDISK]));
    fill(&stack, 1);
    let mut client = open(&stack);
    let it = client.geometry();
    assert_eq!(
        (it.size, it.block_size, it.granularity, it.read_only),
        (16 << 20, 512, 65536, false)
    );
    assert_eq!(Client::open(&stack.path("web.vdisk")).err().unwrap().kind(), ErrorKind::WouldBlock);
    assert_eq!(call(&mut client, Op::Discard, 0, 2 * MIB, 0), Status::Ok);
    assert_same(&stack.nbd("web.nbd").read(0, 2 * MIB).unwrap(), &vec![0; 2 * MIB], "the disk");
    drop(client);
    assert_eq!(call(&mut open(&stack), Op::Flush, 0, 0, 0), Status::Ok);

    let stack = started(small(&[VDISK, "disk.web.read_only = true"]));
    let (mut first, second) = (open(&stack), open(&stack));
    assert!(second.geometry().read_only);
    assert_eq!(call(&mut first, Op::Write, 0, 512, 0), Status::ReadOnly);
}

#[test]
fn bad_requests_are_refused_and_garbage_ends_only_that_ring() {
    let stack = started(small(&[VDISK]));
    fill(&stack, 1);
    let mut client = open(&stack);
    for (op, offset, len, buffer) in [
        (Op::Write, 32 * MIB, 512, 0),
        (Op::Write, usize::MAX - 511, 1024, 0),
        (Op::Write, 1, 512, 0),
        (Op::Write, 0, 1024, POOL_BYTES - 512),
        (Op::Write, 0, 512, usize::MAX),
        (Op::Read, 0, 1 << 32, 0),
        (Op::IsBlank, 0, 512, 0),
    ] {
        assert_eq!(call(&mut client, op, offset, len, buffer), Status::Invalid, "{op:?} {offset}");
    }
    drop(client);

    let connection = wait_for("a ring", || Connection::open(&stack.path("web.vdisk"), None).ok());
    let [_, bell, ring, _] = &connection.handles;
    let mut channel = Channel::new(shm::map(ring).unwrap().into_words(), Side::Router).unwrap();
    assert!(channel.push(&[u64::MAX; 8]));
    let _ = channel.publish();
    Doorbell::from(bell.try_clone().unwrap()).ring();
    assert_eq!(connection.link.receive::<()>().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    stack.wait_for_log(&["malformed"]);
    assert_eq!(call(&mut open(&stack), Op::Read, 0, 512, 0), Status::Ok);
    assert_eq!(stack.restarts("router"), 0);
    assert_filled(&stack, 1);
}
