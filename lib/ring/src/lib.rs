//! Shared-memory rings, the messages on them, and the protocol that wakes a sleeping peer.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod channel;
mod driver;
mod message;
mod spin;

use core::sync::atomic::{AtomicU64, fence};

pub use channel::{CHANNEL_BYTES, Channel, Entry, Fault, Side};
pub use driver::{MAX_REGIONS, Segment, ToDriver};
pub use message::{
    Call, Delay, Extent, Leg, Legs, MAX_LEGS, MAX_OWN, Op, Outcome, Own, Route, Status, ToFunction,
    ToRouter,
};
pub use spin::{Awaited, Spin};

/// How many entries each ring holds.
const SLOTS: usize = 512;
