//! The real router, crypt, snap and mirror in one thread, under a seeded scheduler that reorders
//! I/O, kills processes, fails a leg and cuts the power, against a model of what a guest may see.
//!
//! `VBLK_SEEDS=17..18 cargo test --test sim` replays one seed, and a wider range runs more.

mod device;
mod model;
mod stack;
mod world;

use std::ops::Range;

use world::World;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("VBLK_SEEDS") else { return 0..300 };
    let (first, end) = text.split_once("..").expect("VBLK_SEEDS=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn guests_see_only_what_they_may_whatever_fails() {
    let mut tally = world::Tally::default();
    let fails = |&seed: &u64| {
        let run = std::panic::catch_unwind(move || World::new(seed).run(tally));
        run.map(|sum| tally = sum).inspect_err(|_| println!("that was seed {seed}")).is_err()
    };
    let failed: Vec<_> = seeds().filter(fails).take(10).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    println!("{tally:?}");
    if seeds().count() >= 100 {
        let world::Tally { kills, power_cuts, leg_failures, snapshots, full } = tally;
        assert!([kills, power_cuts, leg_failures, snapshots, full].iter().all(|count| *count > 0));
    }
}
