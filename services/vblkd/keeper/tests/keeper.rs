//! The keeper, with the test in the place of the supervisor, the router and the clients.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use tempfile::TempDir;
use vblk_front::{Client, Key};
use vblk_keeper::Keeper;
use vblk_os::thread::ThreadId;
use vblk_os::{Link, Poller, shm, socket};
use vblk_protocol::keeper::{Introduction, ToKeeper, ToWorker};
use vblk_protocol::pulse::Pulse;

const PATIENCE: Duration = Duration::from_secs(60);

struct Rig {
    keeper: Keeper,
    hangs: Receiver<u64>,
    directory: TempDir,
}

struct Worker {
    link: Link,
    pulse: Pulse,
    /// What it was handed, in a few words each.
    inherited: Vec<String>,
    is_wary: bool,
}

impl Rig {
    /// It has the endpoints 1 and 2.
    fn new() -> Self {
        let (hung, hangs) = mpsc::channel();
        let keeper = Keeper::new(move |generation| _ = hung.send(generation)).unwrap();
        let rig = Self { keeper, hangs, directory: TempDir::new().unwrap() };
        for endpoint in [1, 2] {
            rig.keeper.listen(endpoint, 0, UnixListener::bind(rig.path(endpoint)).unwrap().into());
        }
        rig
    }

    fn path(&self, endpoint: u64) -> PathBuf {
        self.directory.path().join(endpoint.to_string())
    }

    fn connect(&self, endpoint: u64) -> UnixStream {
        let client = UnixStream::connect(self.path(endpoint)).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
    }

    fn new_router(&self) -> Worker {
        let end = UnixStream::from(self.keeper.new_router(7, 1).unwrap().remove(0));
        end.set_read_timeout(Some(PATIENCE)).unwrap();
        let link = Link::adopt(end.into()).unwrap();
        let pulse = Pulse::map(&link.receive::<ToWorker>().unwrap().1[0], 1).unwrap();
        let mut inherited = Vec::new();
        loop {
            let (message, handles) = link.receive().unwrap();
            inherited.push(match message {
                ToWorker::Complete { is_wary } => {
                    return Worker { link, pulse, inherited, is_wary };
                }
                ToWorker::Survivor { endpoint, .. } => format!("survivor at {endpoint}"),
                ToWorker::Arrival { endpoint, .. } => format!("arrival at {endpoint}"),
                ToWorker::Deposit { key, note, .. } => {
                    format!("part {}: {note:?} and {} handles", key.split().1, handles.len())
                }
                other => panic!("{other:?}"),
            });
        }
    }
}

impl Worker {
    fn arrival(&self) -> (u64, Key) {
        match self.link.receive().unwrap().0 {
            ToWorker::Arrival { endpoint, key } => (endpoint, key),
            other => panic!("{other:?}"),
        }
    }

    /// Lets the next client in, to the disk that has its endpoint's number.
    fn admit(&self) -> Key {
        let (endpoint, key) = self.arrival();
        let disk = endpoint.try_into().unwrap();
        let introduction = Introduction { disk, client: Client::Process(1) };
        self.link.send(&ToKeeper::Introduce { key, introduction }, &[]).unwrap();
        key
    }

    fn keep(&self, key: Key, note: u8, handles: &[OwnedFd]) {
        let handles: Vec<_> = handles.iter().map(AsFd::as_fd).collect();
        self.link.send(&ToKeeper::Keep { endpoint: 1, key, note: vec![note] }, &handles).unwrap();
    }

    fn release(&self, key: Key) {
        self.link.send(&ToKeeper::Release { endpoint: 1, key }, &[]).unwrap();
    }
}

