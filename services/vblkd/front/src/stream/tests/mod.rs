//! Kills a front end at every store to its journal and after every system call on its socket.
//!
//! A scripted conversation is had once in peace. Then it is had once for each point at which a kill
//! can come, with a second kill during the takeover, and the client must hear exactly the same.

mod rig;
mod scripts;

use std::cell::RefCell;
use std::panic;

use self::rig::Rig;
use self::scripts::{NBD, NVME_TCP, Script};

thread_local! {
    /// How many more points each router gets past, the last one first.
    static LIVES: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// What a killed front end unwinds with.
struct Killed;

pub fn count_down() {
    let is_killed = LIVES.with_borrow_mut(|lives| {
        let Some(points) = lives.pop() else { return false };
        lives.extend(points.checked_sub(1));
        points == 0
    });
    if is_killed {
        panic::resume_unwind(Box::new(Killed));
    }
}

fn is_the_same_after_any_kill(script: &Script) {
    let in_peace = (script.converse)(&mut Rig::new(script));
    for point in 0.. {
        LIVES.set(vec![point % 11, point]);
        let mut rig = Rig::new(script);
        let heard = (script.converse)(&mut rig);
        let differs = heard.iter().zip(&in_peace).position(|(one, other)| one != other);
        assert_eq!(differs, None, "an exchange differs after a kill at point {point}");
        if rig.kills == 0 {
            assert!(point > 300, "only {point} points were tried");
            return;
        }
    }
}

#[test]
fn nbd_client_hears_the_same_after_a_kill_at_any_point() {
    is_the_same_after_any_kill(&NBD);
}

#[test]
fn nvme_host_hears_the_same_after_a_kill_at_any_point() {
    is_the_same_after_any_kill(&NVME_TCP);
}

#[test]
fn damaged_memory_costs_a_connection_and_panics_nothing() {
    for script in [&NBD, &NVME_TCP] {
        let mut hang_ups = 0;
        for seed in 0..400 {
            let mut rng = fastrand::Rng::with_seed(seed);
            LIVES.set(vec![rng.usize(..500)]);
            let mut rig = Rig::new(script);
            rig.damage = Some(rng);
            (script.converse)(&mut rig);
            hang_ups += usize::from(rig.has_hung_up());
        }
        assert!(hang_ups > 40, "only {hang_ups} connections were dropped");
    }
}

#[test]
fn buffers_are_given_back_once_a_burst_is_over() {
    for (script, connections) in [(&NBD, 1), (&NVME_TCP, 3)] {
        let mut rig = Rig::new(script);
        (script.converse)(&mut rig);
        assert!(rig.resident_bytes() > 512 << 10);
        rig.sleep_until_no_deadline();
        let left = rig.resident_bytes();
        assert!(left <= connections * (32 << 10), "{left} bytes are left");
    }
}
