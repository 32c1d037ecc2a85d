//! One of a pool's many busy disks has a queue full of requests that kill the pool.

use vblk_ring::{Status, ToRouter};
use vblk_router::{Event, PATIENCE};

use crate::{Function, POOL, Rig};

const EXPORTS: u16 = 100;
const BAD: u16 = 60;
const DEPTH: u64 = 4;
const BAD_DEPTH: u64 = 32;

/// Serves calls in order until one is poison, and keeps its other answers to itself meanwhile, as
/// if they were waiting for I/O. Returns whether it has met poison.
fn serve(rig: &mut Rig, pool: &mut Function) -> bool {
    loop {
        rig.turn();
        let calls: Vec<_> = std::iter::from_fn(|| pool.next_call()).collect();
        if calls.iter().any(|call| call.extent.export == BAD) {
            return true;
        } else if calls.is_empty() {
            return false;
        }
        for call in calls {
            pool.say(ToRouter::Answer { tag: call.tag, status: Status::Ok });
        }
    }
}

/// `die` ends the pool's process. The rules for restarting and barring are the supervisor's.
fn is_set_aside(die: fn(&mut Rig)) {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, EXPORTS.into(), Vec::new());
    for export in 0..EXPORTS {
        let depth = if export == BAD { BAD_DEPTH } else { DEPTH };
        (0..depth).for_each(|block| rig.read(POOL, export, block * 512));
    }
    let mut deaths = 0;
    let mut verdicts = Vec::new();
    while serve(&mut rig, &mut pool) {
        die(&mut rig);
        deaths += 1;
        for event in rig.router.events.drain(..) {
            if let Event::Poison { export, .. } = event {
                verdicts.push((export, deaths));
            }
        }
        // Each of the other disks that has been answered since the last death asks for more.
        let mut answered = Vec::new();
        for completion in rig.router.completions.drain(..) {
            let export = u16::try_from(completion.client.id).unwrap();
            assert_eq!(completion.status, if export == BAD { Status::Io } else { Status::Ok });
            answered.extend((export != BAD).then_some(export));
        }
        if deaths == 5 || deaths == 7 {
            assert_eq!(answered.len() as u64, u64::from(EXPORTS - 1) * DEPTH, "death {deaths}");
        }
        answered.into_iter().for_each(|export| rig.read(POOL, export, 0));
        let barred = if verdicts.len() < 3 { Vec::new() } else { vec![BAD] };
        pool = rig.start(POOL, EXPORTS.into(), barred);
    }
    assert_eq!(verdicts, [(BAD, 4), (BAD, 6), (BAD, 8)]);
    assert_eq!(deaths, 8);
    assert!(rig.router.is_empty());
    for completion in &rig.router.completions {
        assert_eq!(completion.status == Status::Ok, completion.client.id != u32::from(BAD));
    }
}

#[test]
fn a_disk_that_keeps_crashing_a_pool_is_set_aside_and_the_others_are_served_meanwhile() {
    is_set_aside(|rig| rig.router.detach(POOL, true));
}

#[test]
fn a_disk_that_keeps_hanging_a_pool_is_set_aside_and_the_others_are_served_meanwhile() {
    is_set_aside(|rig| {
        for _ in 0..=PATIENCE {
            assert!(rig.router.needs_tick());
            rig.router.tick(&[], |_| ());
        }
        assert_eq!(rig.router.events[0], Event::Hung { node: POOL });
    });
}

#[test]
fn poison_on_one_worker_is_not_held_against_a_request_on_another() {
    for bad in 0..2 {
        let mut rigs = [Rig::new(), Rig::new()];
        rigs[1].router.peers = rigs[0].router.peers.clone();
        for (worker, rig) in rigs.iter_mut().enumerate() {
            rig.router.pause(POOL);
            rig.read(POOL, if worker == bad { BAD } else { 0 }, 0);
        }
        let start = |rig: &mut Rig| rig.start(POOL, EXPORTS.into(), Vec::new());
        let mut pools = rigs.each_mut().map(start);
        for _ in 0..10 {
            // The pool gets to the good request only if the poison has not reached it.
            if serve(&mut rigs[bad], &mut pools[bad]) {
                rigs.iter_mut().for_each(|rig| rig.router.detach(POOL, true));
                pools = rigs.each_mut().map(start);
            } else {
                serve(&mut rigs[1 - bad], &mut pools[1 - bad]);
                rigs.iter_mut().for_each(|rig| rig.router.tick(&[], |_| ()));
            }
        }
        let statuses = [bad, 1 - bad].map(|worker| rigs[worker].router.completions[0].status);
        assert_eq!(statuses, [Status::Io, Status::Ok]);
    }
}