#[track_caller]
fn assert_hung_up_on(mut client: UnixStream) {
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn successor_gets_all_that_the_last_router_sent_even_if_that_one_lingers() {
    let rig = Rig::new();
    let old = rig.new_router();
    let (_served, released) = (rig.connect(1), rig.connect(1));
    let (key, other) = (old.admit(), old.admit());
    let _never_let_in = rig.connect(2);
    old.arrival();
    let memory = [(); 2].map(|()| shm::create("kept", 1).unwrap());
    (0..=255).for_each(|note| old.keep(key.part(1), note, &memory));
    old.keep(key.part(2), 0, &memory);
    old.keep(other.part(1), 0, &memory);
    old.keep(Key::ENDPOINT.part(3), 9, &[]);
    old.release(key.part(2));
    old.release(other);

    let expected = [
        "survivor at 1",
        "part 1: [255] and 2 handles",
        "part 3: [9] and 0 handles",
        "arrival at 2",
    ];
    assert_eq!(rig.new_router().inherited, expected);
    assert!(old.link.send(&ToKeeper::Release { endpoint: 1, key }, &[]).is_err());
    assert_hung_up_on(released);
    assert_eq!(rig.new_router().inherited, expected);
}

#[test]
fn flood_takes_32_handles_at_a_time_and_holds_up_no_other_endpoint() {
    let rig = Rig::new();
    let worker = rig.new_router();
    let _flood: Vec<_> = (0..40).map(|_| rig.connect(1)).collect();
    let waiting: Vec<_> = (0..32).map(|_| worker.arrival()).collect();
    let _other = rig.connect(2);
    assert_eq!(worker.arrival().0, 2);
    for (_, key) in &waiting[..8] {
        worker.release(*key);
        assert_eq!(worker.arrival().0, 1);
    }
}

#[test]
fn closing_an_endpoint_ends_its_clients_though_the_worker_reads_nothing() {
    let rig = Rig::new();
    let worker = rig.new_router();
    let client = rig.connect(1);
    worker.admit();
    // Each close is a message, and these are far more than the link holds.
    for endpoint in 3..2000 {
        rig.keeper.listen(endpoint, 0, UnixListener::bind(rig.path(endpoint)).unwrap().into());
        rig.keeper.close(endpoint);
    }
    assert!(rig.keeper.has_clients(1));
    rig.keeper.close(1);
    assert!(!rig.keeper.has_clients(1) && UnixStream::connect(rig.path(1)).is_err());
    assert_hung_up_on(client);
}

#[test]
fn third_crash_in_a_row_costs_the_disk_on_trial_its_clients_and_no_other() {
    let rig = Rig::new();
    let mut worker = rig.new_router();
    let (guilty, innocent) = (rig.connect(1), rig.connect(2));
    (0..2).for_each(|_| _ = worker.admit());
    for is_wary in [false, true] {
        assert_eq!(rig.keeper.router_crashed(), None);
        worker = rig.new_router();
        assert_eq!((worker.inherited.len(), worker.is_wary), (2, is_wary));
    }
    assert!(worker.pulse.begin_trial(1) && !worker.pulse.begin_trial(2));
    assert_eq!(rig.keeper.router_crashed(), Some(1));
    worker = rig.new_router();
    assert_eq!(worker.inherited, ["survivor at 2"]);
    assert_hung_up_on(guilty);

    // A kill from outside is nobody's fault.
    assert!(worker.pulse.begin_trial(2));
    worker = rig.new_router();
    assert_eq!((worker.inherited.len(), worker.is_wary), (1, false));
    assert!(!socket::has_hung_up(innocent));
}

#[test]
fn worker_that_is_stuck_in_a_turn_hangs() {
    let rig = Rig::new();
    let (worker, poller) = (rig.new_router(), Poller::new().unwrap());
    let hello = ToKeeper::Hello { thread: ThreadId::current() };
    worker.link.send(&hello, poller.handle().as_slice()).unwrap();
    // It sleeps until the keeper has stopped looking, and then wakes for a turn that never ends.
    loop {
        worker.pulse.fall_asleep(0, false);
        std::thread::sleep(Duration::from_millis(1500));
        if worker.pulse.wake(0) {
            break;
        }
    }
    worker.link.send(&ToKeeper::Awake, &[]).unwrap();
    assert_eq!(rig.hangs.recv_timeout(PATIENCE), Ok(7));
}
