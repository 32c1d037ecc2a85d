//! Loads that check all that they read, and that run until they are told to stop.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};

use fastrand::Rng;
use vblk_redox_guest::{noise, ring_load};
use vblk_vdisk::Client;

use crate::system::*;

/// Not a multiple of the block size, so that neighbours share a block.
const LANE: usize = 200_001;
const FILES: u64 = 8;

#[derive(Default)]
struct Progress {
    rounds: AtomicU64,
    is_stopped: AtomicBool,
}

impl Progress {
    fn go_on(&self) -> bool {
        self.rounds.fetch_add(1, Relaxed);
        !self.is_stopped.load(Relaxed)
    }
}

pub struct Load {
    progress: Arc<Progress>,
    thread: JoinHandle<()>,
}

impl Load {
    fn start(work: impl FnOnce(&Progress) + Send + 'static) -> Self {
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        Self { progress, thread: thread::spawn(move || work(&shared)) }
    }

    pub fn by_ring(path: &'static str) -> Self {
        Self::start(move |progress| {
            let model =
                ring_load(&mut Client::open(path.as_ref()).unwrap(), 1, || progress.go_on());
            assert!(fs::read(path).unwrap().starts_with(&model));
        })
    }

    /// Plain calls of any length, in one lane of a disk.
    pub fn plain(disk: &Arc<File>, lane: usize) -> Self {
        let disk = disk.clone();
        Self::start(move |progress| {
            let (mut rng, mut model) = (Rng::with_seed(lane as u64), noise(lane as u64, LANE));
            let at = |offset| (lane * LANE + offset) as u64;
            let check = |model: &[u8], start, len| {
                let mut got = vec![0; len];
                disk.read_exact_at(&mut got, at(start)).unwrap();
                assert!(got == model[start..][..len], "wrong bytes at {}", at(start));
            };
            disk.write_all_at(&model, at(0)).unwrap();
            while progress.go_on() {
                let len = rng.usize(1..9000);
                let start = [0, LANE - len, rng.usize(..LANE - len)][rng.usize(..3)];
                check(&model, start, len);
                rng.fill(&mut model[start..][..len]);
                disk.write_all_at(&model[start..][..len], at(start)).unwrap();
            }
            check(&model, 0, LANE);
        })
    }

    /// Replaces files in a folder. RedoxFS reads them back from its cache, so only
    /// [`check_files`] after the next mount shows what the disk has.
    pub fn on_files(folder: &'static str) -> Self {
        Self::start(move |progress| {
            fs::create_dir_all(folder).unwrap();
            for seed in (0..).take_while(|seed| progress.go_on() || *seed < FILES) {
                let path = format!("{folder}/{}", seed % FILES);
                fs::write(&path, file_content(seed)).unwrap();
                assert!(fs::read(&path).unwrap() == file_content(seed));
                fs::write(format!("{folder}/last"), seed.to_string()).unwrap();
            }
        })
    }

    pub fn rounds(&self) -> u64 {
        self.progress.rounds.load(Relaxed)
    }

    pub fn finish_all(loads: impl IntoIterator<Item = Self>) {
        for load in loads {
            load.finish();
        }
    }

    /// Returns how many rounds it has done.
    pub fn finish(self) -> u64 {
        self.progress.is_stopped.store(true, Relaxed);
        self.thread.join().unwrap();
        self.progress.rounds.load(Relaxed)
    }
}

fn file_content(seed: u64) -> Vec<u8> {
    noise(seed, Rng::with_seed(seed).usize(1..40_000))
}

/// Checks what [`Load::on_files`] has left.
pub fn check_files(folder: &str) {
    let last: u64 = fs::read_to_string(format!("{folder}/last")).unwrap().parse().unwrap();
    for seed in last + 1 - FILES..=last {
        assert!(fs::read(format!("{folder}/{}", seed % FILES)).unwrap() == file_content(seed));
    }
}

/// Waits until each load has done a few more rounds.
#[track_caller]
pub fn advance<'a>(loads: impl IntoIterator<Item = &'a Load>) {
    let goals: Vec<_> = loads.into_iter().map(|load| (load, load.rounds() + 2)).collect();
    wait_for("the loads", || goals.iter().all(|(load, goal)| load.rounds() >= *goal).then_some(()));
}
