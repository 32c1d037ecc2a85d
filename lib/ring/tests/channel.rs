//! The channel at its real size. Offsets here are written out by hand, because they are released.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vblk_ring::{CHANNEL_BYTES, Channel, Side};

const SLOTS: u64 = 512;
/// Words of the function's half.
const GREETING: usize = 4128;
const PRODUCED: usize = GREETING + 8;

type Memory = Arc<[AtomicU64]>;

fn pair() -> (Channel<Memory>, Channel<Memory>, Memory) {
    let memory: Memory = (0..CHANNEL_BYTES / 8).map(|_| AtomicU64::new(0)).collect();
    let end = |side| Channel::new(memory.clone(), side).unwrap();
    (end(Side::Router), end(Side::Function), memory)
}

#[test]
fn only_a_sleeping_peer_is_woken_and_only_once() {
    let (mut router, mut function, _) = pair();
    assert!(router.push(&[1; 8]));
    assert_eq!(function.pop(), Ok(None), "unpublished");
    assert!(!router.publish());
    assert!(!function.prepare_to_sleep(false), "an entry waits");
    assert_eq!(function.pop(), Ok(Some([1; 8])));
    assert!(function.prepare_to_sleep(false));
    assert!(router.push(&[2; 8]) && router.publish());
    assert!(router.push(&[3; 8]) && !router.publish());
}

#[test]
fn a_ring_holds_512_entries_on_every_lap() {
    let (mut router, mut function, _) = pair();
    for lap in [0..SLOTS, SLOTS..2 * SLOTS] {
        assert!(lap.clone().all(|number| router.push(&[number; 8])));
        assert!(!router.push(&[0; 8]) && !router.publish());
        assert!(lap.into_iter().all(|number| function.pop() == Ok(Some([number; 8]))));
        assert!(!function.publish());
    }
}

#[test]
fn wild_index_and_wrong_version_are_faults() {
    let next_version = u64::from_le_bytes(*b"vblkrng\x02");
    for (word, value) in [(PRODUCED, SLOTS + 1), (GREETING, next_version)] {
        let (mut router, mut function, memory) = pair();
        assert!(function.push(&[0; 8]) && !function.publish());
        memory[word].store(value, Ordering::Relaxed);
        assert!(router.pop().is_err());
    }
}
