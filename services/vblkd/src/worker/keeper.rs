//! A worker's side of its link to the keeper, and what has come over it that no front end has yet.
//!
//! The keeper sends without being asked, so an endpoint's survivors and new connections wait here
//! until the supervisor has the worker open that endpoint.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use vblk_front::{Accepted, Deposit, Deposits, Inherited, Key, Standing, Survivor, Writers};
use vblk_os::thread::ThreadId;
use vblk_os::{Link, Poller, socket};
use vblk_protocol::keeper::{Introduction, ToKeeper, ToWorker};
use vblk_protocol::pulse::Pulse;

/// A survivor that has no ticket yet.
struct Heir {
    socket: OwnedFd,
    introduction: Introduction,
    standing: Option<Standing>,
    deposits: Deposits,
}

/// What the last router left of one endpoint.
#[derive(Default)]
struct Estate {
    heirs: BTreeMap<Key, Heir>,
    deposits: Deposits,
}

#[derive(Default)]
struct Received {
    /// All three are by endpoint.
    estates: BTreeMap<u64, Estate>,
    arrivals: BTreeMap<u64, VecDeque<(Key, OwnedFd)>>,
    endangered: BTreeSet<u64>,
    /// Each estate's endpoint, after the disk that its clients had.
    estates_by_disk: BTreeSet<(usize, u64)>,
}

pub struct KeeperLink {
    link: Link,
    worker: usize,
    pub pulse: Pulse,
    /// Routers keep crashing, so each disk that has survivors is put on trial.
    pub is_wary: Cell<bool>,
    received: RefCell<Received>,
}

impl AsFd for KeeperLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

impl KeeperLink {
    /// Call it on the worker's own thread, which the keeper watches from then on.
    pub fn greet(link: Link, worker: usize, workers: usize, poller: &Poller) -> io::Result<Self> {
        let (_, memory) = link.receive::<ToWorker>()?;
        let pulse = Pulse::map(memory.first().ok_or(ErrorKind::InvalidData)?, workers)?;
        link.send(&ToKeeper::Hello { thread: ThreadId::current() }, poller.handle().as_slice())?;
        Ok(Self { link, worker, pulse, is_wary: Cell::new(false), received: RefCell::default() })
    }

    #[inline]
    pub fn beat(&self) {
        self.pulse.beat(self.worker);
    }

    /// Shows the keeper that the worker sleeps for as long as `wait` takes.
    pub fn sleep<T>(&self, expects_work: bool, wait: impl FnOnce() -> T) -> T {
        self.pulse.fall_asleep(self.worker, expects_work);
        let result = wait();
        if self.pulse.wake(self.worker) {
            self.tell(&ToKeeper::Awake);
        }
        result
    }

    pub fn send(&self, message: &ToKeeper, handles: &[BorrowedFd]) -> io::Result<()> {
        self.link.send(message, handles)
    }

    /// Without handles, sending fails only if the keeper is gone. The next receive reports that.
    pub fn tell(&self, message: &ToKeeper) {
        let _ = self.send(message, &[]);
    }

    /// Waits for all that the keeper has from earlier routers.
    pub fn take_hand_over(&self) -> io::Result<()> {
        loop {
            self.beat();
            match self.link.receive_anyway()? {
                (ToWorker::Complete { is_wary }, _) => {
                    self.is_wary.set(is_wary);
                    return Ok(());
                }
                (message, handles) => self.file(message, handles.ok()),
            }
        }
    }

    /// Takes one message. Returns the endpoint, if one has a new connection.
    pub fn take_message(&self) -> io::Result<Option<u64>> {
        let (message, handles) = self.link.receive_anyway()?;
        let arrival = match message {
            ToWorker::Arrival { endpoint, .. } => Some(endpoint),
            _ => None,
        };
        self.file(message, handles.ok());
        Ok(arrival)
    }

