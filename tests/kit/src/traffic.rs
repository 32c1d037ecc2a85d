//! The load that benchmarks put on vhost-user disks, from one thread.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use blkio::{Blkioq, Completion, ReqFlags};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{DEADLINE, KIB, Vhost};

const MAX_DEPTH: usize = 128;
/// Both vblk's and qcow2's, by default.
const CLUSTER: usize = 64 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    Read,
    Write,
    /// Half of each.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Random,
    Sequential,
    /// One request to each cluster, in a scattered order, and no more.
    EachClusterOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub len: usize,
    pub mix: Mix,
    pub order: Order,
    /// On each queue.
    pub depth: usize,
    /// Of each client.
    pub queues: usize,
    /// Requests a second, at depth 1. Only then are latencies taken.
    pub rate: Option<u32>,
    /// Each write is followed by a flush, and the two count as one request.
    pub flushes: bool,
    /// The client never sleeps.
    pub polls: bool,
}

pub struct Sample {
    pub requests: u32,
    pub time: Duration,
    /// Lowest first.
    pub latencies: Vec<Duration>,
}

impl Sample {
    pub fn iops(&self) -> f64 {
        f64::from(self.requests) / self.time.as_secs_f64()
    }

    /// In microseconds.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        Some(self.latencies.get(self.latencies.len() * percent / 100)?.as_secs_f64() * 1e6)
    }
}

/// A queue, with buffers of its own.
pub(crate) struct Lane<'a> {
    pub queue: &'a mut Blkioq,
    pub memory: &'a mut [u8],
    pub disk_size: usize,
}

impl Cell {
    /// `[LEN-]MIX-DEPTH[xQUEUES][@RATE]`, as in `read-1`, `128k-write-8` or `512-mixed-32x4`.
    /// The length is 4k unless given. From 16k on, requests are sequential. The mix `durable` is
    /// writes that are each followed by a flush.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse = || {
            let (text, rate) = text.split_once('@').map_or((text, None), |it| (it.0, Some(it.1)));
            let (text, depth) = text.rsplit_once('-')?;
            let (len, mix) = text.split_once('-').unwrap_or(("4k", text));
            let (depth, queues) = depth.split_once('x').unwrap_or((depth, "1"));
            let (len, unit) = len.strip_suffix('k').map_or((len, 1), |len| (len, KIB));
            let len = usize::from(len.parse::<u16>().ok()?) * unit;
            let flushes = mix == "durable";
            let mix = if flushes { "write" } else { mix };
            let cell = Self {
                len,
                mix: [Mix::Read, Mix::Write, Mix::Mixed].into_iter().find(|it| it.name() == mix)?,
                order: if len < 16 * KIB { Order::Random } else { Order::Sequential },
                depth: depth.parse().ok().filter(|it| (1..=MAX_DEPTH).contains(it))?,
                queues: queues.parse().ok().filter(|it| (1..=Vhost::QUEUES).contains(it))?,
                rate: rate
                    .map(str::parse::<std::num::NonZero<u32>>)
                    .transpose()
                    .ok()?
                    .map(u32::from),
                flushes,
                polls: false,
            };
            let fits = len.is_power_of_two()
                && (512..=Vhost::SLOT_LEN).contains(&len)
                && len * cell.depth * cell.queues <= Vhost::SLOTS / 2 * Vhost::SLOT_LEN;
            (fits && (rate.is_none() || cell.depth * cell.queues == 1)).then_some(cell)
        };
        parse().ok_or(
            "expected a load such as read-1, 128k-write-8, 512-mixed-32x4 or read-1@10000".into(),
        )
    }

    /// Requests a second, after a warm-up that lets caches fill and polling adapt.
    pub fn measure(self, client: &mut Vhost, seconds: f64) -> f64 {
        self.run([&mut *client], 0.2);
        self.run([client], seconds).iops()
    }

    pub fn run<'a>(self, clients: impl IntoIterator<Item = &'a mut Vhost>, seconds: f64) -> Sample {
        let lanes = clients.into_iter().flat_map(|client| client.lanes(self.queues));
        let mut streams: Vec<_> = lanes.map(|lane| Stream::new(self, lane)).collect();
        let (start, time) = (Instant::now(), Duration::from_secs_f64(seconds));
        let (mut requests, mut latencies) = (0, Vec::new());
        if let (Some(rate), [stream]) = (self.rate, &mut streams[..]) {
            rustix::thread::set_current_timer_slack(std::num::NonZero::new(1)).unwrap();
            while start.elapsed() < time {
                while let Some(wait) =
                    (Duration::from_secs(requests.into()) / rate).checked_sub(start.elapsed())
                {
                    if !self.polls {
                        std::thread::sleep(wait);
                    }
                }
                let sent = Instant::now();
                stream.submit(0);
                while stream.in_flight > 0 {
                    requests += stream.reap(!self.polls, false);
                }
                latencies.push(sent.elapsed());
            }
        } else {
            for stream in &mut streams {
                (0..self.depth).for_each(|slot| stream.submit(slot));
            }
            let sleeps_itself = streams.len() == 1 && !self.polls;
            while streams.iter().any(|it| it.in_flight > 0) {
                assert!(start.elapsed() < time + DEADLINE / 6, "requests are stuck");
                let go_on = start.elapsed() < time;
                let mut done = streams.iter_mut().map(|it| it.reap(sleeps_itself, go_on)).sum();
                if done == 0 && streams.len() > 1 && !self.polls {
                    done = sleep_on_all(&mut streams, go_on);
                }
                requests += done;
            }
        }
        let time = start.elapsed();
        latencies.sort();
        Sample { requests, time, latencies }
    }
}

