//! What a worker's router has on either side: the port that front ends call, and the files.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use vblk_front::{Inherited, Key, Port, Request, SOCKETS_OUTLIVE_THE_ROUTER, Writers};
use vblk_os::{FileIo, Poller, Slice};
use vblk_protocol::Notice;
use vblk_protocol::keeper::{Introduction, ToKeeper};
use vblk_ring::{Op, Status};
use vblk_router::{Client, Completion, Files, Room, Router, Submission};

use super::keeper::KeeperLink;
use super::survey::Seals;
use super::writers::{Changed, DiskWitness};

pub struct HostFiles(pub FileIo);

impl Files for HostFiles {
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice> + Clone,
    ) -> Option<io::Result<()>> {
        self.0.submit(file, token, op, range, data)
    }

    #[inline]
    fn read_at_once(
        &mut self,
        file: u32,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> bool {
        self.0.read_at_once(file, range, data)
    }

    fn is_whole(&mut self, file: u32) -> bool {
        self.0.is_whole(file)
    }

    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        self.0.first_hole(file, range)
    }

    fn room(&mut self, file: u32) -> Option<Room> {
        self.0.room(file).map(|(available, free)| Room { available, free })
    }

    fn close(&mut self, file: u32) {
        self.0.close(file);
    }
}

/// The part of a worker that front ends call into.
pub struct Core {
    pub router: Router<HostFiles>,
    pub poller: Poller,
    pub keeper: Rc<KeeperLink>,
    /// By node: whether it is a disk that is open.
    pub is_open: Vec<bool>,
    pub seals: Seals,
    /// For the front end that is being opened.
    pub inherited: Cell<Inherited>,
    /// These go to the supervisor at the end of the turn.
    pub notices: Vec<Notice>,
    /// How many clients the supervisor has been asked to identify.
    identified: u64,
    /// By disk.
    pub writers: BTreeMap<usize, Writers>,
    pub changed_writers: Changed,
}

impl Core {
    pub fn new(files: FileIo, poller: Poller, keeper: Rc<KeeperLink>) -> Self {
        Self {
            router: Router::new(HostFiles(files)),
            poller,
            keeper,
            is_open: Vec::new(),
            seals: Seals::default(),
            inherited: Cell::default(),
            notices: Vec::new(),
            identified: 0,
            writers: BTreeMap::new(),
            changed_writers: Changed::default(),
        }
    }

    pub fn writers_of(&mut self, disk: usize) -> &Writers {
        self.writers.entry(disk).or_insert_with(|| {
            let (keeper, changed) = (self.keeper.clone(), self.changed_writers.clone());
            Writers::new(DiskWitness { disk, keeper, changed })
        })
    }
}

/// Where a front end stands in its worker.
#[derive(Clone, Copy)]
pub struct Place {
    pub id: u32,
    /// This and `endpoint` are `None` for the schemes, which have every disk.
    pub disk: Option<usize>,
    pub endpoint: Option<u64>,
    /// It may let no new client in.
    pub is_sealed: bool,
}

pub struct DiskPort<'a> {
    pub core: &'a mut Core,
    pub place: &'a Place,
}

impl Port for DiskPort<'_> {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        self.submit_to(self.place.disk.unwrap_or(usize::MAX), request, data);
    }

    fn submit_to(&mut self, disk: usize, request: Request, data: &mut Vec<Slice>) {
        let Request { token, op, offset, len, write_through, volatile } = request;
        let (client, core) = (Client { id: self.place.id, token }, &mut *self.core);
        if core.is_open.get(disk) == Some(&true) {
            let submission = Submission { client, op, offset, len, write_through, volatile };
            core.router.submit_to(disk, submission, data);
        } else {
            data.clear();
            core.router.completions.push(Completion {
                client,
                status: Status::Io,
                holes: Vec::new(),
                visit: None,
            });
        }
    }

    fn identify(&mut self, here: SocketAddr, peer: SocketAddr) -> Option<u64> {
        self.core.identified += 1;
        let (node, question) = (self.place.disk?, self.core.identified);
        self.core.notices.push(Notice::Identify { node, question, here, peer });
        Some(question)
    }

    fn writers(&self, disk: Option<usize>) -> Writers {
        let writers = disk.or(self.place.disk).and_then(|disk| self.core.writers.get(&disk));
        writers.expect("a disk that is open").clone()
    }

    fn accept(&self) -> Option<(Key, OwnedFd)> {
        self.core.keeper.next_arrival(self.place.endpoint.filter(|_| !self.place.is_sealed)?)
    }

    fn is_sealed(&self, disk: usize) -> bool {
        self.core.seals.covers(disk, None)
    }

    fn introduce(&self, key: Key, client: &vblk_front::Client) {
        if let Some(disk) = self.place.disk {
            let introduction = Introduction { disk, client: client.clone() };
            self.core.keeper.tell(&ToKeeper::Introduce { key, introduction });
        }
    }

    fn inherit(&self) -> Inherited {
        self.core.inherited.take()
    }

    fn keep_noted(&self, key: Key, note: &[u8], handles: &[BorrowedFd]) -> io::Result<()> {
        match self.place.endpoint.filter(|_| SOCKETS_OUTLIVE_THE_ROUTER) {
            Some(endpoint) => {
                self.core.keeper.send(&ToKeeper::Keep { endpoint, key, note: note.into() }, handles)
            }
            None => Ok(()),
        }
    }

    fn release(&self, key: Key) {
        if let Some(endpoint) = self.place.endpoint {
            self.core.keeper.tell(&ToKeeper::Release { endpoint, key });
        }
    }

    fn poller(&self) -> &Poller {
        &self.core.poller
    }

    fn key(&self, id: u32) -> u64 {
        u64::from(self.place.id + 1) << 32 | u64::from(id)
    }
}
