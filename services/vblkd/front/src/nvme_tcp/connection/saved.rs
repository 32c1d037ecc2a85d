//! How far a connection's input has come, as the record from which a successor learns that.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Expecting;
use crate::nvme_tcp::framing::Framing;
use crate::nvme_tcp::slots::Slots;
use crate::stream::Damaged;

// The variants of `Expecting`.
const GREETING: u8 = 0;
const HEADER: u8 = 1;
const DATA: u8 = 2;
const NOTHING: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Progress {
    expecting: u8,
    digests: u8,
    alignment: u8,
    /// The slot whose data is coming, and how much of that is in the PDU.
    slot: u8,
    len: u32,
}

impl Progress {
    #[inline]
    pub(super) fn of(expecting: &Expecting, framing: Framing) -> Self {
        let Framing { digests, alignment, .. } = framing;
        let rest = Self { digests, alignment, ..Self::new_zeroed() };
        match expecting {
            Expecting::Greeting => Self { expecting: GREETING, ..rest },
            Expecting::Header => Self { expecting: HEADER, ..rest },
            Expecting::Data { slot, part } => Self {
                expecting: DATA,
                slot: *slot,
                len: crate::stream::narrow(part.len()),
                ..rest
            },
            Expecting::Nothing => Self { expecting: NOTHING, ..rest },
        }
    }

    pub(super) fn framing(self) -> Result<Framing, Damaged> {
        let Self { digests, alignment, .. } = self;
        let is_sound = digests & !super::DIGESTS == 0 && alignment <= super::MAX_ALIGNMENT;
        let framing = Framing { digests, alignment, is_terminated: self.expecting == NOTHING };
        is_sound.then_some(framing).ok_or(Damaged("greeting"))
    }

    pub(super) fn expecting(self, slots: &Slots) -> Result<Expecting, Damaged> {
        let expecting = match self.expecting {
            GREETING => Some(Expecting::Greeting),
            HEADER => Some(Expecting::Header),
            DATA => slots
                .part_being_received(self.slot, self.len)
                .map(|part| Expecting::Data { slot: self.slot, part }),
            NOTHING => Some(Expecting::Nothing),
            _ => None,
        };
        expecting.ok_or(Damaged("place in the input"))
    }
}
