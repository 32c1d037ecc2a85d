//! What outlives the router, so that its death is only a pause for a client.
//!
//! The keeper, in the supervisor's process, accepts every connection and holds it under a [`Key`].
//! A front end deposits whatever else its successor will need under parts of that key: handles and
//! short notes for what seldom changes, and [`Kept`] memory for what changes with each request.
//! The router may be killed between any two instructions, so all of it must make sense at any time.

use std::collections::BTreeMap;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};
use vblk_os::{Slice, shm};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Client, Port, Ticket};

/// Whether a new router inherits connections and deposits. On Redox only the clients of schemes
/// outlive it, because a router that is killed there cannot leave word of how much a socket moved.
pub const SOCKETS_OUTLIVE_THE_ROUTER: bool = !vblk_os::scheme::SUPPORTED;

/// Names something that the keeper holds for an endpoint: a connection, or a numbered part of a
/// connection or of the endpoint itself. A later connection has a larger key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Key(u64);

impl Key {
    /// Its parts hold what belongs to no one connection.
    pub const ENDPOINT: Self = Self(0);

    /// Connections are numbered from one.
    pub const fn of_connection(number: u64) -> Self {
        Self(number << u16::BITS)
    }

    /// Parts are numbered from one. Part zero is the connection's own key.
    #[must_use]
    pub const fn part(self, number: u16) -> Self {
        Self(self.0 & !(u16::MAX as u64) | number as u64)
    }

    /// The key of the connection or the endpoint that this is a part of, and the part's number.
    pub const fn split(self) -> (Self, u16) {
        (self.part(0), (self.0 & 0xffff) as u16)
    }

    pub const fn to_bits(self) -> u64 {
        self.0
    }

    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// A connection that has been let in. The keeper holds it until [`Port::hang_up`].
pub struct Accepted {
    pub key: Key,
    /// Non-blocking.
    pub socket: OwnedFd,
    pub client: Client,
}

/// What was last given to [`Port::keep_noted`] under one key.
#[derive(Default)]
pub struct Deposit {
    pub note: Vec<u8>,
    pub handles: Vec<OwnedFd>,
}

/// By the number of the part.
pub type Deposits = BTreeMap<u16, Deposit>;

/// A connection that an earlier router was serving.
pub struct Survivor {
    pub accepted: Accepted,
    /// Its place among the disk's writers, with any claim, if [`Port::join`] had returned.
    pub ticket: Option<Ticket>,
    /// The router may have died before it had made all of them.
    pub deposits: Deposits,
}

/// All that a front end's predecessors left.
#[derive(Default)]
pub struct Inherited {
    /// The oldest comes first.
    pub clients: Vec<Survivor>,
    /// The parts of [`Key::ENDPOINT`].
    pub deposits: Deposits,
}

/// Memory that only this front end and its successors map.
#[derive(Clone)]
pub struct Kept(Slice);

/// A committed value starts with a word that says which of its two copies counts, if any.
const SELECTOR_BYTES: usize = 8;

impl Kept {
    /// Makes zeroed memory, and deposits it under `key`. Pages cost nothing until they are touched.
    pub fn create(port: &dyn Port, key: Key, len: usize) -> io::Result<Self> {
        if !SOCKETS_OUTLIVE_THE_ROUTER {
            return Slice::anonymous(len).map(Self);
        }
        let handle = shm::create("kept", len)?;
        let memory = shm::map(&handle)?;
        port.keep(key, &[handle.as_fd()])?;
        Ok(Self(memory))
    }

    /// Maps what a predecessor made with [`Self::create`], which must have had this length.
    pub fn adopt(deposit: Deposit, len: usize) -> io::Result<Self> {
        let memory = deposit.handles.first().map(shm::map).transpose()?;
        let memory = memory.filter(|memory| memory.len() == len);
        memory.map(Self).ok_or_else(|| io::Error::other("its kept state has another size"))
    }

    /// The bytes that [`Self::commit`] uses for a `T`. It is a multiple of eight.
    pub const fn room_for<T>() -> usize {
        SELECTOR_BYTES + 2 * size_of::<T>().next_multiple_of(8)
    }

    /// Replaces the value at `offset`, a multiple of eight. Whenever the router is killed, its
    /// successor finds either the old value or the new one, and with the new one all that was
    /// written to this memory before it.
    #[inline]
    pub fn commit<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        let selector = self.selector(offset);
        let spare = if selector.load(Ordering::Relaxed) == 1 { 2 } else { 1 };
        self.0.store(Self::copy_at::<T>(offset, spare), value);
        selector.store(spare, Ordering::Release);
        // Keeps the compiler from moving the caller's next write ahead of this one.
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    /// The value that was last committed at `offset`, if any was.
    #[inline]
    pub fn committed<T: FromBytes + IntoBytes>(&self, offset: usize) -> Option<T> {
        let copy = self.selector(offset).load(Ordering::Acquire);
        matches!(copy, 1 | 2).then(|| self.0.load(Self::copy_at::<T>(offset, copy)))
    }

    #[inline]
    fn selector(&self, offset: usize) -> &AtomicU32 {
        self.0.atomic_u32(offset).expect("an aligned offset inside the memory")
    }

    #[inline]
    fn copy_at<T>(offset: usize, copy: u32) -> usize {
        offset + SELECTOR_BYTES + (copy as usize - 1) * size_of::<T>().next_multiple_of(8)
    }
}

impl Deref for Kept {
    type Target = Slice;

    #[inline]
    fn deref(&self) -> &Slice {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_written_commit_leaves_the_value_before_it() {
        let kept = Kept(Slice::anonymous(4096).unwrap());
        assert_eq!(kept.committed::<[u32; 3]>(8), None);
        for round in 1..4u32 {
            kept.commit(8, &[round; 3]);
            let spare = 3 - kept.selector(8).load(Ordering::Relaxed);
            kept.store(Kept::copy_at::<[u32; 3]>(8, spare), &[99u32; 2]);
            assert_eq!(kept.committed(8), Some([round; 3]));
        }
        assert_eq!(kept.load::<u64>(8 + Kept::room_for::<[u32; 3]>()), 0);
    }
}
