//! A driver's node: one without children, whose process moves the data.
//!
//! A request that has been sent is answered only by the driver, or by `Router::fail`. When the
//! driver dies its requests wait, and keep their buffers, because its device may still use them.
//! So the device must have been stopped before `serve` or `fail`.
//!
//! Data goes through the driver's own pool, unless it lies in memory that may be lent. The first
//! request that brings such memory has it lent to this driver, and later ones use it in place. So
//! a driver knows only the memory that requests to it come from.

use vblk_os::{Lendable, Slice};
use vblk_ring::{Extent, MAX_REGIONS, Op, Segment, ToDriver};

use super::parts::{Plan, Process};
use crate::buffers::{BufferPool, LARGEST_BUFFER};
use crate::data::Lists;
use crate::request::{Id, Request, Stage};
use crate::ring::ActiveRings;

/// A multiple of every block size. A driver may make a command of each piece of scattered data.
const PIECE_BYTES: usize = 4096;
/// What DMA engines need.
const ALIGNMENT: usize = 4;

/// News about a region, for the owner to pass on to the driver.
pub struct Loan {
    pub node: usize,
    pub region: u32,
    /// What to map, which [`crate::Router::lent`] answers; or `None` to unmap it.
    pub memory: Option<Lendable>,
}

struct Region {
    memory: Lendable,
    /// Whether the driver has it mapped, once it has said.
    mapped: Option<bool>,
}

pub(crate) struct Driver {
    pub process: Process,
    /// Region 0, for data that cannot be used in place.
    pub bounce: BufferPool,
    /// From region 1 on.
    regions: Vec<Option<Region>>,
}

impl Driver {
    /// The most entries of the ring that one request takes.
    #[expect(clippy::cast_possible_truncation, reason = "a buffer fits into memory")]
    pub const MAX_ENTRIES: usize = LARGEST_BUFFER as usize / PIECE_BYTES;

    pub fn new(pool: Slice) -> Self {
        Self { process: Process::default(), bounce: BufferPool::new(pool), regions: Vec::new() }
    }

    #[inline]
    pub fn plan(&self, request: &Request, extent: Extent, lists: &Lists) -> Plan {
        let mut plan = Plan::new(request.op, extent, request.op.has_data());
        plan.needs_buffer = !self.can_use_in_place(request, lists);
        plan.fit_to_call(request.op, extent.offset, self.process.boundary);
        plan
    }

    fn can_use_in_place(&self, request: &Request, lists: &Lists) -> bool {
        lists.slices(&request.data, request.extent.len).all(|slice| {
            (slice.len() % PIECE_BYTES == 0 || slice.len() as u64 == request.extent.len)
                && slice.as_ptr().addr() % ALIGNMENT == 0
                && self.find(&slice).is_some_and(|(_, region)| region.mapped == Some(true))
        })
    }

    fn find(&self, slice: &Slice) -> Option<(Segment, &Region)> {
        self.regions.iter().zip(1..).find_map(|(known, region)| {
            let known = known.as_ref()?;
            let offset = known.memory.offset_of(slice)?;
            Some((Segment { region, len: slice.len().try_into().ok()?, offset }, known))
        })
    }

    /// Makes a region of the memory that `slice` lies in, if that is new and may be lent.
    fn offer(&mut self, node: usize, slice: &Slice) -> Option<Loan> {
        let memory = slice.lendable().filter(|_| self.find(slice).is_none())?;
        if self.regions.len() < MAX_REGIONS - 1 && self.regions.iter().all(Option::is_some) {
            self.regions.push(None);
        }
        let (free, region) = self.regions.iter_mut().zip(1..).find(|(it, _)| it.is_none())?;
        *free = Some(Region { memory: memory.clone(), mapped: None });
        Some(Loan { node, region, memory: Some(memory) })
    }

    fn send(&mut self, message: ToDriver, active: &mut ActiveRings) {
        if let Some(ring) = &mut self.process.ring {
            ring.send(message.encode(), false, active);
        }
    }

    /// Passes a request to the process. Memory that it brings for the first time joins `loans`.
    pub fn command(
        &mut self,
        id: Id,
        request: &mut Request,
        lists: &Lists,
        loans: &mut Vec<Loan>,
        active: &mut ActiveRings,
    ) {
        let Request { op, extent, node, .. } = *request;
        let slices = lists.slices(&request.data, extent.len);
        let mut last = Segment::default();
        if let Some(buffer) = request.buffer
            && let Some(bounce) = self.bounce.bytes_of(request.buffer, extent.len)
        {
            loans.extend(slices.filter_map(|slice| self.offer(node, &slice)));
            if op == Op::Write {
                lists.gather(&request.data, &bounce);
            }
            let len = bounce.len().try_into().expect("a buffer of a pool");
            last = Segment { region: 0, len, offset: buffer.offset.into() };
        } else {
            for slice in slices {
                if last.len != 0 {
                    self.send(ToDriver::Segment(last), active);
                }
                last = self.find(&slice).expect("the plan found it usable in place").0;
            }
        }
        self.send(ToDriver::Command { tag: id, op, extent, last }, active);
        request.stage = Stage::Called { error: false };
        self.process.calls += 1;
    }

    /// Takes the driver's answer to a [`Loan`].
    pub fn note_mapped(&mut self, region: u32, mapped: bool) {
        let index = (region as usize).checked_sub(1);
        if let Some(Some(known)) = index.and_then(|index| self.regions.get_mut(index)) {
            known.mapped.get_or_insert(mapped);
        }
    }

    pub fn has_loans(&self) -> bool {
        self.regions.iter().any(Option::is_some)
    }

    /// Takes back the regions whose memory nothing here uses any more.
    pub fn recall_loans(&mut self, node: usize, loans: &mut Vec<Loan>) {
        for (known, region) in self.regions.iter_mut().zip(1..) {
            if known.take_if(|it| it.mapped.is_some() && it.memory.is_gone()).is_some() {
                loans.push(Loan { node, region, memory: None });
            }
        }
    }

    /// Forgets what the dead process had mapped. Returns the requests that wait for a buffer and
    /// must start over.
    pub fn forget_process(&mut self) -> Vec<Id> {
        self.regions.clear();
        self.bounce.take_waiting()
    }
}