    /// `handles` is `None` if this process had no room for them. That costs their client its connection.
    fn file(&self, message: ToWorker, handles: Option<Vec<OwnedFd>>) {
        let received = &mut *self.received.borrow_mut();
        let only = |handles: Option<Vec<OwnedFd>>| handles?.pop();
        match message {
            ToWorker::Arrival { endpoint, key } => match only(handles) {
                Some(socket) => {
                    received.arrivals.entry(endpoint).or_default().push_back((key, socket))
                }
                None => self.tell(&ToKeeper::Release { endpoint, key }),
            },
            ToWorker::Survivor { endpoint, key, introduction, standing } => {
                let Some(socket) = only(handles) else { return self.give_up(endpoint, key) };
                received.estates_by_disk.insert((introduction.disk, endpoint));
                let heir = Heir { socket, introduction, standing, deposits: Deposits::new() };
                received.estates.entry(endpoint).or_default().heirs.insert(key, heir);
            }
            ToWorker::Deposit { endpoint, key, note } => {
                let (owner, part) = key.split();
                let estate = received.estates.entry(endpoint).or_default();
                let deposits = match owner {
                    Key::ENDPOINT => Some(&mut estate.deposits),
                    _ => estate.heirs.get_mut(&owner).map(|heir| &mut heir.deposits),
                };
                match (deposits, handles) {
                    (None, _) => {}
                    (Some(deposits), Some(handles)) => {
                        deposits.insert(part, Deposit { note, handles });
                    }
                    (Some(_), None) => {
                        let picks =
                            |key: &Key, _: &mut Heir| owner == Key::ENDPOINT || *key == owner;
                        let lost = estate.heirs.extract_if(.., picks);
                        lost.for_each(|(key, _)| self.give_up(endpoint, key));
                    }
                }
            }
            ToWorker::Endangered { endpoint, is_so: true } => {
                received.endangered.insert(endpoint);
            }
            ToWorker::Endangered { endpoint, is_so: false } => {
                received.endangered.remove(&endpoint);
            }
            ToWorker::Closed { endpoint } => {
                received.estates.remove(&endpoint);
                received.arrivals.remove(&endpoint);
                received.endangered.remove(&endpoint);
            }
            ToWorker::Pulse | ToWorker::Complete { .. } => {}
        }
    }

    fn give_up(&self, endpoint: u64, key: Key) {
        log::warn!("dropped a client of the last router: is the open-file limit too low?");
        self.tell(&ToKeeper::Release { endpoint, key });
    }

    pub fn next_arrival(&self, endpoint: u64) -> Option<(Key, OwnedFd)> {
        let arrivals = &mut self.received.borrow_mut().arrivals;
        let waiting = arrivals.get_mut(&endpoint)?;
        let next = waiting.pop_front();
        if waiting.is_empty() {
            arrivals.remove(&endpoint);
        }
        next
    }

    /// Whether a client of the endpoint has deposits that the keeper had no room for.
    pub fn is_endangered(&self, endpoint: u64) -> bool {
        self.received.borrow().endangered.contains(&endpoint)
    }

    /// Whether the last router left any client of a disk. One that has hung up since may still have
    /// requests to be read.
    pub fn has_estate(&self, disk: usize) -> bool {
        self.received.borrow().estates_by_disk.range((disk, 0)..=(disk, u64::MAX)).next().is_some()
    }

    /// The endpoints of a disk whose survivors wait for it to open, and have not hung up.
    pub fn endpoints_with_survivors(&self, disk: usize) -> Vec<u64> {
        let received = self.received.borrow();
        let has_survivors = |endpoint: &u64| {
            let mut heirs =
                received.estates.get(endpoint).into_iter().flat_map(|it| it.heirs.values());
            heirs.any(|heir| !socket::has_hung_up(&heir.socket))
        };
        let estates = received.estates_by_disk.range((disk, 0)..=(disk, u64::MAX));
        estates.map(|(_, endpoint)| *endpoint).filter(has_survivors).collect()
    }

    /// Takes what the last router left of an endpoint, and gives its clients their places among
    /// the disk's writers again.
    pub fn inherit(&self, endpoint: u64, writers: &Writers) -> Inherited {
        let estate = self.received.borrow_mut().estates.remove(&endpoint);
        let Estate { heirs, deposits } = estate.unwrap_or_default();
        let mut clients = Vec::new();
        for (key, Heir { socket, introduction, standing, deposits }) in heirs {
            match standing.map(|standing| writers.rejoin(key, standing, &socket)).transpose() {
                Ok(ticket) => {
                    let accepted = Accepted { key, socket, client: introduction.client };
                    clients.push(Survivor { accepted, ticket, deposits });
                }
                Err(_) => self.give_up(endpoint, key),
            }
        }
        Inherited { clients, deposits }
    }

    /// Hangs up on those survivors of a disk that no front end has taken.
    pub fn disinherit(&self, disk: usize) {
        let Received { estates, estates_by_disk, .. } = &mut *self.received.borrow_mut();
        for (_, endpoint) in estates_by_disk.extract_if((disk, 0)..=(disk, u64::MAX), |_| true) {
            if estates.remove(&endpoint).is_some() {
                self.tell(&ToKeeper::Clear { endpoint });
            }
        }
    }
}