impl Mix {
    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Mixed => "mixed",
        }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = if self.len < KIB {
            format!("{} B", self.len)
        } else {
            format!("{} KiB", self.len / KIB)
        };
        let durable = if self.flushes { "durable " } else { "" };
        write!(f, "{len} {durable}{}, ", self.mix.name())?;
        match (self.rate, self.queues) {
            (Some(rate), _) => write!(f, "{rate} a second"),
            (_, 1) => write!(f, "depth {}", self.depth),
            (_, queues) => write!(f, "{queues} queues of {}", self.depth),
        }
    }
}

/// Returns how many requests had finished before it could sleep.
fn sleep_on_all(streams: &mut [Stream], go_on: bool) -> u32 {
    streams.iter_mut().for_each(|it| it.lane.queue.set_completion_fd_enabled(true));
    let done = streams.iter_mut().map(|it| it.reap(false, go_on)).sum();
    if done == 0 {
        let bells = streams.iter().map(|it| it.lane.queue.get_completion_fd().unwrap());
        // SAFETY: the queues, which own the handles, outlive this function.
        let bells = bells.map(|bell| unsafe { BorrowedFd::borrow_raw(bell) });
        let mut bells: Vec<_> =
            bells.map(|bell| PollFd::from_borrowed_fd(bell, PollFlags::IN)).collect();
        poll(&mut bells, Some(&DEADLINE.try_into().unwrap())).unwrap();
        for bell in bells.iter().filter(|bell| !bell.revents().is_empty()) {
            rustix::io::read(bell, &mut [0; 8]).unwrap();
        }
    }
    streams.iter_mut().for_each(|it| it.lane.queue.set_completion_fd_enabled(false));
    done
}

struct Stream<'a> {
    cell: Cell,
    lane: Lane<'a>,
    rng: fastrand::Rng,
    /// An odd number of pages, or the buffers would compete for the same cache sets.
    stride: usize,
    first: usize,
    sent: usize,
    in_flight: usize,
    owes_flush: [bool; MAX_DEPTH],
}

impl<'a> Stream<'a> {
    fn new(cell: Cell, lane: Lane<'a>) -> Self {
        let (mut rng, stride) = (fastrand::Rng::new(), (cell.len.div_ceil(4096) | 1) * 4096);
        // Random data, so that neither side can take a short cut for zeros.
        rng.fill(&mut lane.memory[..stride * cell.depth]);
        let first = rng.usize(..lane.disk_size / cell.len);
        Self { cell, lane, rng, stride, first, sent: 0, in_flight: 0, owes_flush: [false; _] }
    }

    fn submit(&mut self, slot: usize) {
        let (Cell { len, mix, .. }, size) = (self.cell, self.lane.disk_size);
        let offset = match self.cell.order {
            Order::Random => self.rng.usize(..size / len) * len,
            Order::Sequential => (self.first + self.sent) % (size / len) * len,
            Order::EachClusterOnce if self.sent == size / CLUSTER => return,
            Order::EachClusterOnce => {
                // The factor is a prime, and larger than the number of clusters.
                let cluster = self.sent * 2_654_435_761 % (size / CLUSTER);
                cluster * CLUSTER + self.rng.usize(..CLUSTER / len) * len
            }
        } as u64;
        let buffer = self.lane.memory.as_mut_ptr().wrapping_add(slot * self.stride);
        if mix == Mix::Read || (mix == Mix::Mixed && self.rng.bool()) {
            self.lane.queue.read(offset, buffer, len, slot, ReqFlags::empty());
        } else {
            self.lane.queue.write(offset, buffer, len, slot, ReqFlags::empty());
            self.owes_flush[slot] = self.cell.flushes;
        }
        self.sent += 1;
        self.in_flight += 1;
    }

    /// Sends what is queued, and returns how many requests have finished.
    fn reap(&mut self, sleep: bool, go_on: bool) -> u32 {
        let mut entries = [const { MaybeUninit::<Completion>::uninit() }; MAX_DEPTH];
        let count =
            self.lane.queue.do_io(&mut entries, sleep.into(), Some(&mut { DEADLINE }), None);
        let mut done = 0;
        for entry in &entries[..count.expect("no request completed")] {
            // SAFETY: `do_io` has filled in as many entries as it returned.
            let Completion { user_data: slot, ret, .. } = *unsafe { entry.assume_init_ref() };
            assert_eq!(ret, 0, "a request failed");
            if std::mem::take(&mut self.owes_flush[slot]) {
                self.lane.queue.flush(slot, ReqFlags::empty());
                continue;
            }
            self.in_flight -= 1;
            done += 1;
            if go_on {
                self.submit(slot);
            }
        }
        done
    }
}
