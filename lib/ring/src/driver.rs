//! What the router and a driver say to each other. A driver has no children and grants nothing:
//! it takes commands and answers each with a status.
//!
//! Data lies in *regions*: memory that both sides know by number. Region 0 is the pool that came
//! with the ring; others are announced beside the ring before they are used.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::message::wire::{BAD, listed};
use crate::{Entry, Extent, Fault, Op};

/// How many regions a ring can know, its own pool included.
pub const MAX_REGIONS: usize = 64;

/// A piece of a command's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Segment {
    pub region: u32,
    pub len: u32,
    pub offset: u64,
}

/// Each command is answered by [`crate::ToRouter::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToDriver {
    /// Data of the next command, ahead of its `last`.
    Segment(Segment),
    /// `last` is empty if the operation has no data.
    Command { tag: u32, op: Op, extent: Extent, last: Segment },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    kind: u8,
    op: u8,
    export: u16,
    tag: u32,
    offset: u64,
    len: u64,
    segment: Segment,
    reserved: [u64; 3],
}

impl ToDriver {
    #[inline]
    pub fn encode(&self) -> Entry {
        let wire = match *self {
            Self::Segment(segment) => Wire { kind: 32, segment, ..Wire::new_zeroed() },
            Self::Command { tag, op, extent: Extent { export, offset, len }, last: segment } => {
                Wire { kind: 33, op: op as u8, export, tag, offset, len, segment, reserved: [0; 3] }
            }
        };
        transmute!(wire)
    }

    #[inline]
    pub fn decode(entry: Entry) -> Result<Self, Fault> {
        let Wire { kind, op, export, tag, offset, len, segment, .. } = transmute!(entry);
        match kind {
            32 => Ok(Self::Segment(segment)),
            33 => {
                let extent = Extent { export, offset, len };
                Ok(Self::Command { tag, op: listed(&Op::ALL, op)?, extent, last: segment })
            }
            _ => Err(BAD),
        }
    }
}
