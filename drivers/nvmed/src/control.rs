//! The main thread: it takes the controller over, starts the workers, and then sees to resets,
//! events and the supervisor's orders.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use serde_json::Value;
use vblk_function::control::{DriverOrder, Making, Order, Report, Update, Updated};
use vblk_function::{Geometry, Health, Offer, Start};
use vblk_nvmed_core::{Error, Volume, Witness, memory_bytes};
use vblk_os::pci::Iommu;
use vblk_os::{Interest, Link, Poller, Slice};

use crate::hardware::{Controller, Hardware};
use crate::inventory;
use crate::regions::Regions;
use crate::table::Table;
use crate::volumes::Kept;
use crate::worker::{Port, Work};

const HEALTH_EVERY: Duration = Duration::from_secs(60);

const LINK: u64 = 0;
const REMOVAL: u64 = 1;
const INTERRUPT: u64 = 2;
const WAKE: u64 = 3;

/// What the process was given, and what it made before it was confined.
pub struct Parts {
    pub keep: Slice,
    pub memory: OwnedFd,
    pub iommu: Iommu,
    pub removal: OwnedFd,
    pub ports: Vec<Port>,
    pub pools: Vec<OwnedFd>,
    pub pool_bytes: u64,
    pub workers: Vec<Sender<Work>>,
    pub poller: Poller,
}

struct Daemon<'a> {
    link: &'a Link,
    controller: &'static Controller,
    regions: &'static Regions,
    parts: Parts,
    queues: usize,
    kept: Kept,
    /// By export.
    volumes: &'static Table<Volume>,
}

/// Serves the drive until it is told to stop, or the drive fails.
pub fn run(
    link: &Link,
    start: &Start,
    hardware: &'static Hardware,
    parts: Parts,
) -> anyhow::Result<Report> {
    let mut daemon = Daemon::open(link, start, hardware, parts)?;
    let result = daemon.serve(hardware);

    // The requests of a drive that has failed wait for this, and a mirror waits for them.
    let limit = result.as_ref().map_or(Duration::from_secs(1), |()| Duration::MAX);
    let shutdown = daemon.controller.shut_down(limit);
    result.map(|()| Report::Stopped(shutdown.map_err(|error| error.to_string())))
}

fn geometry(volume: &Volume, fresh: bool) -> Geometry {
    Geometry {
        size: volume.bytes(),
        block_size: 1 << volume.namespace.block_shift,
        granularity: 4096,
        read_only: volume.namespace.read_only,
        unmaps: volume.namespace.unmaps,
        fresh,
    }
}

impl<'a> Daemon<'a> {
    fn open(
        link: &'a Link,
        start: &Start,
        hardware: &'static Hardware,
        mut parts: Parts,
    ) -> anyhow::Result<Self> {
        let (kept, rings) = (Kept::load(&parts.keep)?, parts.ports.len());
        // First, or what a predecessor left in flight would lose its memory halfway.
        let stopped = vblk_nvmed_core::stop(hardware, hardware, || {
            if kept.as_ref().is_some_and(|kept| kept.drive.volatile_cache) {
                hardware.note_failure();
            }
        })?;
        Kept::load(&parts.keep)?;
        parts.iommu.clear()?;
        let len = memory_bytes(rings) as u64;
        let memory = parts.iommu.map(&parts.memory, 0, len)?;
        let whole = memory.runs(0, len).and_then(|mut runs| runs.next()).filter(|run| run.1 == len);
        hardware
            .address
            .store(whole.context("its queues are not contiguous")?.0, Ordering::Relaxed);
        let regions: &_ = Box::leak(Box::new(Regions::new(rings)));
        for (ring, pool) in parts.pools.drain(..).enumerate() {
            regions.replace(ring, 0, Some(parts.iommu.map(pool, 0, parts.pool_bytes)?));
        }

        let controller: &_ = Box::leak(Box::new(Controller::open(hardware, stopped, rings)?));
        let mut queues = controller.take_queues();
        let kept = match kept {
            Some(kept) => {
                let cycled = kept.power_cycles != controller.power_cycles();
                controller.drive().continues(&kept.drive, cycled)?;
                kept
            }
            None => {
                let mut found = Kept::find(controller, &mut queues, &start.exports)?;
                found.store(&parts.keep)?;
                found
            }
        };
        let volumes: Vec<_> = start.exports.iter().map(|name| kept.volume(name)).collect();
        volumes.iter().flatten().try_for_each(|volume| controller.claim(volume.namespace))?;

        let table: &_ = Box::leak(Box::new(Table::new()));
        for (export, volume) in volumes.iter().enumerate() {
            table.replace(export, volume.clone().ok());
        }

        let count = queues.len();
        let crews = parts.workers.drain(..).zip(&hardware.wake[1..]);
        for (index, (queue, (worker, (wake, _)))) in queues.into_iter().zip(crews).enumerate() {
            let ports = parts.ports.extract_if(.., |port| port.number % count == index).collect();
            let work = Work { hardware, wake, queue, ports, volumes: table, regions };
            worker.send(work).ok().context("a worker is gone")?;
        }
        let exports: Vec<_> = volumes
            .into_iter()
            .map(|it| it.map(|it| geometry(&it, start.making == Making::Always)))
            .collect();
        let (model, serial) = (&controller.drive().model, &controller.drive().serial);
        link.send(&Report::Identity(format!("the drive {model} {serial}")), &[])?;
        link.send(&Report::Ready(Offer::of_a_driver(exports)), &[])?;
        Ok(Self { link, controller, regions, parts, queues: count, kept, volumes: table })
    }

