//! vfio-user, with a takeover between any two steps of a client.

use vblk_front::VfioUser;
use vblk_ring::Op;
use vblk_testkit::nvme_host::{CC, CSTS, Command, ENABLED, Host};
use vblk_testkit::vfio_user::{BAR, CONFIG};

use super::Server;
use crate::worker::eventually;

const WRITE: u8 = 1;
const READ: u8 = 2;
const PATH_ERROR: u16 = 0x300;

fn running(entries: [u16; 2], shadows: bool) -> (Server, Host) {
    let server = Server::new(VfioUser::new);
    let mut host = Host::connect(&server.path());
    host.create(1, entries);
    if shadows {
        host.use_shadow();
    }
    (server, host)
}

fn write(host: &mut Host, sector: u32) -> u16 {
    let page = host.pages(4096);
    host.put(page, &sector.to_le_bytes());
    host.submit(1, Command::new(WRITE, 1, &[sector]).prps(page, 0))
}

/// Takes the completions of these commands, in any order, and sees that no other follows.
fn assert_succeed_once(server: &Server, host: &mut Host, mut ids: Vec<u16>) {
    while !ids.is_empty() {
        let completion = host.take(1);
        assert_eq!(completion.status, 0);
        ids.remove(ids.iter().position(|id| *id == completion.id).expect("each once"));
    }
    server.worker.settle();
    assert_eq!(host.peek(1, 0), None);
}

#[test]
fn a_controller_is_set_up_used_and_reset_with_a_new_router_for_each_step() {
    let mut server = Server::new(VfioUser::new);
    let mut host = Host::connect(&server.path());
    let steps: [&dyn Fn(&mut Host); 11] = [
        &|host| host.vmm.write(CONFIG, 0x10, 0xfe00_0000),
        &|host| assert_eq!(host.status(0, Command::new(0x09, 0, &[6, 0])), 0),
        &|host| host.create(1, [4; 2]),
        &|host| assert_eq!(host.vmm.read(CONFIG, 0x10), 0xfe00_0004),
        &|host| assert_eq!(host.call(0, Command::new(0x0a, 0, &[6])).result, 0),
        &|host| (0..5).for_each(|_| assert_eq!(host.status(1, Command::new(0, 1, &[])), 0)),
        &|host| host.use_shadow(),
        &|host| (0..5).for_each(|_| assert_eq!(host.status(1, Command::new(0, 1, &[])), 0)),
        &|host| host.delete(1),
        &|host| host.disable(),
        &|host| host.enable(),
    ];
    for step in steps.iter().chain(&steps) {
        step(&mut host);
        server.worker.take_over();
    }
    // The socket, the journal, the record, the guest's RAM and four vectors.
    assert_eq!(server.worker.kept(), 8);
    drop(host);
    eventually(|| server.worker.kept() == 0);
}

#[test]
fn only_unanswered_commands_are_done_again_though_their_entries_have_been_reused() {
    for shadows in [false, true] {
        let (mut server, mut host) = running([8; 2], shadows);
        server.worker.hold(|request| request.offset / 512 < 3);
        let mut ids: Vec<_> = (0..3).map(|sector| write(&mut host, sector)).collect();
        for sector in 3..20 {
            let id = write(&mut host, sector);
            assert_eq!(host.take(1).id, id);
        }
        server.worker.kill();
        ids.push(write(&mut host, 20));
        server.worker.revive();
        assert_succeed_once(&server, &mut host, ids);
        assert_eq!(server.sectors(), [0, 1, 2, 20]);
        let page = host.pages(4096);
        assert_eq!(host.status(1, Command::new(READ, 1, &[2]).prps(page, 0)), 0);
        assert_eq!(host.get(page, 4), [2, 0, 0, 0]);
    }
}

