//! A VMM's connection outlives the front end that serves it.

mod any_instant;
mod mortal;
mod vfio_user;
mod vhost_user;

use std::cell::RefCell;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use vblk_front::{Disk, FrontEnd, Inherited, Port, Request};
use vblk_os::{Poller, Slice, shm};

use crate::worker::{self, Worker};

/// What a test may change between a router and its successor.
struct Meanwhile {
    disk: Disk,
    /// Is given each piece of kept memory.
    damage: Option<Damage>,
}

type Damage = Box<dyn FnMut(&Slice) + Send>;

struct Server {
    worker: Worker,
    meanwhile: Arc<Mutex<Meanwhile>>,
    directory: TempDir,
}

/// A port for opening a front end, which gives it an inheritance that has been tampered with.
struct Executor<'a>(&'a mut dyn Port, RefCell<Inherited>);

impl Port for Executor<'_> {
    fn submit(&mut self, _: Request, _: &mut Vec<Slice>) {
        panic!("a front end submitted a request while it was being opened");
    }

    fn inherit(&self) -> Inherited {
        self.1.take()
    }

    fn poller(&self) -> &Poller {
        self.0.poller()
    }

    fn key(&self, id: u32) -> u64 {
        self.0.key(id)
    }
}

impl Server {
    fn new<F: FrontEnd + 'static>(open: fn(Disk, &mut dyn Port) -> io::Result<F>) -> Self {
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        let meanwhile = Arc::new(Mutex::new(Meanwhile { disk: worker::disk(), damage: None }));
        let shared = meanwhile.clone();
        let worker = Worker::listen(&worker::medium(), listener.into(), move |port| {
            let (mut meanwhile, inherited) = (shared.lock().unwrap(), port.inherit());
            if let Some(mut damage) = meanwhile.damage.take() {
                // Parts 1 and 3 are the front end's own memory. The others are the client's.
                let all = inherited.clients.iter().flat_map(|client| &client.deposits);
                let own = all.filter(|(part, _)| [1, 3].contains(part));
                own.for_each(|(_, deposit)| damage(&shm::map(&deposit.handles[0]).unwrap()));
            }
            open(meanwhile.disk.clone(), &mut Executor(port, inherited.into()))
        });
        Self { worker, meanwhile, directory }
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("s")
    }

    fn take_over_a_larger_disk(&mut self) {
        self.meanwhile.lock().unwrap().disk.size += 1 << 20;
        self.worker.take_over();
    }

    /// Overwrites a few bytes that are in use of each piece of kept memory.
    fn take_over_with_damage(&mut self, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        self.meanwhile.lock().unwrap().damage = Some(Box::new(move |memory| {
            let mut bytes = vec![0; memory.len().min(3 << 20)];
            memory.read(0, &mut bytes);
            let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
            for _ in 0..rng.usize(0..3) {
                let value = if rng.bool() { rng.u8(b'0'..=b'9') } else { rng.u8(..) };
                // The first bytes are the most telling.
                let among = if rng.bool() { used.len() } else { used.len().min(16) };
                rng.choice(&used[..among]).into_iter().for_each(|at| memory.store(*at, &value));
            }
        }));
        self.worker.take_over();
    }

    /// The first sector of each request that this router has been given.
    fn sectors(&self) -> Vec<u64> {
        self.worker.seen().iter().map(|request| request.offset / 512).collect()
    }
}