    fn serve(&mut self, hardware: &Hardware) -> anyhow::Result<()> {
        let poller = &self.parts.poller;
        poller.add(self.link, LINK, Interest::Level)?;
        poller.add(&self.parts.removal, REMOVAL, Interest::Bell)?;
        poller.add(hardware.vectors.handle(0), INTERRUPT, Interest::Edge)?;
        poller.add(&hardware.wake[0].0, WAKE, Interest::Bell)?;
        let (mut ready, mut reported, mut checked) = (Vec::new(), String::new(), Instant::now());
        loop {
            let more = self.controller.look_after()?;
            let warnings = self.controller.warnings().collect::<Vec<_>>().join("; ");
            if warnings != reported {
                let health = if warnings.is_empty() { Health::Ok } else { Health::Degraded };
                self.link.send(&Report::Health(health, warnings.clone()), &[])?;
                reported = warnings;
            }
            // The drive says when a warning begins, but not when it ends.
            let recheck = (!reported.is_empty()).then_some(HEALTH_EVERY);
            self.parts.poller.wait(&mut ready, more.then_some(Duration::ZERO).or(recheck))?;
            if recheck.is_some() && checked.elapsed() >= HEALTH_EVERY {
                (_, checked) = (self.controller.health(), Instant::now());
            }
            for event in &ready {
                match event.key {
                    REMOVAL => anyhow::bail!("the drive is being removed"),

                    LINK if !self.obey()? => return Ok(()),
                    _ => {}
                }
            }
        }
    }

    /// Returns false for the order to stop.
    fn obey(&mut self) -> anyhow::Result<bool> {
        let report = match self.link.receive()? {
            (DriverOrder::Order(Order::Stop), _) => return Ok(false),
            (
                DriverOrder::Order(Order::Remembered { .. })
                | DriverOrder::Dialed(_)
                | DriverOrder::HeaderAt(_),
                _,
            ) => return Ok(true),
            (DriverOrder::Order(Order::Update(update)), _) => Report::Updated(self.update(&update)),
            (DriverOrder::Order(Order::Command { id, method, .. }), _) => Report::Reply {
                id,
                result: self.answer(&method).map_err(|error| error.to_string()),
            },
            (DriverOrder::Region { ring, region, range }, handles) => {
                let mapped = range.zip(handles.first()).and_then(|((offset, len), memory)| {
                    let mapped = self.parts.iommu.map(memory, offset, len);
                    mapped.inspect_err(|why| log::warn!("data will be copied, as {why}")).ok()
                });
                let report = Report::Mapped { ring, region, mapped: mapped.is_some() };
                if let Some(old) = self.regions.replace(ring, region, mapped) {
                    self.parts.iommu.unmap(&old)?;
                }
                if range.is_none() {
                    return Ok(true);
                }
                report
            }
        };
        self.link.send(&report, &[])?;
        Ok(true)
    }

    /// Serves other namespaces and partitions, of those that the drive had at the first start.
    fn update(&self, update: &Update) -> Updated {
        let open = |name: &str| {
            let volume = self.kept.volume(name)?;
            self.controller.claim(volume.namespace).map_err(|error| error.to_string())?;
            Ok::<_, String>(volume)
        };
        let mut exports = Vec::new();
        for (export, name) in &update.exports {
            let opened = (!name.is_empty()).then(|| open(name));
            self.volumes.replace(*export, opened.clone().and_then(Result::ok));
            exports.extend(opened.map(|it| (*export, it.map(|volume| geometry(&volume, false)))));
        }
        let size = self.volumes.entries().iter().map(Volume::bytes).fold(0, u64::saturating_add);
        Updated::Done { exports, size, made: Vec::new() }
    }

    fn answer(&self, method: &str) -> anyhow::Result<Value> {
        let note = |error: &Error| {
            if *error == Error::Gone {
                self.controller.fail(*error);
            }
        };
        Ok(match method {
            "health" => serde_json::to_value(self.controller.health().inspect_err(note)?)?,
            "identify" => {
                let identity = inventory::identify(self.controller, self.queues, &self.kept.tables);
                serde_json::to_value(identity.inspect_err(note)?)?
            }
            _ => anyhow::bail!("it has no command {method}"),
        })
    }
}
