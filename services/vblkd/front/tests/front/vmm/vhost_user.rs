//! vhost-user, with a takeover between any two steps of a client.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread;

use vblk_front::VhostUser;
use vblk_testkit::virtio::*;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::Server;
use crate::worker::{PATIENCE, eventually};

fn socket(server: &Server) -> UnixStream {
    let socket = UnixStream::connect(server.path()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn running(keeps_a_record: bool) -> (Server, Frontend, Guest) {
    let server = Server::new(VhostUser::new);
    let (mut vmm, mut guest) = (negotiate(socket(&server), 0), Guest::new(0));
    guest.keeps_a_record = keeps_a_record;
    guest.attach(&mut vmm);
    (server, vmm, guest)
}

fn assert_each_was_answered_once(guest: &Guest) {
    guest.wait_for_all();
    let mut heads: Vec<_> = (0..guest.available).map(|index| guest.used_entry(index)[0]).collect();
    heads.sort_unstable();
    assert_eq!(heads, Vec::from_iter(0..guest.available.into()));
}

#[test]
fn set_up_stop_and_restart_go_on_with_a_new_router_for_each_message() {
    for keeps_a_record in [false, true] {
        let mut server = Server::new(VhostUser::new);
        let (mut vmm, mut guest) = (negotiate(socket(&server), 0), Guest::new(0));
        guest.keeps_a_record = keeps_a_record;
        for round in 1..=2u8 {
            guest.describe_in_steps(&mut vmm, &mut || server.worker.take_over());
            guest.send_write(0, &[round; 512]);
            vmm.set_vring_enable(0, true).unwrap();
            guest.wait_for_all();
            server.worker.take_over();
            assert_eq!(guest.read(0, 512), [round; 512]);
            assert_eq!(vmm.get_vring_base(0).unwrap(), 2 * u32::from(round));
            server.worker.take_over();
        }
        assert_each_was_answered_once(&guest);
        // The socket, the journal, the record, one file for both regions, the call and the error.
        eventually(|| server.worker.kept() == 6);
        drop(vmm);
        eventually(|| server.worker.kept() == 0);
    }
}

#[test]
fn only_unanswered_requests_are_done_again_and_the_guest_is_called() {
    for keeps_a_record in [false, true] {
        let (mut server, _vmm, mut guest) = running(keeps_a_record);
        server.worker.hold(|request| request.offset / 512 % 2 == 0);
        (0..10).for_each(|sector| _ = guest.send_write(sector, &[7; 512]));
        eventually(|| guest.used() == 5);
        server.worker.wait_for_requests(10);
        server.worker.kill();
        guest.forge_completion(4);
        guest.send_write(10, &[7; 512]);
        guest.want_calls(false);
        let _ = guest.call.read();
        server.worker.revive();
        assert_each_was_answered_once(&guest);
        assert_eq!(server.sectors(), [0, 2, 6, 8, 10]);
        assert!(guest.call.read().is_ok(), "a call for the forged completion");
    }
}

#[test]
fn stop_that_was_waiting_is_answered_after_all_requests() {
    let (mut server, vmm, mut guest) = running(false);
    server.worker.hold(|_| true);
    (0..QUEUE_SIZE).for_each(|_| _ = guest.send_write(0, &[1; 512]));
    server.worker.wait_for_requests(QUEUE_SIZE.into());
    thread::scope(|scope| {
        let stop = scope.spawn(|| vmm.get_vring_base(0).unwrap());
        server.worker.settle();
        server.worker.take_over();
        assert_eq!(stop.join().unwrap(), u32::from(QUEUE_SIZE));
    });
    assert_eq!(guest.used(), QUEUE_SIZE);
    assert_each_was_answered_once(&guest);
}

#[test]
fn write_that_was_taken_back_is_done_when_the_queue_starts_again() {
    let (mut server, mut vmm, mut guest) = running(false);
    server.worker.hold(|request| request.offset == 0);
    (0..2).for_each(|sector| _ = guest.send_write(sector, &[1; 512]));
    server.worker.wait_for_requests(2);
    server.worker.with(|below| below.takes_back_held = true);
    assert_eq!(vmm.get_vring_base(0).unwrap(), 2);
    server.worker.take_over();
    guest.attach(&mut vmm);
    assert_each_was_answered_once(&guest);
    assert_eq!(server.sectors(), [0]);
}

#[test]
fn queue_goes_on_when_its_memory_comes_back() {
    let (mut server, mut vmm, mut guest) = running(false);
    server.worker.hold(|_| true);
    guest.heap = REGION;
    let status = guest.send_write(0, &[1; 512]);
    server.worker.wait_for_requests(1);
    (0..2).for_each(|number| vmm.remove_mem_region(&guest.region(number)).unwrap());
    for number in 0..2 {
        server.worker.take_over();
        server.worker.settle();
        assert_eq!(guest.used(), 0);
        vmm.add_mem_region(&guest.region(number)).unwrap();
    }
    assert_each_was_answered_once(&guest);
    assert_eq!(guest.get(status, 1), [0]);
}

#[test]
fn pieces_of_a_message_its_handle_and_unread_replies_are_all_kept() {
    const GET_FEATURES: [u32; 3] = [1, 1, 0];
    let mut server = Server::new(VhostUser::new);
    let (mut socket, guest) = (socket(&server), Guest::new(0));
    // SET_VRING_CALL, which ends the connection unless it has exactly one handle.
    let set_call = [13, 1, 8, 0, 0].map(u32::to_ne_bytes).concat();
    for (index, piece) in set_call.chunks(3).enumerate() {
        let handles = if index == 1 { &[guest.call.as_raw_fd()][..] } else { &[] };
        socket.send_with_fds(&[piece], handles).unwrap();
        server.worker.settle();
        server.worker.take_over();
    }
    socket.write_all(&GET_FEATURES.map(u32::to_ne_bytes).concat().repeat(2000)).unwrap();
    let mut replies = vec![0; 2000 * 20];
    for some in replies.chunks_mut(7000) {
        server.worker.settle();
        server.worker.take_over();
        socket.read_exact(some).unwrap();
    }
    assert!(replies.chunks(20).all(|reply| reply == &replies[..20]));
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0, "a reply was sent twice");
}

#[test]
fn growth_during_the_pause_is_announced() {
    let (mut server, mut vmm, _guest) = running(true);
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    vmm.set_backend_request_fd(&theirs).unwrap();
    let size = |vmm: &mut Frontend| {
        vmm.get_config(0, 8, VhostUserConfigFlags::empty(), &[0; 8]).unwrap().1.to_vec()
    };
    let before = size(&mut vmm);
    server.worker.take_over();
    assert_eq!(size(&mut vmm), before);
    assert!(ours.read(&mut [0; 12]).is_err());
    server.take_over_a_larger_disk();
    assert_ne!(size(&mut vmm), before);
    assert_eq!(ours.read(&mut [0; 24]).unwrap(), 12);
}

#[test]
fn rings_of_a_client_that_left_during_the_pause_are_not_touched() {
    let mut server = Server::new(VhostUser::new);
    let (socket, mut guest) = (socket(&server), Guest::new(0));
    guest.attach(&mut negotiate(socket.try_clone().unwrap(), 0));
    server.worker.hold(|_| true);
    guest.send_write(0, &[1; 512]);
    server.worker.wait_for_requests(1);
    server.worker.kill();
    socket.shutdown(std::net::Shutdown::Both).unwrap();
    server.worker.revive();
    eventually(|| server.worker.kept() == 0);
    assert_eq!((server.sectors(), guest.used()), (vec![], 0));
}

#[test]
fn damaged_state_costs_at_most_the_connection() {
    let mut server = Server::new(VhostUser::new);
    let mut hang_ups = 0;
    for seed in 0..60 {
        let (mut vmm, mut guest) = (negotiate(socket(&server), 0), Guest::new(0));
        guest.keeps_a_record = seed % 2 == 0;
        guest.attach(&mut vmm);
        assert_eq!(guest.read(0, 512), [0; 512]);
        server.take_over_with_damage(seed);
        server.worker.settle();
        hang_ups += usize::from(server.worker.kept() == 0);
        drop(vmm);
        eventually(|| server.worker.kept() == 0);
    }
    assert!(hang_ups > 10, "{hang_ups}");
}
