//! How the results of the crews' calls get back to their worker.
//!
//! A worker that is awake finds them without a system call. Before it sleeps it sets a flag and
//! looks once more, and the first result after that rings its bell.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::mpsc::{self, Receiver, SyncSender};

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::system::poll::eventfd;

/// A writer waits while the worker has this many results to take.
const CAPACITY: usize = 1024;

/// The number of a job, and what its call has returned.
pub(super) type Letter = (usize, io::Result<usize>);

/// A crew's side.
#[derive(Clone)]
pub(super) struct Postman {
    letters: SyncSender<Letter>,
    wants_bell: Arc<AtomicBool>,
    bell: RawFd,
}

impl Postman {
    pub fn bell_in_workers_table(&self) -> RawFd {
        self.bell
    }

    /// `bell` is the crew's own handle of it.
    pub fn deliver(&self, letter: Letter, bell: BorrowedFd) {
        let _ = self.letters.send(letter);
        // Pairs with the fence in `prepare_to_sleep`: either the worker sees the letter, or we
        // see its flag.
        fence(SeqCst);
        if self.wants_bell.load(Relaxed) && self.wants_bell.swap(false, Relaxed) {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }
}

/// The worker's side.
pub(super) struct Mailbox {
    letters: Receiver<Letter>,
    /// A letter that was found on the way to sleep.
    found: Option<Letter>,
    postman: Postman,
    bell: OwnedFd,
    /// The bell and the ring, as one handle.
    either: OwnedFd,
    has_asked_for_bell: bool,
    /// How often the bell has been rung, or is about to be, since it was last silenced.
    rings: u64,
}

impl Mailbox {
    pub fn new(ring: Option<BorrowedFd>) -> io::Result<Self> {
        let bell = eventfd()?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for handle in ring.into_iter().chain([bell.as_fd()]) {
            epoll::add(&either, handle, EventData::new_u64(0), EventFlags::IN)?;
        }
        let (sender, letters) = mpsc::sync_channel(CAPACITY);
        let postman =
            Postman { letters: sender, wants_bell: Arc::default(), bell: bell.as_raw_fd() };
        Ok(Self {
            letters,
            found: None,
            postman,
            bell,
            either,
            has_asked_for_bell: false,
            rings: 0,
        })
    }

    pub fn postman(&self) -> Postman {
        self.postman.clone()
    }

    /// Readable when the bell has been rung, or the ring has completions.
    pub fn handle(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }

    #[inline]
    pub fn take(&mut self) -> Option<Letter> {
        self.found.take().or_else(|| self.letters.try_recv().ok())
    }

    /// Asks for the bell. Returns false if there is a letter already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.awake();
        self.has_asked_for_bell = true;
        self.postman.wants_bell.store(true, Relaxed);
        fence(SeqCst);
        self.found = self.take();
        self.found.is_none()
    }

    /// Takes back the request for the bell, and silences that if it has been rung.
    #[inline]
    pub fn awake(&mut self) {
        if std::mem::take(&mut self.has_asked_for_bell) {
            self.rings += u64::from(!self.postman.wants_bell.swap(false, Relaxed));
        }
        // A writer clears the flag before it rings, so this may take another try.
        let mut count = [0; size_of::<u64>()];
        if self.rings > 0 && rustix::io::read(&self.bell, &mut count).is_ok() {
            self.rings = self.rings.saturating_sub(u64::from_ne_bytes(count));
        }
    }
}
