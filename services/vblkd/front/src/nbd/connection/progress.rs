//! How far a connection's input has come, and the record from which a successor learns that.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::nbd::handshake::{Handshake, SavedHandshake};
use crate::stream::{Damaged, Records, narrow};

pub const RECORD_BYTES: usize = size_of::<Saved>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The client has not been greeted yet.
    Greeting = 0,
    Handshake = 1,
    Transmission = 2,
}

pub struct Progress {
    pub phase: Phase,
    pub handshake: Handshake,
    /// The job whose payload is coming. That of a refused request is dropped.
    pub receiving: Option<usize>,
    /// The client has sent its last request.
    pub has_ended: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Saved {
    handshake: SavedHandshake,
    /// One more than the job's number, or zero.
    receiving: u32,
    phase: u16,
    has_ended: u16,
}

impl Progress {
    pub fn load(records: &Records) -> Result<Self, Damaged> {
        let saved: Saved = records.load(0);
        let phases = [Phase::Greeting, Phase::Handshake, Phase::Transmission];
        Ok(Self {
            phase: *phases.get(usize::from(saved.phase)).ok_or(Damaged("handshake"))?,
            handshake: Handshake::restore(&saved.handshake),
            receiving: (saved.receiving as usize).checked_sub(1),
            has_ended: saved.has_ended != 0,
        })
    }

    #[inline]
    pub fn store(&self, records: &Records) {
        let saved = Saved {
            handshake: self.handshake.save(),
            receiving: self.receiving.map_or(0, |job| narrow(job + 1)),
            phase: self.phase as u16,
            has_ended: self.has_ended.into(),
        };
        records.store(0, &saved);
    }
}
