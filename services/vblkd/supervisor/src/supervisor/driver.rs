//! Starts drivers. `start_driver` says what nvmed starts with, and `lend` is the
//! only way for one to get more.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context as _, ensure};
use vblk_config::Nvme;
use vblk_function::Start;
use vblk_function::control::DriverOrder;
use vblk_nvmed::{Settings, memory_bytes};
use vblk_os::pci::{Device, host};
use vblk_os::{Doorbell, shm};
use vblk_ring::CHANNEL_BYTES;
use vblk_router::POOL_BYTES;

use super::Supervisor;
use super::file::{LOCK_RETRY, LOCK_WAIT};
use vblk_protocol::{Order, Seat};

/// Room for what each of thousands of partitions is.
const KEEP_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct State {
    /// First, so that it is stopped before the memory that it may be using goes.
    pub device: Option<Device>,
    /// What the current process has been given for DMA: at its start, and by ring and region.
    own: Vec<OwnedFd>,
    lent: BTreeMap<(usize, u32), Vec<OwnedFd>>,
    /// What its predecessors had. Without an IOMMU, only this keeps those pages from others.
    pub retired: Vec<OwnedFd>,
}

impl State {
    pub fn retire(&mut self) {
        self.retired.append(&mut self.own);
        self.retired.extend(std::mem::take(&mut self.lent).into_values().flatten());
    }

    /// Returns when no device uses any memory that it was given.
    pub fn cut_off(&mut self) {
        if let Some(device) = self.device.take() {
            device.cut_off();
        }
        *self = Self::default();
    }
}

impl Supervisor {
    /// Makes a ring, and gives the router its side. Returns the driver's: its doorbell, the
    /// router's, the ring and its pool.
    pub(super) fn new_ring(
        &mut self,
        node: usize,
        seat: Seat,
        echoes: bool,
    ) -> anyhow::Result<[OwnedFd; 4]> {
        let [[heard, rung], [routers_heard, routers_rung]] = Doorbell::between()?;
        let (ring, pool) =
            (shm::create("vblk-ring", CHANNEL_BYTES)?, shm::create("vblk-bounce", POOL_BYTES)?);
        let routers = [&routers_heard, &routers_rung, &ring, &pool].map(AsFd::as_fd);

        self.tell_worker(
            self.nodes[node].workers[seat.ring],
            &Order::AttachDriver { node, seat, echoes },
            &routers,
        );
        Ok([heard, rung, ring, pool])
    }

    /// Has the node tried again soon, unless it has been waiting for too long.
    pub(super) fn wait_for_holder(
        &mut self,
        node: usize,
        now: Instant,
        what: &str,
    ) -> anyhow::Result<()> {
        let since = self.router_due.max(self.locks_released);
        let since = self.nodes[node].function.deaths.last.map_or(since, |it| it.max(since));
        ensure!(now < since + LOCK_WAIT, "{what} is in use by another program or node");
        self.nodes[node].not_before = Some(now + LOCK_RETRY);
        Ok(())
    }

    pub(super) fn start_driver(
        &mut self,
        node: usize,
        Nvme { pci }: &Nvme,
        now: Instant,
    ) -> anyhow::Result<()> {
        let rings = self.nodes[node].workers.len();
        if self.nodes[node].driver.device.is_none() {
            if let Some(scheme) = host::scheme_of(pci) {
                return self.connect_to_server(node, scheme);
            }
            self.nodes[node].driver.device = Some(match Device::open(pci, rings + 1) {
                // The kernel takes a moment to reset a drive that a killed stack has left.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.wait_for_holder(node, now, &format!("{pci}, or its IOMMU group,"));
                }
                other => other?,
            });
        }
        // All new for each process: a device that is still running keeps to the old ones.
        let queues = shm::create_contiguous("vblk-queues", memory_bytes(rings))?;
        let mut memory = vec![self.nodes[node].function.keep(KEEP_BYTES)?, queues];
        let (serial, link) = self.spawn(node, "nvmed")?;
        for ring in 0..rings {
            memory.extend(self.new_ring(node, Seat { serial, ring }, true)?);
        }
        self.nodes[node].driver.own = memory;
        let (state, this) = (&self.nodes[node], &self.config.nodes[node]);
        let (device, pid) =
            state.driver.device.as_ref().zip(state.function.pid()).context("it is gone")?;
        let (device, granted) = device.grant(pid);
        let handles: Vec<_> = state.driver.own.iter().map(AsFd::as_fd).chain(granted).collect();
        let start = Start {
            name: this.name.clone(),
            settings: serde_json::to_value(Settings {
                device,
                rings,
                pool_bytes: POOL_BYTES as u64,
            })?,
            children: Vec::new(),
            exports: this.exports.clone(),
            making: self.making(node),
            boot: self.boot,
            transforms: false,
        };
        // If it is dead already, its listener says so.
        let _ = link.send(&start, &handles);
        Ok(())
    }

    /// Passes on memory that the router lends to a driver, or takes back.
    pub(super) fn lend(
        &mut self,
        node: usize,
        seat: Seat,
        region: u32,
        range: Option<(u64, u64)>,
        memory: Vec<OwnedFd>,
    ) {
        let handles: Vec<_> = memory.iter().map(AsFd::as_fd).collect();
        let order = DriverOrder::Region { ring: seat.ring, region, range };
        let Some(link) = self.nodes[node].function.link(seat.serial) else { return };
        let sent = link.send(&order, &handles);
        self.nodes[node].driver.lent.insert((seat.ring, region), memory);
        if sent.is_err() {
            self.function_died(node, Some("it takes no orders"));
        }
    }

    pub(super) fn lent(&mut self, node: usize, ring: usize, region: u32, mapped: bool) {
        if let Some(&worker) = self.nodes[node].workers.get(ring) {
            self.tell_worker(worker, &Order::Mapped { node, region, mapped }, &[]);
        }
    }
}
