//! How a message is laid out in an [`Entry`].
//!
//! Decoding checks only the form of a message. Whether the sender may say it is for the
//! receiver to judge.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{
    Call, Delay, Extent, Leg, Legs, MAX_LEGS, Op, Outcome, Own, Route, Status, ToFunction, ToRouter,
};
use crate::{Entry, Fault};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    kind: u8,
    /// An [`Op`] or a [`Status`], as an index into its `ALL`.
    code: u8,
    flags: u8,
    count: u8,
    tag: u32,
    children: [u8; MAX_LEGS],
    export: u16,
    reserved: u16,
    offset: u64,
    len: u64,
    /// The legs' offsets. Towards a function, and for an own request, a buffer and statuses.
    words: [u64; MAX_LEGS],
}

pub(crate) const BAD: Fault = Fault("a ring entry is malformed");

pub(crate) fn listed<T: Copy>(all: &[T], index: impl TryInto<usize>) -> Result<T, Fault> {
    let index = index.try_into().map_err(|_| BAD)?;
    all.get(index).copied().ok_or(BAD)
}

impl Wire {
    fn new(kind: u8, code: u8, tag: u32) -> Self {
        Self { kind, code, tag, ..Self::new_zeroed() }
    }

    fn with_extent(self, extent: Extent) -> Self {
        let Extent { export, offset, len } = extent;
        Self { export, offset, len, ..self }
    }

    fn extent(&self) -> Extent {
        Extent { export: self.export, offset: self.offset, len: self.len }
    }

    fn with_legs(self, legs: Legs) -> Self {
        Self { count: legs.count, children: legs.children, words: legs.offsets, ..self }
    }

    fn legs(&self) -> Result<Legs, Fault> {
        let children = self.children.get(..self.count.into()).ok_or(BAD)?;
        let legs = children.iter().zip(self.words);
        Ok(legs.map(|(&child, offset)| Leg { child, offset }).collect())
    }

    fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.words[2] = u32::from_le_bytes(outcome.statuses.map(|status| status as u8)).into();
        Self { count: outcome.count, children: outcome.children, ..self }
    }

    fn outcome(&self) -> Result<Outcome, Fault> {
        let mut outcome = Outcome::new(&self.legs()?);
        for (leg, code) in self.words[2].to_le_bytes()[..outcome.count.into()].iter().enumerate() {
            outcome.set(leg, listed(&Status::ALL, *code)?);
        }
        Ok(outcome)
    }

    fn with_buffer(mut self, buffer: u32) -> Self {
        self.words[1] = buffer.into();
        self
    }

    fn buffer(&self) -> Result<u32, Fault> {
        self.words[1].try_into().map_err(|_| BAD)
    }

    fn with_flag(mut self, bit: u8, set: bool) -> Self {
        self.flags |= u8::from(set) << bit;
        self
    }

    fn flag(&self, bit: u8) -> bool {
        self.flags >> bit & 1 != 0
    }
}

impl ToFunction {
    pub fn encode(&self) -> Entry {
        let wire = match *self {
            Self::Call(call) => Wire::new(1, call.op as u8, call.tag)
                .with_extent(call.extent)
                .with_buffer(call.buffer)
                .with_flag(0, call.outcome.is_some())
                .with_outcome(call.outcome.unwrap_or_default()),
            Self::Routed { ticket, outcome } => Wire::new(2, 0, ticket).with_outcome(outcome),
            Self::Done { ticket, status } => Wire::new(3, status as u8, ticket),
            Self::Delays(delays) => {
                let words = delays.map(|it| transmute!([it.of_flushes, it.of_others]));
                Wire { words, ..Wire::new(4, 0, 0) }
            }
        };
        transmute!(wire)
    }

    pub fn decode(entry: Entry) -> Result<Self, Fault> {
        let wire: Wire = transmute!(entry);
        Ok(match wire.kind {
            1 => Self::Call(Call {
                tag: wire.tag,
                op: listed(&Op::ALL, wire.code)?,
                extent: wire.extent(),
                buffer: wire.buffer()?,
                outcome: wire.flag(0).then(|| wire.outcome()).transpose()?,
            }),
            2 => Self::Routed { ticket: wire.tag, outcome: wire.outcome()? },
            3 => Self::Done { ticket: wire.tag, status: listed(&Status::ALL, wire.code)? },
            4 => Self::Delays(wire.words.map(|word| {
                let [of_flushes, of_others]: [u32; 2] = transmute!(word);
                Delay { of_flushes, of_others }
            })),
            _ => return Err(BAD),
        })
    }
}

