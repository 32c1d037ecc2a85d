//! The requests that take longer than the call that submits them, and their way to the kernel.
//!
//! Each file system and each block device is a *store*, with its own queue, its own share of the
//! ring and its own crew. So a store that has stopped answering uses up nothing that others need.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use slab::Slab;
use vblk_ring::{Awaited, Op};

use super::crew::Crew;
use super::mailbox::Mailbox;
use super::open::{Engine, Open, StoreId};
use super::ring::Ring;
use super::transfer::Transfer;

/// How many requests one store has in the ring.
const DEPTH: u32 = 256;
/// A drive sees nothing of a batch until the kernel has prepared all of it. So direct requests go
/// this many to a turn, or a quarter of those in flight, and the drive works while we do.
const FIRST_BATCH: u32 = 8;

pub(super) struct Job {
    pub file: u32,
    pub token: u32,
    pub op: Op,
    pub transfer: Transfer,
    /// Who has been given its next system call.
    engine: Engine,
}

#[derive(Default)]
struct Store {
    files: usize,
    /// Jobs whose next call is not in the ring yet.
    waiting: VecDeque<usize>,
    in_ring: u32,
    /// It is in [`Jobs::ready`].
    is_ready: bool,
    crew: Option<Crew>,
}

impl Store {
    /// Returns true if the store must now be added to those that are ready.
    #[inline]
    fn becomes_ready(&mut self) -> bool {
        let becomes = !self.is_ready && !self.waiting.is_empty() && self.in_ring < DEPTH;
        self.is_ready |= becomes;
        becomes
    }
}

pub(super) struct Jobs {
    /// Or why there is none.
    pub ring: io::Result<Ring>,
    mailbox: Mailbox,
    stores: Slab<Store>,
    store_keys: BTreeMap<StoreId, usize>,
    /// They are reused, so that their vectors are allocated once.
    pub all: Vec<Job>,
    free: Vec<usize>,
    /// The stores that have jobs for the ring, and room there.
    ready: VecDeque<usize>,
    /// The stores whose crews have calls to be handed over.
    outgoing: Vec<usize>,
    /// Jobs whose next call the worker makes itself.
    pub for_worker: VecDeque<usize>,
    /// How many calls are with crews.
    with_crews: usize,
}

impl Jobs {
    pub fn new(ring: io::Result<Ring>) -> io::Result<Self> {
        Ok(Self {
            mailbox: Mailbox::new(ring.as_ref().ok().map(Ring::handle))?,
            ring,
            stores: Slab::new(),
            store_keys: BTreeMap::new(),
            all: Vec::new(),
            free: Vec::new(),
            ready: VecDeque::new(),
            outgoing: Vec::new(),
            for_worker: VecDeque::new(),
            with_crews: 0,
        })
    }

