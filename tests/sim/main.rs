//! The real supervisor's core, router and functions in one thread, under a seeded scheduler that
//! reorders and fails I/O, kills processes and cuts the power, against a model of what a guest may
//! see.
//!
//! `VBLK_SEEDS=17..18 cargo test --test sim` replays one seed, and a wider range runs more.

mod config;
mod device;
mod growth;
mod guest;
mod keys;
mod layers;
mod legs;
mod lies;
mod losses;
mod model;
mod record;
mod reuse;
mod snapshots;
mod space;
mod stack;
mod surveys;
mod updates;
mod workers;
mod world;

use std::ops::Range;

use world::{STORES_ONLY, Tally, World};

/// Prints itself if the run that holds it fails. `tests/rules.rs` looks for that line.
pub struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("that was seed {}", self.0);
        }
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("VBLK_SEEDS") else { return 0..750 };
    let (first, end) = text.split_once("..").expect("VBLK_SEEDS=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Tells the story of a seed that is replayed alone.
struct Narrator;

impl log::Log for Narrator {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        println!("{}", record.args());
    }

    fn flush(&self) {}
}

/// Runs each seed, and fails if any does.
fn run_seeds(run: fn(u64, Tally) -> Tally) -> Tally {
    if seeds().count() == 1 && log::set_logger(&Narrator).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    let mut tally = Tally::default();
    let fails = |&seed: &u64| {
        let run = std::panic::catch_unwind(move || run(seed, tally));
        run.map(|sum| tally = sum).is_err()
    };
    let most = std::env::var("VBLK_FAILURES").map_or(1, |count| count.parse().unwrap());
    let failed: Vec<_> = seeds().filter(fails).take(most).collect();
    println!("{tally:?}");
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    tally
}

#[test]
fn guests_see_only_what_they_may_whatever_fails() {
    let tally = run_seeds(|seed, tally| World::new(seed, tally).run());
    // Only the runs of `lies.rs` have those.
    let tally = Tally { lies: 1, heals: 1, ..tally };
    let Range { start, end } = seeds();
    let is_wide = end >= start.max(STORES_ONLY) + 100;
    let has_gaps = format!("{tally:?}").contains(": 0");
    assert!(!has_gaps || !is_wide, "some kind of event never happened");
}
