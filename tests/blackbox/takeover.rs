//! The router's death or hang is a pause: the keeper, the heartbeat and the vdisk ring.
//! `takeover_streams.rs` and `takeover_vmm.rs` have the other front ends.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use vblk_redox_guest::ring_load;
use vblk_testkit::{Proc, Signal, Stack, assert_same, assert_says, wait_until};
use vblk_vdisk::{Client, Op, Status};

use crate::vdisk::{VDISK, call, open};
use crate::{OTHER_DISK, plain_stack, small, started};

/// A ring client that keeps 32 requests in flight, checks every read, and never reconnects.
struct RingLoad {
    answered: Arc<AtomicU64>,
    stops: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl RingLoad {
    fn start(stack: &Stack) -> Self {
        let (answered, stops) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (path, counter, is_stopped) =
            (stack.path("web.vdisk"), answered.clone(), stops.clone());
        let thread = thread::spawn(move || {
            let mut client = Client::open(&path).unwrap();
            let model = ring_load(&mut client, 1, || {
                counter.fetch_add(1, Relaxed);
                !is_stopped.load(Relaxed)
            });
            let mut image = vec![0; model.len()];
            assert_eq!(call(&mut client, Op::Read, 0, image.len(), 0), Status::Ok);
            client.pool().read(0, &mut image);
            assert_same(&image, &model, "the disk");
        });
        Self { answered, stops, thread }
    }

    /// Waits until this many more requests have been answered.
    #[track_caller]
    fn advance(&self, requests: u64) {
        let goal = self.answered.load(Relaxed) + requests;
        wait_until("the load to advance", || {
            assert!(!self.thread.is_finished(), "the load has failed");
            self.answered.load(Relaxed) >= goal
        });
    }

    fn finish(self) {
        self.stops.store(true, Relaxed);
        wait_until("every request to be answered", || self.thread.is_finished());
        self.thread.join().unwrap();
    }
}

#[test]
fn a_ring_under_load_notices_no_kill_hang_or_upgrade_of_the_router() {
    let stack = plain_stack();
    stack.set(VDISK);
    let stack = started(stack);
    let load = RingLoad::start(&stack);
    for _ in 0..4 {
        for _ in 0..5 {
            load.advance(200);
            stack.kill("router");
        }
        load.advance(200);
        stack.run("restart router").ok();
    }
    load.advance(200);
    stack.freeze("router");
    load.advance(200);
    load.finish();
    assert_eq!(stack.restarts("router"), 25);
}

#[test]
fn a_router_that_was_stopped_while_idle_is_replaced_when_a_client_comes() {
    let stack = started(small(&[VDISK]));
    stack.proc("router").signal(Signal::STOP);
    let load = RingLoad::start(&stack);
    load.advance(200);
    load.finish();
    assert_eq!(stack.restarts("router"), 1);
}

#[test]
fn a_pause_of_the_whole_stack_is_no_hang() {
    let mut stack = started(small(&[VDISK]));
    let processes = [Proc(stack.supervisor().pid()), stack.proc("router")];
    let load = RingLoad::start(&stack);
    load.advance(200);
    processes.iter().for_each(|process| process.signal(Signal::STOP));
    thread::sleep(Duration::from_secs(6));
    processes.iter().for_each(|process| process.signal(Signal::CONT));
    load.advance(200);
    load.finish();
    assert_eq!(stack.restarts("router"), 0);
}

#[test]
fn a_survivor_stays_the_only_writer_and_a_client_until_it_is_evicted() {
    let stack = started(small(&[VDISK, OTHER_DISK]));
    let (mut holder, mut reader) = (open(&stack), stack.nbd("web.nbd"));
    stack.kill("router");
    assert_eq!(call(&mut holder, Op::Write, 0, 512, 0), Status::Ok);
    let second = Client::open(&stack.path("web.vdisk"));
    assert_eq!(second.err().unwrap().kind(), ErrorKind::WouldBlock);
    let shows_holder =
        || stack.node("web")["client"].as_str().is_some_and(|it| it.ends_with("vdisk"));
    wait_until("status to show the holder", shows_holder);
    stack.unset("disk.web.vdisk");
    assert_says(&stack.run("reload").fails(1), &["would cut off a client"]);

    stack.run("disk evict web").ok();
    stack.kill("router");
    holder.submit(vblk_vdisk::Request::flush(0)).unwrap();
    assert_eq!(holder.wait(|_, _| ()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    // It was this process too, so the eviction took its connection with it.
    assert!(reader.read(0, 512).is_err());
}

pub fn limit_handles(process: Proc, limit: Option<usize>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit { current: limit.map(|it| it as u64).or(maximum), maximum };
    prlimit(Pid::from_raw(process.0.try_into().unwrap()), Resource::Nofile, limit).unwrap();
}

#[test]
fn a_flood_of_connections_leaves_the_supervisor_handles_and_the_attached_their_disk() {
    let mut stack = started(small(&[VDISK, OTHER_DISK]));
    let (supervisor, load) = (Proc(stack.supervisor().pid()), RingLoad::start(&stack));
    load.advance(200);
    limit_handles(supervisor, Some(supervisor.handles().len() + 48));
    let flood: Vec<_> =
        (0..100).map(|_| UnixStream::connect(stack.path("other.nbd")).unwrap()).collect();
    stack.wait_for_log(&["refused a client: the open-file limit is nearly reached"]);
    assert_eq!(stack.node("other")["state"], "ok");
    load.advance(200);

    drop(flood);
    limit_handles(supervisor, None);
    wait_until("a client to get in", || {
        vblk_testkit::Nbd::connect(&stack.path("other.nbd"), "").is_ok()
    });
    stack.kill("router");
    load.advance(200);
    load.finish();
}

#[test]
fn a_router_without_handles_refuses_new_clients_and_lives() {
    let stack = started(small(&[VDISK, OTHER_DISK]));
    let (router, load) = (stack.proc("router"), RingLoad::start(&stack));
    load.advance(200);
    limit_handles(router, Some(3));
    assert!(vblk_testkit::Nbd::connect(&stack.path("other.nbd"), "").is_err());
    load.advance(200);
    limit_handles(router, None);
    stack.nbd("other.nbd").read(0, 512).unwrap();
    load.finish();
    assert_eq!(stack.restarts("router"), 0);
}

#[test]
fn clients_that_have_left_leave_no_handle_in_the_supervisor_or_the_router() {
    let mut stack = started(small(&[VDISK]));
    let supervisor = Proc(stack.supervisor().pid());
    let is_a_clients =
        |what: &&String| ["kept", "vdisk", "eventfd"].iter().any(|it| what.contains(it));
    let count = |process: Proc| process.handles().values().filter(is_a_clients).count();
    let before = [supervisor, stack.proc("router")].map(count);
    for _ in 0..3 {
        let (ring, nbd) = (open(&stack), stack.nbd("web.nbd"));
        stack.kill("router");
        drop((ring, nbd));
    }
    stack.wait_for_state("web", "ok");
    let processes = [supervisor, stack.proc("router")];
    wait_until("their handles to be closed", || processes.map(count) == before);
}
