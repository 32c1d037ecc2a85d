//! Opens a drive, and starts nvmed on it. `start_driver` is the one place that says what a driver
//! starts with; `lend` is the only way for it to get more.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context as _, ensure};
use vblk_config::Nvme;
use vblk_function::Start;
use vblk_function::control::DriverOrder;
use vblk_nvmed::{Settings, memory_bytes};
use vblk_os::pci::Device;
use vblk_os::{Doorbell, shm};
use vblk_ring::CHANNEL_BYTES;
use vblk_router::POOL_BYTES;

use super::Supervisor;
use super::file::{LOCK_RETRY, LOCK_WAIT};
use crate::protocol::{Order, Seat};

/// Room for what each of thousands of partitions is. Pages cost nothing until they are touched.
const KEEP_BYTES: usize = 4 << 20;

impl Supervisor {
    pub(super) fn start_driver(
        &mut self,
        node: usize,
        Nvme { pci }: &Nvme,
        now: Instant,
    ) -> anyhow::Result<()> {
        let workers = self.nodes[node].workers.clone();
        let rings = workers.len();
        if self.nodes[node].device.is_none() {
            self.nodes[node].device = Some(match Device::open(pci, rings + 1) {
                // The kernel takes a moment to reset a drive that a killed stack has left.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ensure!(
                        now < self.router_due + LOCK_WAIT,
                        "{pci}, or another device in its IOMMU group, is in use by another program or node"
                    );
                    self.nodes[node].not_before = Some(now + LOCK_RETRY);
                    return Ok(());
                }
                other => other?,
            });
        }
        // All new for each process: a device that is still running keeps to the old ones.
        let mut memory = vec![
            self.nodes[node].function.keep(KEEP_BYTES)?,
            shm::create("vblk-queues", memory_bytes(rings))?,
        ];
        for _ in 0..rings {
            memory.extend([Doorbell::new()?, Doorbell::new()?].map(OwnedFd::from));
            memory.extend([
                shm::create("vblk-ring", CHANNEL_BYTES)?,
                shm::create("vblk-bounce", POOL_BYTES)?,
            ]);
        }
        let mut handles: Vec<_> = memory.iter().map(AsFd::as_fd).collect();

        let (serial, link) = self.spawn(node, "nvmed")?;
        for (ring, (worker, handles)) in workers.into_iter().zip(handles[2..].chunks(4)).enumerate()
        {
            self.tell_worker(
                worker,
                &Order::AttachDriver { node, seat: Seat { serial, ring } },
                handles,
            );
        }
        let (state, this) = (&self.nodes[node], &self.config.nodes[node]);
        let (device, pid) =
            state.device.as_ref().zip(state.function.pid()).context("it is gone")?;
        let (device, granted) = device.grant(pid);
        handles.extend(granted);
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
        memory: &[OwnedFd],
    ) {
        let handles: Vec<_> = memory.iter().map(AsFd::as_fd).collect();
        let order = DriverOrder::Region { ring: seat.ring, region, range };
        let link = self.nodes[node].function.link(seat.serial);
        if link.is_some_and(|link| link.send(&order, &handles).is_err()) {
            self.function_died(node, Some("it takes no orders"));
        }
    }

    pub(super) fn lent(&mut self, node: usize, ring: usize, region: u32, mapped: bool) {
        if let Some(&worker) = self.nodes[node].workers.get(ring) {
            self.tell_worker(worker, &Order::Mapped { node, region, mapped }, &[]);
        }
    }
}
