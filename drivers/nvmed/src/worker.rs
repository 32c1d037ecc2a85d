//! One I/O queue's thread: it takes commands off its rings, and puts their statuses back.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use vblk_nvmed_core::{Request, Run, Volume};
use vblk_os::{Doorbell, Interest, Pace, Pacer, Poller, Words, shm};
use vblk_ring::{Awaited, Channel, Entry, Fault, Segment, Side, Status, ToDriver, ToRouter};

use crate::hardware::{Hardware, Queue};
use crate::regions::{Regions, View};
use crate::table::{self, Table};

/// How many entries one ring may bring in a turn. The doorbell is rung once for them all.
const BATCH: usize = 64;
const INTERRUPT: u64 = 0;
const BELL: u64 = 1;

/// The handles of one ring.
pub struct Port {
    pub number: usize,
    pub bell: OwnedFd,
    pub router: Doorbell,
    pub ring: OwnedFd,
}

pub struct Work {
    pub hardware: &'static Hardware,
    pub wake: &'static OwnedFd,
    pub queue: Queue,
    /// More than one if the drive has fewer queues than there are rings.
    pub ports: Vec<Port>,
    /// By export.
    pub volumes: &'static Table<Volume>,
    pub regions: &'static Regions,
}

struct Ring {
    port: Port,
    channel: Channel<Words>,
    /// Answers that the ring had no room for.
    backlog: VecDeque<Entry>,
    /// The data of the command that is arriving.
    runs: Vec<Run>,
}

impl Ring {
    fn answer(&mut self, tag: u32, status: Status) {
        let entry = ToRouter::Answer { tag, status }.encode();
        if !(self.backlog.is_empty() && self.channel.push(&entry)) {
            self.backlog.push_back(entry);
        }
    }

    fn add(&mut self, segment: Segment, regions: &mut View) -> Result<(), Fault> {
        let map = regions.get(self.port.number, segment.region);
        let runs = map.and_then(|map| map.runs(segment.offset, segment.len.into()));
        let runs = runs.ok_or(Fault("the router named memory that is not mapped"))?;
        self.runs.extend(runs.map(|(address, len)| Run { address, len }));
        Ok(())
    }

    /// Passes a batch of commands to the queue. Returns whether there were any.
    fn take(
        &mut self,
        position: u64,
        queue: &mut Queue,
        volumes: &mut table::View<Volume>,
        regions: &mut View,
    ) -> Result<bool, Fault> {
        for taken in 0..BATCH {
            let entry = if queue.has_room() { self.channel.pop()? } else { None };
            let (tag, op, extent, last) = match entry.map(ToDriver::decode).transpose()? {
                None => return Ok(taken > 0),
                Some(ToDriver::Command { tag, op, extent, last }) => (tag, op, extent, last),
                Some(ToDriver::Segment(segment)) => {
                    self.add(segment, regions)?;
                    continue;
                }
            };
            if last.len != 0 {
                self.add(last, regions)?;
            }
            let runs = self.runs.drain(..);
            let status = match volumes.get(usize::from(extent.export)) {
                Some(volume) => {
                    let (tag, offset) = (position << 32 | u64::from(tag), extent.offset);
                    queue.submit(Request { tag, op, volume, offset, len: extent.len }, runs)
                }
                None => {
                    drop(runs);
                    Some(Status::Invalid)
                }
            };
            if let Some(status) = status {
                self.answer(tag, status);
            }
        }
        Ok(true)
    }

    fn publish(&mut self) {
        while self.backlog.front().is_some_and(|entry| self.channel.push(entry)) {
            self.backlog.pop_front();
        }
        self.channel.echo();
        if self.channel.publish() {
            self.port.router.ring();
        }
    }
}

pub fn run(work: Work, poller: Poller) -> anyhow::Result<()> {
    let Work { hardware, wake, mut queue, ports, volumes, regions } = work;
    poller.add(hardware.vectors.handle(queue.vector()), INTERRUPT, Interest::Edge)?;
    poller.add(wake, BELL, Interest::Bell)?;
    let mut rings = Vec::new();
    for port in ports {
        poller.add(&port.bell, BELL, Interest::Bell)?;
        let channel = Channel::new(shm::map(&port.ring)?.into_words(), Side::Function)?;
        rings.push(Ring { port, channel, backlog: VecDeque::new(), runs: Vec::new() });
    }
    let (mut regions, mut ready) = (regions.view(), Vec::new());
    let mut pacer = Pacer::awaiting(Awaited::Answer);
    let mut volumes = volumes.view();
    for turn in 0usize.. {
        let (now, mut worked) = (pacer.begin(), false);
        // The rings take turns at being first, for when the queue is short of room.
        for position in (0..rings.len()).cycle().skip(turn % rings.len()).take(rings.len()) {
            worked |=
                rings[position].take(position as u64, &mut queue, &mut volumes, &mut regions)?;
        }
        worked |= queue.turn(now, |tag, status| {
            let [position, tag] =
                [tag >> 32, tag & 0xffff_ffff].map(|it| it.try_into().unwrap_or(0));
            rings[position as usize].answer(tag, status);
        });
        rings.iter_mut().for_each(Ring::publish);
        if pacer.end(worked) != Pace::Sleep {
            continue;
        }
        // A full queue takes nothing more, so it is the drive that has to wake us.
        let takes = queue.has_room();
        let quiet = |ring: &mut Ring| ring.channel.prepare_to_wait(takes, !ring.backlog.is_empty());
        if queue.prepare_to_sleep() && rings.iter_mut().all(quiet) {
            let timeout: Option<Duration> = queue.deadline().map(|due| due.saturating_sub(now));
            poller.wait(&mut ready, timeout)?;
        }
        rings.iter_mut().for_each(|ring| ring.channel.awake());
    }
    Ok(())
}
