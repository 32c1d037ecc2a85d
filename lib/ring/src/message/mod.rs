//! What the router and a function say to each other.

pub(crate) mod wire;

use core::fmt;

/// The most children that one route can name.
pub const MAX_LEGS: usize = 4;
/// The most requests and revokes of its own that a function may have unanswered.
pub const MAX_OWN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Write,
    /// Makes every completed write durable. Has no range.
    Flush,
    /// The range may read as anything that was ever written to it, or as zeros, afterwards.
    Discard,
    /// Writes zeros, and keeps the space.
    Zero,
    /// Writes zeros, and may give the space back.
    Unmap,
    /// Lists the ranges that read as zeros. Routed like a read.
    Holes,
    /// Succeeds if the range provably holds nobody's data. Routed like a read.
    IsBlank,
    /// Succeeds if the range provably reads as zeros. Routed like a read.
    IsZero,
}

impl Op {
    pub(crate) const ALL: [Self; 9] = [
        Self::Read,
        Self::Write,
        Self::Flush,
        Self::Discard,
        Self::Zero,
        Self::Unmap,
        Self::Holes,
        Self::IsBlank,
        Self::IsZero,
    ];

    /// Whether it changes what is stored.
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Discard | Self::Zero | Self::Unmap)
    }

    /// Whether it comes with a buffer.
    pub fn has_data(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }

    /// Whether it only asks about a range, so that its failure is an answer and no fault.
    pub fn is_query(self) -> bool {
        matches!(self, Self::Holes | Self::IsBlank | Self::IsZero)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Ok,
    Io,
    NoSpace,
    /// Out of range or misaligned.
    Invalid,
    ReadOnly,
    /// The answer "no" to [`Op::IsBlank`] or [`Op::IsZero`].
    HasData,
    /// Out of space, and meant to be waited out. The router holds the client's request, above
    /// every function and buffer, and tries it again after [`ToRouter::Room`] and by a timer.
    Full,
}

impl Status {
    const ALL: [Self; 7] = [
        Self::Ok,
        Self::Io,
        Self::NoSpace,
        Self::Invalid,
        Self::ReadOnly,
        Self::HasData,
        Self::Full,
    ];

    pub fn result(self) -> Result<(), Self> {
        if self == Self::Ok { Ok(()) } else { Err(self) }
    }

    pub fn is_out_of_space(self) -> bool {
        matches!(self, Self::NoSpace | Self::Full)
    }

    /// The first of two statuses that is not `Ok`.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        if self == Self::Ok { other } else { self }
    }
}

impl From<Result<(), Status>> for Status {
    fn from(result: Result<(), Status>) -> Self {
        result.err().unwrap_or_default()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ok => "no error",
            Self::Io => "I/O error",
            Self::NoSpace | Self::Full => "out of space",
            Self::Invalid => "out of range or misaligned",
            Self::ReadOnly => "read-only",
            Self::HasData => "holds data",
        })
    }
}

impl core::error::Error for Status {}

/// A range of bytes in one of a node's exports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub export: u16,
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.len)
    }

    /// The whole units that it touches.
    #[inline]
    #[must_use]
    pub fn rounded_to(self, unit: u64) -> Self {
        let offset = self.offset - self.offset % unit;
        Self { offset, len: self.end().next_multiple_of(unit) - offset, ..self }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.export == other.export && self.offset < other.end() && other.offset < self.end()
    }
}

/// A child, by its position in `on`, and where in it the routed range starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leg {
    pub child: u8,
    pub offset: u64,
}

/// Up to [`MAX_LEGS`] legs. With none, a read returns zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Legs {
    // Two arrays, not one of `Leg`, so that a lease takes 40 bytes and not 72.
    offsets: [u64; MAX_LEGS],
    children: [u8; MAX_LEGS],
    count: u8,
}

impl Legs {
    pub fn one(child: u8, offset: u64) -> Self {
        Self::from_iter([Leg { child, offset }])
    }

    pub fn len(&self) -> usize {
        self.count.into()
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = Leg> + '_ {
        let legs = self.children.iter().zip(self.offsets).take(self.len());
        legs.map(|(&child, offset)| Leg { child, offset })
    }

    /// Panics if there are [`MAX_LEGS`] already.
    #[inline]
    pub fn push(&mut self, leg: Leg) {
        let index = self.len();
        (self.children[index], self.offsets[index]) = (leg.child, leg.offset);
        self.count += 1;
    }

    /// The same legs with `by` added to each offset, wrapping.
    #[must_use]
    pub fn shifted(mut self, by: u64) -> Self {
        for offset in self.offsets.iter_mut().take(self.count.into()) {
            *offset = offset.wrapping_add(by);
        }
        self
    }
}