    pub fn handle(&self) -> BorrowedFd<'_> {
        self.mailbox.handle()
    }

    /// Gives a new file what its jobs will need. After an error, nothing is kept of it.
    pub fn add_file(&mut self, number: u32, open: &mut Open) -> io::Result<()> {
        let new_store = || self.stores.insert(Store::default());
        open.store = *self.store_keys.entry(open.store_id).or_insert_with(new_store);
        self.stores[open.store].files += 1;
        self.equip(number, open).inspect_err(|_| self.remove_file(number, open))
    }

    fn equip(&mut self, number: u32, open: &mut Open) -> io::Result<()> {
        let fence = open.fence.as_ref().map(AsFd::as_fd);
        if open.needs_crew() {
            let crew = match &mut self.stores[open.store].crew {
                Some(crew) => crew,
                none => none.insert(Crew::new(self.mailbox.postman())?),
            };
            open.lane = Some(crew.add(open.handle.as_fd(), fence)?);
        }
        if let Some(ring) = self.ring.as_ref().ok().filter(|_| !open.in_memory) {
            open.in_ring = true;
            // The ring lets go of its table when the last of all its requests has ended.
            let fence = fence.filter(|_| open.io_outlives_threads());
            ring.set_file(number, [Some(open.handle.as_fd()), fence])?;
            // The kernel's own limit, four for each core, could be used up by one store.
            if let Ok(stores @ 2..) = u32::try_from(self.stores.len()) {
                ring.allow_threads(stores * DEPTH);
            }
        }
        Ok(())
    }

    /// The file must have no job.
    pub fn remove_file(&mut self, number: u32, open: &Open) {
        if let Some(ring) = self.ring.as_ref().ok().filter(|_| open.in_ring) {
            let _ = ring.set_file(number, [None, None]);
        }
        let store = &mut self.stores[open.store];
        if let (Some(crew), Some(lane)) = (&store.crew, open.lane) {
            crew.close(lane);
        }
        store.files -= 1;
        if store.files == 0 {
            self.stores.remove(open.store);
            self.store_keys.remove(&open.store_id);
        }
    }

    /// Returns the number of a new job, whose transfer the caller must start.
    #[inline]
    pub fn begin(&mut self, file: u32, token: u32, op: Op) -> usize {
        let Some(index) = self.free.pop() else {
            let transfer = Transfer::default();
            self.all.push(Job { file, token, op, transfer, engine: Engine::Worker });
            return self.all.len() - 1;
        };
        let job = &mut self.all[index];
        job.file = file;
        job.token = token;
        job.op = op;
        index
    }

    #[inline]
    pub fn end(&mut self, index: usize) {
        self.free.push(index);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.free.len() == self.all.len()
    }

    #[inline]
    pub fn awaited(&self) -> Option<Awaited> {
        let awaited = if self.with_crews > 0 { Awaited::Answer } else { Awaited::Device };
        (!self.is_empty()).then_some(awaited)
    }

    /// Queues a job's next system call. The job must be left alone until that has a result.
    #[inline]
    pub fn dispatch(&mut self, index: usize, open: &Open) {
        self.dispatch_to(open.engine(self.all[index].transfer.next_kind()), index, open);
    }

    #[inline]
    fn dispatch_to(&mut self, engine: Engine, index: usize, open: &Open) {
        let job = &mut self.all[index];
        let store = &mut self.stores[open.store];
        job.engine = engine;
        match engine {
            Engine::Worker => self.for_worker.push_back(index),
            Engine::Ring | Engine::RingAtOnce => {
                store.waiting.push_back(index);
                self.ready.extend(store.becomes_ready().then_some(open.store));
            }
            Engine::Crew(lane) => {
                let crew = store.crew.as_mut().expect("a file with a lane has a crew");
                // SAFETY: the job is left alone until its result, and leaked if we go first.
                let call = unsafe { job.transfer.next_call() };
                self.outgoing.extend(crew.queue(lane, index, call).then_some(open.store));
                self.with_crews += 1;
            }
        }
    }

    /// Whether there are calls to hand over, or for the worker to make.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.for_worker.is_empty()
            || !self.ready.is_empty()
            || !self.outgoing.is_empty()
            || self.ring.as_ref().is_ok_and(Ring::has_unsent)
    }

    /// Hands the crews their calls, and the kernel a batch of each store's in one system call.
    #[inline]
    pub fn hand_over(&mut self, files: &Slab<Open>) {
        for store in self.outgoing.drain(..) {
            self.stores[store].crew.iter_mut().for_each(Crew::hand_over);
        }
        let Ok(ring) = &mut self.ring else { return };
        for _ in 0..self.ready.len() {
            if ring.is_full() {
                break;
            }
            let Some(key) = self.ready.pop_front() else { break };
            let store = &mut self.stores[key];
            let mut batch = FIRST_BATCH.max(store.in_ring / 4);
            while batch > 0
                && store.in_ring < DEPTH
                && !ring.is_full()
                && let Some(index) = store.waiting.pop_front()
            {
                let job = &self.all[index];
                batch -= u32::from(files[job.file as usize].is_direct);
                let entry = job.transfer.entry(Ring::slot_of(job.file), job.engine == Engine::Ring);
                // SAFETY: the entry points at the job's heap vectors and the mappings that it
                // holds. The job is left alone until its completion, and leaked if we go first.
                unsafe { ring.push(entry.user_data(index as u64)) };
                store.in_ring += 1;
            }
            store.is_ready = false;
            self.ready.extend(store.becomes_ready().then_some(key));
        }
        ring.submit();
    }

    /// Takes the number of a job whose system call has returned, and what it has returned.
    #[inline]
    pub fn next_result(&mut self, files: &mut Slab<Open>) -> Option<(usize, io::Result<usize>)> {
        while let Some((index, result)) = self.ring.as_mut().ok().and_then(Ring::pop) {
            let index = usize::try_from(index).expect("one of our numbers");
            let job = &self.all[index];
            let open = &mut files[job.file as usize];
            let store = &mut self.stores[open.store];
            store.in_ring -= 1;
            self.ready.extend(store.becomes_ready().then_some(open.store));
            match (job.engine, &result, open.lane) {
                // Whatever has kept it from being made at once, the crew finds the true result.
                (Engine::RingAtOnce, Err(error), Some(lane)) => {
                    let is_unknown =
                        matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL));
                    open.writes_at_once &= !is_unknown;
                    self.dispatch_to(Engine::Crew(lane), index, open);
                }
                _ => return Some((index, result)),
            }
        }
        let letter = (self.with_crews > 0).then(|| self.mailbox.take()).flatten()?;
        self.with_crews -= 1;
        Some(letter)
    }

    /// Returns false if there is a result already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.with_crews == 0 || self.mailbox.prepare_to_sleep()
    }

    #[inline]
    pub fn awake(&mut self) {
        self.mailbox.awake();
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        if !self.is_empty() {
            std::mem::forget(std::mem::take(&mut self.all));
        }
    }
}
