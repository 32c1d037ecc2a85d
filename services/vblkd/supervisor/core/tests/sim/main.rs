//! The supervisor's core on a made-up host, under a seeded scheduler that delays every answer, kills
//! and hangs processes, fails forks, and lets changes race one another.
//!
//! `host.rs` plays the executor, the router and the processes, and checks each effect as it comes.
//! `operator.rs` makes the changes, and keeps the config that they should add up to.
//!
//! `VBLK_SEEDS=17..18 cargo test -p vblk-supervisor-core --test sim` replays one seed.

mod host;
mod operator;
mod router;
mod schedule;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use vblk_function::Health;
use vblk_supervisor_core::{Event, Host as Machine, Purpose, Record, Setup, Supervisor};

use host::{Faults, Host};
use operator::Operator;

/// How often each thing has happened, in all runs.
pub type Tally = BTreeMap<&'static str, u64>;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("VBLK_SEEDS") else { return 0..600 };
    let (first, end) = text.split_once("..").expect("VBLK_SEEDS=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let faults = [Faults::None, Faults::SecondStack, Faults::Any, Faults::Any][rng.usize(..4)];
    let workers = [1, 2, 3][usize::try_from(seed % 3).unwrap()];
    let mut operator = Operator::new(rng.fork(), faults);
    let core = Supervisor::new(Setup {
        purpose: Purpose::Serve,
        host: Machine { workers, ..Machine::default() },
        path: "/vblk.toml".into(),
        nodes: operator.config.clone(),
        record: Record::default(),
        neighbours: Vec::new(),
    });
    let mut host = Host::new(core.unwrap(), rng.fork(), seeds().count() == 1);
    host.step(Event::Timer);
    host.run_for(Duration::from_secs(10));
    assert!(host.is_ready);

    for _ in 0..4 {
        host.faults = faults;
        let pace = [2, 30, 1500][rng.usize(..3)];
        for _ in 0..25 {
            match rng.u8(..10) {
                0..=5 => operator.request(&mut host),
                6 | 7 => host.move_a_client(),
                _ => host.strike(),
            }
            host.run_for(Duration::from_millis(rng.u64(..pace)));
            operator.take_answers(&mut host);
        }
        // Every request has a deadline, also while a fault lasts.
        host.faults = Faults::None;
        while operator.is_waiting() {
            host.run_for(Duration::from_secs(5));
            operator.take_answers(&mut host);
        }
        host.mend();
        host.run_for(Duration::from_secs(30));
        operator.check_the_graph(&host);
        for (_, node) in host.core.status(None) {
            assert_eq!(node.state, Health::Ok, "{}: {}", node.name, node.detail);
        }
        host.check_at_rest();
    }
    host.step(Event::Down);
    host.run_for(Duration::from_secs(10));
    host.check_stopped();
    host.tally
}

#[test]
fn each_change_happens_whole_or_not_at_all_whatever_fails() {
    let mut tally = Tally::new();
    for seed in seeds() {
        let counts = std::panic::catch_unwind(|| run(seed));
        for (what, count) in counts.unwrap_or_else(|_| panic!("that was seed {seed}")) {
            *tally.entry(what).or_default() += count;
        }
    }
    println!("{tally:#?}");
    for what in [
        "made",
        "undone",
        "refused for a client",
        "side by side",
        "kills",
        "hangs",
        "stuck in the kernel",
        "router kills",
        "router hangs",
        "failed forks",
        "lacks in the router",
        "late answers",
        "frozen files",
        "updates",
        "disks that moved",
    ] {
        assert!(seeds().count() < 100 || tally.contains_key(what), "never happened: {what}");
    }
}
