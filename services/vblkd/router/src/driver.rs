//! The router's side of a driver: a node without children, whose process moves the data.
//!
//! A request that has been sent is answered only by the driver, or by [`Router::fail`]. When the
//! driver dies its requests wait, and keep their buffers, because its device may still use them.
//! So the device must have been stopped before `serve` or `fail`.
//!
//! Data goes through the driver's own pool, unless it lies in memory that may be lent. The first
//! request that brings such memory has it lent to this driver, and later ones use it in place. So
//! a driver knows only the memory that requests to it come from.

use std::collections::VecDeque;

use vblk_os::{Lendable, Slice, Words};
use vblk_ring::{
    Channel, Entry, Fault, MAX_REGIONS, Op, Segment, Side, Status, ToDriver, ToRouter,
};

use crate::data::Lists;
use crate::flow::{Request, Stage};
use crate::node::{Node, State};
use crate::pool::{LARGEST_BUFFER, Pool};
use crate::watchdog::Watch;
use crate::{Files, Id, Router};

/// A multiple of every block size. A driver may make a command of each piece of scattered data.
const PIECE_BYTES: usize = 4096;
/// What DMA engines need.
const ALIGNMENT: usize = 4;
const BATCH: usize = 64;
/// The most entries that one request takes.
const MAX_ENTRIES: u64 = LARGEST_BUFFER / PIECE_BYTES as u64;

/// News about a region, for the owner to pass on to the driver.
pub struct Loan {
    pub node: usize,
    pub region: u32,
    /// What to map, which [`Router::lent`] answers; or `None` to unmap it.
    pub memory: Option<Lendable>,
}

struct Region {
    memory: Lendable,
    /// Whether the driver has it mapped, once it has said.
    mapped: Option<bool>,
}

pub(crate) struct Driver {
    pub channel: Channel<Words>,
    /// What the ring had no room for.
    pub backlog: VecDeque<Entry>,
    /// From region 1 on.
    regions: Vec<Option<Region>>,
}

impl Driver {
    fn send(&mut self, message: ToDriver) {
        let entry = message.encode();
        if !(self.backlog.is_empty() && self.channel.push(&entry)) {
            self.backlog.push_back(entry);
        }
    }

    pub fn publish(&mut self) -> bool {
        while self.backlog.front().is_some_and(|entry| self.channel.push(entry)) {
            self.backlog.pop_front();
        }
        self.channel.publish()
    }

    fn find(&self, slice: &Slice) -> Option<(Segment, &Region)> {
        self.regions.iter().zip(1..).find_map(|(known, region)| {
            let known = known.as_ref()?;
            let (offset, len) = (known.memory.offset_of(slice)?, slice.len().try_into().ok()?);
            Some((Segment { region, len, offset }, known))
        })
    }

    /// Whether the driver can use the request's buffers as they are.
    pub fn suits(&self, lists: &Lists, request: &Request) -> bool {
        lists.slices(&request.data, request.extent.len).all(|slice| {
            (slice.len() % PIECE_BYTES == 0 || slice.len() as u64 == request.extent.len)
                && slice.as_ptr().addr() % ALIGNMENT == 0
                && self.find(&slice).is_some_and(|(_, region)| region.mapped == Some(true))
        })
    }

    /// Makes a region of the memory that `slice` lies in, if that is new and may be lent.
    fn offer(&mut self, slice: &Slice) -> Option<(u32, Lendable)> {
        let memory = slice.lendable().filter(|_| self.find(slice).is_none())?;
        if self.regions.len() < MAX_REGIONS - 1 && self.regions.iter().all(Option::is_some) {
            self.regions.push(None);
        }
        let (free, number) = self.regions.iter_mut().zip(1..).find(|(it, _)| it.is_none())?;
        *free = Some(Region { memory: memory.clone(), mapped: None });
        Some((number, memory))
    }
}

