//! What a worker does with the supervisor's orders, at moments that a real supervisor would pass
//! through too quickly for a test: before a disk is open again, or while it is sealed.

mod rig;

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::TryRecvError;
use std::thread;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
use rustix::process::Signal;
use vblk_front::Client as Who;
use vblk_os::{process, socket};
use vblk_protocol::{Notice, Order};
use vblk_vdisk::{Connection, Request, Status};

use rig::{FILE, PATIENCE, Rig, in_background, write};

const WEB: usize = 1;

fn sealed_disk_serves_its_clients_and_lets_new_ones_wait() {
    let mut rig = Rig::new();
    [1, 2, 3].into_iter().for_each(|endpoint| rig.listen(endpoint));
    rig.order_disk(WEB, &[1, 2], true);
    rig.open_disk(2, &[3]);
    let mut attached = rig.connect(1).unwrap();
    assert_eq!(rig.survey(7, &[(WEB, None)]).attached, [(WEB, Some(1))]);
    assert_eq!(rig.survey(8, &[(WEB, Some(2))]).attached, []);

    let waiting = UnixStream::connect(rig.path(2)).unwrap();
    while !rig.keeper.has_clients(2) {
        thread::yield_now();
    }
    for question in [7, 8] {
        write(&mut attached).unwrap();
        // This client comes after the one that waits, over the same link.
        write(&mut rig.connect(3).unwrap()).unwrap();
        assert!(!socket::is_readable(&waiting), "it was greeted");
        rig.tell(&Order::Unseal { question }, &[]);
        while !rig.survey(9, &[(2, None)]).attached.is_empty() {}
        rig.tell(&Order::Unseal { question: 9 }, &[]);
    }
    waiting.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(std::io::Read::read(&mut &waiting, &mut [0]).unwrap(), 1);
}

fn survivor_is_a_client_before_its_disk_is_open_and_goes_with_it() {
    let mut rig = Rig::new();
    rig.listen(1);
    rig.open_disk(WEB, &[1]);
    let mut client = rig.connect(1).unwrap();
    rig.replace_router();
    assert_eq!(rig.survey(1, &[(WEB, None), (2, None)]).attached, [(WEB, Some(1))]);
    rig.tell(&Order::Remove { node: WEB }, &[]);
    assert_eq!(write(&mut client).unwrap_err().kind(), ErrorKind::BrokenPipe);
}

/// No `Reserve` is sent, and the intruder's endpoint opens first.
fn survivor_keeps_its_claim_from_one_who_came_while_there_was_no_router() {
    let mut rig = Rig::new();
    [1, 2].into_iter().for_each(|endpoint| rig.listen(endpoint));
    rig.open_disk(WEB, &[1, 2]);
    let mut holder = rig.connect(2).unwrap();
    rig.kill_router();
    let intruder = std::process::Command::new(std::env::current_exe().unwrap())
        .env(INTRUDES_AT, rig.path(1))
        .spawn();
    let mut intruder = intruder.unwrap();
    while !rig.keeper.has_clients(1) {
        assert_eq!(intruder.try_wait().unwrap(), None);
    }
    rig.replace_router();
    rig.open_disk(WEB, &[1, 2]);
    assert!(intruder.wait().unwrap().success(), "it was let in");
    write(&mut holder).unwrap();
    let writer = rig.hear(|notice| match notice {
        Notice::Writer { writer, .. } => Some(writer.take()),
        _ => None,
    });
    assert_eq!(writer.unwrap().client, Who::Process(std::process::id()));
}