impl ToRouter {
    pub fn encode(&self) -> Entry {
        let wire = match *self {
            Self::Answer { tag, status } => Wire::new(16, status as u8, tag),
            Self::Route { tag, route } => {
                Wire { offset: route.resume.unwrap_or(0).into(), ..Wire::new(17, 0, tag) }
                    .with_legs(route.legs)
                    .with_flag(0, route.as_zeros)
                    .with_flag(1, route.resume.is_some())
            }
            Self::Lease { extent, writes, legs } => {
                Wire::new(18, 0, 0).with_extent(extent).with_legs(legs).with_flag(0, writes)
            }
            Self::Revoke { ticket, extent, writes_only } => {
                Wire::new(19, 0, ticket).with_extent(extent).with_flag(0, writes_only)
            }
            Self::Own(own) => Wire { len: own.len, ..Wire::new(20, own.op as u8, own.ticket) }
                .with_legs(Legs::from_iter([own.leg]))
                .with_buffer(own.buffer),
            Self::Room => Wire::new(21, 0, 0),
            Self::Feedback { tag, words } => Wire { words, ..Wire::new(22, 0, tag) },
            Self::Drain { ticket, extent } => Wire::new(23, 0, ticket).with_extent(extent),
            Self::Supply { ticket, tag, at, len, buffer } => {
                let words = [ticket.into(), 0, 0, 0];
                Wire { offset: at, len, words, ..Wire::new(24, 0, tag) }.with_buffer(buffer)
            }
            Self::Hole { tag, at, len } => Wire { offset: at, len, ..Wire::new(25, 0, tag) },
            Self::Abandon { child, routed_too } => Wire::new(26, child, 0).with_flag(0, routed_too),
        };
        transmute!(wire)
    }

    pub fn decode(entry: Entry) -> Result<Self, Fault> {
        let wire: Wire = transmute!(entry);
        let (tag, extent) = (wire.tag, wire.extent());
        Ok(match wire.kind {
            16 => Self::Answer { tag, status: listed(&Status::ALL, wire.code)? },
            17 => {
                let ticket = wire.offset.try_into().map_err(|_| BAD)?;
                let resume = wire.flag(1).then_some(ticket);
                let route = Route { legs: wire.legs()?, as_zeros: wire.flag(0), resume };
                Self::Route { tag, route }
            }
            18 => Self::Lease { extent, writes: wire.flag(0), legs: wire.legs()? },
            19 => Self::Revoke { ticket: tag, extent, writes_only: wire.flag(0) },
            20 => Self::Own(Own {
                ticket: tag,
                op: listed(&Op::ALL, wire.code)?,
                leg: wire.legs()?.iter().next().ok_or(BAD)?,
                len: wire.len,
                buffer: wire.buffer()?,
            }),
            21 => Self::Room,
            22 => Self::Feedback { tag, words: wire.words },
            23 => Self::Drain { ticket: tag, extent },
            24 => Self::Supply {
                ticket: wire.words[0].try_into().map_err(|_| BAD)?,
                tag,
                at: wire.offset,
                len: wire.len,
                buffer: wire.buffer()?,
            },
            25 => Self::Hole { tag, at: wire.offset, len: wire.len },
            26 => Self::Abandon { child: wire.code, routed_too: wire.flag(0) },
            _ => return Err(BAD),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_positions_in_the_lists() {
        assert!(Op::ALL.iter().zip(0..).all(|(op, code)| *op as u8 == code));
        assert!(Status::ALL.iter().zip(0..).all(|(status, code)| *status as u8 == code));
    }

    #[test]
    fn route_of_over_four_legs_is_malformed() {
        let route = |count| ToRouter::decode(transmute!(Wire { count, ..Wire::new(17, 0, 0) }));
        assert!(route(4).is_ok() && route(5) == Err(BAD));
    }
}
