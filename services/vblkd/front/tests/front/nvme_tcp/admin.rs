//! Commands on the admin queue.

use super::peer::*;
use super::wire::*;

fn event_request(id: u8) -> Vec<u8> {
    admin(ASYNC_EVENT, &[]).with(2, &[id])
}

/// The id, the status and the result of each.
fn next_two(queue: &mut Queue) -> [(usize, u16, usize); 2] {
    [(); 2].map(|()| queue.reply(&[])).map(|it| (it.id, it.status, it.result))
}

/// Sets a threshold under the temperature, and checks that this request tells of it.
fn overheat(queue: &mut Queue, request: usize) {
    queue.ok(&admin(SET_FEATURES, &[0xb, 2]), &[]);
    queue.submit(&admin(SET_FEATURES, &[4, 200]), &[]);
    let mut replies = next_two(queue);
    replies.sort_unstable();
    assert_eq!(replies, [(0, 0, 0), (request, 0, 0x02_01_01)]);
}

#[test]
fn controller_states_its_limits() {
    let server = Server::new();
    let mut queue = server.admin();
    assert_eq!((queue.get(0) & 0xffff, queue.get(8)), (127, 0x1_0400));
    let data = queue.ok(&identify(), &[]).data;
    // MDTS, CNTLID, MAXCMD, IOCCSZ and IORCSZ.
    let fields = [77..78, 78..80, 514..516, 1792..1796, 1796..1800].map(|it| number(&data[it]));
    assert_eq!(fields, [8, queue.controller.into(), 128, 1028, 1]);
    assert_eq!(data[768..=768 + NQN.len()], [NQN.as_bytes(), &[0]].concat());
}

#[test]
fn bad_commands_get_their_status() {
    let server = Server::new();
    let mut queue = server.admin();
    for (command, status) in [
        // Create I/O Completion Queue, Format NVM, and no command of a fabric.
        (admin(5, &[]), INVALID_OPCODE),
        (admin(0x80, &[]), INVALID_OPCODE),
        (command(0x7f, 0x77, &[], 0), INVALID_OPCODE),
        (command(0x7f, 4, &[0, 0x28], 0), INVALID_FIELD),
        (command(0x7f, 4, &[1, CSTS], 0), INVALID_FIELD),
        (command(0x7f, 0, &[0, CSTS], 0), INVALID_FIELD),
        (identify().with(32, &le32(512)), 0xf),
        (log_page(0x70, 0, 16), 0x109),
    ] {
        assert_eq!(queue.status(&command), status, "{command:?}");
    }
}

#[test]
fn log_page_is_padded_with_zeros_and_not_with_earlier_data() {
    let server = Server::new();
    let mut queue = server.admin();
    queue.ok(&identify(), &[]);
    assert_eq!(queue.ok(&log_page(2, 0, 4096), &[]).data[512..], [0; 3584]);
}

#[test]
fn temperature_past_its_threshold_is_an_event() {
    let server = Server::new();
    let mut queue = server.admin();
    queue.submit(&event_request(9), &[]);
    overheat(&mut queue, 9);
    assert_eq!(queue.ok(&log_page(2, 0, 512), &[]).data[0], 2);
}

#[test]
fn aborted_event_request_ends_before_its_abort() {
    let server = Server::new();
    let mut queue = server.admin();
    (1..=4).for_each(|id| queue.submit(&event_request(id), &[]));
    assert_eq!(queue.status(&event_request(5)), 0x105);
    queue.submit(&admin(ABORT, &[3 << 16]), &[]);
    assert_eq!(next_two(&mut queue), [(3, 7, 0), (0, 0, 0)]);
    assert_eq!(queue.ok(&admin(ABORT, &[3 << 16]), &[]).result, 1);
}

#[test]
fn abort_ends_a_write_that_finds_no_space() {
    let server = Server::new();
    let (mut queue, mut io) = server.host();
    server.worker.hold(|_| true);
    io.submit(&in_capsule(blocks(WRITE, 0, 512)).with(2, &[6]), &[1; 512]);
    server.worker.wait_for_requests(1);
    assert_eq!(queue.ok(&admin(ABORT, &[6 << 16 | 1]), &[]).result, 1);
    server.worker.with(|below| below.status = vblk_ring::Status::NoSpace);
    server.worker.hold(|_| false);
    assert_eq!(io.reply(&[]).status, 0x300);
}

#[test]
fn reset_frees_the_slots_of_event_requests() {
    let server = Server::new();
    let mut queue = server.admin();
    for _ in 0..40 {
        (1..=4).for_each(|id| queue.submit(&event_request(id), &[]));
        queue.set(CC, 0);
        assert_eq!(queue.get(CSTS), 0);
        queue.set(CC, ENABLED);
    }
    queue.submit(&event_request(1), &[]);
    overheat(&mut queue, 1);
}