impl<F: Files> Router<F> {
    /// Gives a starting driver its ring, and [`crate::POOL_BYTES`] as region 0. Requests wait
    /// until [`Self::serve`]. `echoes` says that it answers pings, however slow its device is.
    pub fn attach_driver(
        &mut self,
        index: usize,
        ring: Slice,
        pool: Slice,
        echoes: bool,
    ) -> Result<(), Fault> {
        let channel = Channel::new(ring.into_words(), Side::Router)?;
        let node = self.define(index);
        assert!(node.driver.is_none(), "its predecessor is detached");
        *node = Node {
            state: State::Paused,
            parked: std::mem::take(&mut node.parked),
            driver: Some(Driver { channel, backlog: VecDeque::new(), regions: Vec::new() }),
            pool: Pool::new(),
            lower: Some(pool),
            calls: node.calls,
            is_shared: true,
            watch: Watch::new(echoes),
            ..Node::default()
        };
        self.attached.push(index);
        Ok(())
    }

    /// Takes the driver's answer to a [`Loan`].
    pub fn lent(&mut self, index: usize, region: u32, mapped: bool) {
        let regions = self.define(index).driver.iter_mut().flat_map(|it| &mut it.regions);
        for (known, _) in regions.zip(1..).filter(|(_, number)| *number == region) {
            known.iter_mut().for_each(|known| _ = known.mapped.get_or_insert(mapped));
        }
    }

    pub(crate) fn send_to_driver(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        let (op, extent, index) = (request.op, request.extent, request.node);
        let node = &mut self.nodes[index];
        if op.is_query() {
            // Nothing is known of what a drive holds.
            return self.end(id, if op == Op::Holes { Status::Ok } else { Status::HasData });
        }
        let bounce = request.buffer_in(&node.lower).zip(request.buffer);
        let Some(driver) = &mut node.driver else { return };
        let mut last = Segment::default();
        for slice in self.lists.slices(&request.data, extent.len) {
            if bounce.is_some() {
                let offered = driver.offer(&slice);
                self.loans.extend(offered.map(|(region, it)| Loan {
                    node: index,
                    region,
                    memory: Some(it),
                }));
                continue;
            }
            let (next, _) = driver.find(&slice).expect("the request suits the driver");
            if last.len != 0 {
                driver.send(ToDriver::Segment(last));
            }
            last = next;
        }
        if let Some((slice, buffer)) = bounce {
            if op == Op::Write {
                self.lists.gather(&request.data, &slice);
            }
            let len = slice.len().try_into().expect("a buffer of a pool");
            last = Segment { region: 0, len, offset: buffer.offset.into() };
        }
        driver.send(ToDriver::Command { tag: id, op, extent, last });
        request.stage = Stage::Called { error: false };
        node.calls += 1;
        self.note_call(id);
    }

    pub(crate) fn poll_driver(&mut self, index: usize) -> Result<bool, Fault> {
        let Some(driver) = &mut self.nodes[index].driver else { return Ok(false) };
        if driver.backlog.len() as u64 > self.requests.len() as u64 * MAX_ENTRIES {
            return Err(Fault("it answers commands that it has not read"));
        }
        for taken in 0..BATCH {
            let node = &mut self.nodes[index];
            let Some(entry) = node.driver.as_mut().expect("it is attached").channel.pop()? else {
                return Ok(taken > 0);
            };
            let ToRouter::Answer { tag, status } = ToRouter::decode(entry)? else {
                return Err(Fault("it said what only a function may"));
            };
            self.take_back(index, tag)?;
            let request = &self.requests[tag as usize];
            if (request.op, status) == (Op::Read, Status::Ok)
                && let Some(bounce) = request.buffer_in(&self.nodes[index].lower)
            {
                self.lists.scatter(&request.data, &bounce);
            }
            if status.is_out_of_space() {
                self.note_full(index);
            }
            self.end(tag, if status.is_out_of_space() { Status::Full } else { status });
            self.settle();
        }
        Ok(true)
    }

    /// Takes back the regions whose memory nothing here uses any more.
    pub(crate) fn recall_loans(&mut self, node: usize) {
        let regions = self.nodes[node].driver.iter_mut().flat_map(|it| &mut it.regions);
        for (known, region) in regions.zip(1..) {
            if known.take_if(|it| it.mapped.is_some() && it.memory.is_gone()).is_some() {
                self.loans.push(Loan { node, region, memory: None });
            }
        }
    }
}