#[test]
fn completions_that_wait_for_room_come_once_and_a_new_router_interrupts() {
    for shadows in [false, true] {
        let (mut server, mut host) = running([64, 4], shadows);
        let ids = (0..40).map(|sector| write(&mut host, sector)).collect();
        eventually(|| host.peek(1, 2).is_some());
        server.worker.settle();
        host.vmm.interrupts(1);
        server.worker.take_over();
        assert_eq!(host.vmm.interrupts(1), 1);
        assert_succeed_once(&server, &mut host, ids);
    }
}

#[test]
fn a_request_for_events_is_kept_and_hears_of_growth_during_the_pause() {
    let (mut server, mut host) = running([8; 2], false);
    let request = host.submit(0, Command::new(0x0c, 0, &[]));
    assert_eq!(host.status(0, Command::new(0x09, 0, &[0x0b, 1 << 8])), 0);
    server.worker.take_over();
    server.worker.settle();
    assert_eq!(host.peek(0, 0), None);
    server.take_over_a_larger_disk();
    let event = host.take(0);
    assert_eq!((event.id, event.result), (request, 0x04_00_02));
}

#[test]
fn a_shutdown_a_deletion_and_an_unmapping_that_were_waiting_are_finished() {
    let waiting = || {
        let (server, mut host) = running([8; 2], false);
        server.worker.hold(|_| true);
        let id = write(&mut host, 0);
        server.worker.wait_for_requests(1);
        (server, host, id)
    };
    let (mut server, host, _) = waiting();
    host.vmm.write(BAR, CC, ENABLED | 1 << 14);
    server.worker.wait_for_requests(2);
    server.worker.take_over();
    eventually(|| host.vmm.read(BAR, CSTS) == 1 | 2 << 2);
    assert!(server.worker.seen().iter().any(|request| request.op == Op::Flush));

    let (mut server, mut host, id) = waiting();
    let deletion = host.submit(0, Command::new(0x00, 0, &[1]));
    server.worker.settle();
    server.worker.take_over();
    assert_eq!(host.take(0).id, deletion);
    assert_eq!(host.peek(1, 0).map(|it| (it.id, it.status)), Some((id, 0)));

    let (mut server, mut host, id) = waiting();
    std::thread::scope(|scope| {
        let vmm = &host.vmm;
        let unmapping = scope.spawn(|| vmm.unmap());
        server.worker.settle();
        server.worker.take_over();
        unmapping.join().unwrap().unwrap();
    });
    host.vmm.map().unwrap();
    assert_succeed_once(&server, &mut host, vec![id]);
}

#[test]
fn a_write_that_was_aborted_does_not_wait_for_space_again() {
    let (mut server, mut host) = running([8; 2], false);
    server.worker.hold(|_| true);
    let id = write(&mut host, 0);
    server.worker.wait_for_requests(1);
    assert_eq!(host.status(0, Command::new(0x08, 0, &[u32::from(id) << 16 | 1])), 0);
    // It is done again only when the function may touch memory.
    host.vmm.write(CONFIG, 4, 2);
    assert_eq!(host.vmm.read(CONFIG, 4) & 0xffff, 2);
    server.worker.take_over();
    server.worker.hold(|_| true);
    server.worker.with(|below| below.takes_back_held = true);
    host.vmm.write(CONFIG, 4, 6);
    assert_eq!(host.take(1).status, PATH_ERROR);
}

#[test]
fn damaged_state_costs_at_most_the_connection() {
    let mut server = Server::new(VfioUser::new);
    let mut hang_ups = 0;
    for seed in 0..60 {
        let mut host = Host::connect(&server.path());
        host.create(1, [8; 2]);
        server.worker.hold(|_| true);
        let before = server.worker.seen().len();
        write(&mut host, 0);
        server.worker.wait_for_requests(before + 1);
        server.take_over_with_damage(seed);
        server.worker.settle();
        hang_ups += usize::from(server.worker.kept() == 0);
        drop(host);
        eventually(|| server.worker.kept() == 0);
    }
    assert!(hang_ups > 10, "{hang_ups}");
}