fn survivor_that_was_evicted_while_there_was_no_router_is_hung_up_on() {
    let mut rig = Rig::new();
    rig.listen(1);
    rig.open_disk(WEB, &[1]);
    let mut evicted = rig.connect(1).unwrap();
    rig.replace_router();
    let client = Who::Process(std::process::id());
    rig.tell(&Order::Evict { node: WEB, client, within: None, confirms: false }, &[]);
    rig.open_disk(WEB, &[1]);
    assert_eq!(write(&mut evicted).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(rig.connect(1).err().unwrap().kind(), ErrorKind::WouldBlock);
}

fn router_without_handles_says_so_refuses_new_clients_and_serves_on() {
    let mut rig = Rig::new();
    [1, 2].into_iter().for_each(|endpoint| rig.listen(endpoint));
    rig.open_disk(WEB, &[1]);
    rig.open_disk(2, &[2]);
    let mut attached = rig.connect(1).unwrap();
    rig.limit_handles(Some(3));

    let file = rig.file.as_fd();
    rig.tell(&Order::AddFile { node: 10, slot: 0, alignment: None }, &[file]);
    rig.tell(
        &Order::Attach { node: 11, slot: 0, children: Vec::new(), exports: 1, has_sums: false },
        &[file; 5],
    );
    let program = Some(vblk_protocol::Program { len: 8, is_stopped: false });
    rig.tell(&Order::Classify { node: 12, serial: 1, program }, &[file]);
    for expected in [10, 11, 12] {
        let (node, reason) = rig.hear(|notice| match notice {
            Notice::Lacks { node, reason } => Some((*node, reason.clone())),
            _ => None,
        });
        assert!(node == expected && reason.contains("open-file limit"), "{node}: {reason}");
    }
    assert_eq!(rig.connect(2).err().unwrap().kind(), ErrorKind::UnexpectedEof);
    write(&mut attached).unwrap();

    rig.limit_handles(None);
    write(&mut rig.connect(2).unwrap()).unwrap();
}

fn requests_wait_for_a_file_that_the_router_had_no_handle_for() {
    let mut rig = Rig::new();
    rig.listen(1);
    rig.open_disk(WEB, &[1]);
    let mut client = rig.connect(1).unwrap();
    rig.start_router();
    rig.open_disk(WEB, &[1]);
    rig.limit_handles(Some(3));
    rig.add_file();
    rig.hear(|notice| matches!(notice, Notice::Lacks { node: FILE, .. }).then_some(()));
    client.submit(Request::flush(1)).unwrap();
    assert_eq!(client.poll(|_, _| ()).unwrap(), 0);
    rig.await_sleep();
    assert_eq!(client.poll(|_, _| ()).unwrap(), 0);

    rig.limit_handles(None);
    rig.add_file();
    assert_eq!(client.wait(|_, status| assert_eq!(status, Status::Ok)).unwrap(), 1);
}

fn router_that_follows_crashes_still_serves_every_survivor() {
    let mut rig = Rig::new();
    let disks = [1, 2, 3];
    let mut clients = disks.map(|disk| {
        rig.listen(disk as u64);
        rig.open_disk(disk, &[disk as u64]);
        rig.connect(disk as u64).unwrap()
    });
    for _ in 0..4 {
        rig.kill_router();
        assert_eq!(rig.keeper.router_crashed(), None);
        rig.replace_router();
        disks.into_iter().for_each(|disk| rig.order_disk(disk, &[disk as u64], false));
        clients.iter_mut().for_each(|client| write(client).unwrap());
        // An order is taken only once the last trial has ended.
        rig.survey(1, &[]);
    }
}

fn stopped_router_is_left_alone_until_work_arrives() {
    let mut rig = Rig::new();
    rig.listen(1);
    rig.open_disk(WEB, &[1]);
    let ring = Connection::open(&rig.path(1), None).unwrap();
    rig.await_sleep();
    // Until then, a stopped router may have work in hand, and counts as hung.
    let start = Instant::now();
    while !rig.keeper.is_resting() {
        assert!(start.elapsed() < PATIENCE, "the keeper does not rest");
        thread::sleep(Duration::from_millis(10));
    }
    rig.signal(Signal::STOP);
    thread::sleep(Duration::from_secs(6));
    assert_eq!(rig.hangs.try_recv(), Err(TryRecvError::Empty));
    vblk_os::Doorbell::from(ring.handles[1].try_clone().unwrap()).ring();
    assert_eq!(rig.hangs.recv_timeout(PATIENCE), Ok(1));
    assert_eq!(rig.keeper.router_crashed(), None);
}

fn idle_disks_take_no_handles_and_wake_beside_a_busy_one() {
    const DISKS: usize = 500;
    let mut rig = Rig::new();
    rig.listen(1);
    rig.open_disk(WEB, &[1]);
    let (path, (stop, stopped)) = (rig.path(1), std::sync::mpsc::channel::<()>());
    let (started, has_started) = std::sync::mpsc::channel();
    let busy = in_background(move || {
        let mut client = vblk_vdisk::Client::open(&path).unwrap();
        write(&mut client).unwrap();
        started.send(()).unwrap();
        while stopped.try_recv() == Err(TryRecvError::Empty) {
            write(&mut client).unwrap();
        }
    });
    has_started.recv().unwrap();
    let handles = rig.handles();
    for disk in 2..DISKS {
        rig.listen(disk as u64);
        rig.order_disk(disk, &[disk as u64], false);
    }
    (2..DISKS).for_each(|disk| rig.await_disk(disk));
    assert_eq!(rig.handles(), handles);

    let mut seldom = rig.connect(77).unwrap();
    for _ in 0..5 {
        // Long enough for its front end to be left to rest.
        thread::sleep(Duration::from_millis(30));
        write(&mut seldom).unwrap();
    }
    drop(stop);
    busy.recv_timeout(PATIENCE).unwrap();
}

/// With this set to a socket, the program is a client that expects to be refused there.
const INTRUDES_AT: &str = "VBLK_TEST_INTRUDES_AT";

macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || {
            // A client has no deadline of its own.
            in_background($test).recv_timeout(2 * PATIENCE).map_err(Into::into)
        })),*]
    };
}

fn main() -> anyhow::Result<()> {
    if process::role().is_some() {
        return vblkd::worker::run();
    } else if let Some(path) = std::env::var_os(INTRUDES_AT) {
        let refusal = Connection::open(path.as_ref(), None).err().map(|error| error.kind());
        anyhow::ensure!(refusal == Some(ErrorKind::WouldBlock), "{refusal:?}");
        return Ok(());
    }
    process::raise_handle_limit();
    let trials = trials![
        sealed_disk_serves_its_clients_and_lets_new_ones_wait,
        survivor_is_a_client_before_its_disk_is_open_and_goes_with_it,
        survivor_keeps_its_claim_from_one_who_came_while_there_was_no_router,
        survivor_that_was_evicted_while_there_was_no_router_is_hung_up_on,
        router_without_handles_says_so_refuses_new_clients_and_serves_on,
        requests_wait_for_a_file_that_the_router_had_no_handle_for,
        router_that_follows_crashes_still_serves_every_survivor,
        stopped_router_is_left_alone_until_work_arrives,
        idle_disks_take_no_handles_and_wake_beside_a_busy_one,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