impl FromIterator<Leg> for Legs {
    /// Panics if there are more than [`MAX_LEGS`].
    fn from_iter<I: IntoIterator<Item = Leg>>(iter: I) -> Self {
        let mut legs = Self::default();
        iter.into_iter().for_each(|leg| legs.push(leg));
        legs
    }
}

/// How each leg of a route ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    children: [u8; MAX_LEGS],
    statuses: [Status; MAX_LEGS],
    count: u8,
}

impl Outcome {
    pub fn new(legs: &Legs) -> Self {
        Self { children: legs.children, count: legs.count, ..Self::default() }
    }

    /// Records the status of the leg at this position in the route.
    pub fn set(&mut self, leg: usize, status: Status) {
        self.statuses[leg] = status;
    }

    /// Each child with its status.
    pub fn iter(&self) -> impl Iterator<Item = (u8, Status)> + '_ {
        let legs = self.children.into_iter().zip(self.statuses);
        legs.take(self.count.into())
    }

    /// For a mirror's request whose data the router could not verify. No leg need be at fault, and
    /// nothing has been written.
    pub fn unverified(legs: &Legs) -> Self {
        // Only a query has this status otherwise.
        Self { statuses: [Status::HasData; MAX_LEGS], ..Self::new(legs) }
    }

    pub fn is_unverified(&self) -> bool {
        self.statuses[0] == Status::HasData
    }

    /// The first error, if any.
    pub fn status(&self) -> Status {
        self.statuses.into_iter().fold(Status::Ok, Status::and)
    }
}

/// A request that the router could not finish without the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub tag: u32,
    pub op: Op,
    pub extent: Extent,
    /// For a function that changes data: the request's offset in both of its pools.
    pub buffer: u32,
    /// Set if the request has been below: a leg failed, or a read is to be decoded.
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub legs: Legs,
    /// Send a discard on as [`Op::Unmap`], so that its result is the same on every leg.
    pub as_zeros: bool,
    /// Send [`ToFunction::Routed`] with this ticket when the legs finish, and await an answer.
    pub resume: Option<u32>,
}

/// A request of the function's own to one of its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Own {
    pub ticket: u32,
    pub op: Op,
    pub leg: Leg,
    pub len: u64,
    /// The data's offset in the function's own pool. For a flush it is zero, or else the offset in
    /// the child at which the part that must become durable ends.
    pub buffer: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToFunction {
    Call(Call),
    Routed {
        ticket: u32,
        outcome: Outcome,
    },
    /// An own request or a revoke has finished.
    Done {
        ticket: u32,
        status: Status,
    },
    /// For a mirror, at each tick of the watchdog at which some leg is late. By child.
    Delays([Delay; MAX_LEGS]),
}

/// How many ticks of the watchdog a child's oldest requests have seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delay {
    pub of_flushes: u32,
    pub of_others: u32,
}

impl Delay {
    /// A request that has seen this many ticks has waited for all the time between two.
    pub const LATE: u32 = 2;

    pub fn longest(&self) -> u32 {
        self.of_flushes.max(self.of_others)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToRouter {
    Answer {
        tag: u32,
        status: Status,
    },
    Route {
        tag: u32,
        route: Route,
    },
    /// Sends the extent's writes, or else its reads, to these legs from now on.
    Lease {
        extent: Extent,
        writes: bool,
        legs: Legs,
    },
    /// Drops the extent's leases, and finishes when all that was routed there has.
    Revoke {
        ticket: u32,
        extent: Extent,
        writes_only: bool,
    },
    /// Finishes when the writes that were routed to the extent have. Its leases stay.
    Drain {
        ticket: u32,
        extent: Extent,
    },
    Own(Own),
    /// Gives a called read `len` of its bytes, from `at` on, out of the function's own pool.
    Supply {
        ticket: u32,
        tag: u32,
        at: u64,
        len: u64,
        buffer: u32,
    },
    /// A called [`Op::Holes`] has a hole, this far into it.
    Hole {
        tag: u32,
        at: u64,
        len: u64,
    },
    /// Fails the function's own requests that a child has not answered, and also the routed writes
    /// and flushes if `routed_too`. The child gets no more until it has ended those.
    Abandon {
        child: u8,
        routed_too: bool,
    },
    /// What was answered with [`Status::Full`] may fit now.
    Room,
    /// For the classifier that sent this call, if it waits for it. The call still needs an answer.
    Feedback {
        tag: u32,
        words: [u64; 4],
    },
}
