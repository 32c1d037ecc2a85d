//! nvmed: the process around the NVMe driver. It serves one controller, to one ring for each
//! router worker that needs it.
//!
//! The main thread (`control.rs`) looks after the controller and talks to the supervisor. Each
//! I/O queue has a thread (`worker.rs`). None of them maps any data: that goes by DMA.

#![forbid(unsafe_code)]

mod control;
mod hardware;
mod inventory;
mod regions;
mod table;
mod volumes;
mod worker;

use std::sync::{Barrier, mpsc};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use vblk_function::Start;
use vblk_function::control::Report;
use vblk_os::pci::{Grant, Layout};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Poller, process, shm};

pub use inventory::{Identity, NamespaceInfo, PartitionInfo};
pub use vblk_nvmed_core::{Health, memory_bytes};

use control::Parts;
use hardware::Hardware;
use worker::Port;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Settings {
    pub device: Layout,
    pub rings: usize,
    pub pool_bytes: u64,
}

/// The `main` of nvmed.
///
/// The first message on the link is a [`Start`], with these handles in order: the keep, and
/// [`memory_bytes`] for the queues; for each ring our doorbell, the router's, the ring and its
/// pool; and the device's.
pub fn run(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (mut start, handles) = link.receive::<Start>()?;
    let Settings { device, rings, pool_bytes } = serde_json::from_value(start.settings.take())?;
    let mut handles = handles.into_iter();
    let mut next = || handles.next().context("a handle is missing");
    let (keep, memory) = (next()?, next()?);
    let (mut ports, mut pools) = (Vec::new(), Vec::new());
    for number in 0..rings {
        ports.push(Port { number, bell: next()?, router: next()?.into(), ring: next()? });
        pools.push(next()?);
    }
    let Grant { registers, vectors, iommu, removal } = match Grant::new(device, &mut handles) {
        Ok(grant) => grant,
        Err(error) => return Ok(link.send(&Report::Refused(error.to_string()), &[])?),
    };
    let hardware = Hardware::new(registers, vectors, [&keep, &memory], rings)?;
    let keep = shm::map(keep)?;

    // The filter forbids new threads, so there is one for every queue that might be granted.
    let started: &_ = Box::leak(Box::new(Barrier::new(rings + 1)));
    let mut workers = Vec::new();
    for _ in 0..rings {
        let (sender, orders) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let poller = Poller::new();
            started.wait();
            if let Ok(work) = orders.recv()
                && let Err(error) = poller.map_err(Into::into).and_then(|it| worker::run(work, it))
            {
                log::error!("{error:#}");
                std::process::exit(1);
            }
        })?;
        workers.push(sender);
    }
    started.wait();
    let poller = Poller::new()?;
    sandbox::filter(Policy::Driver).context("the sandbox could not be set up")?;

    let parts = Parts { keep, memory, iommu, removal, ports, pools, pool_bytes, workers, poller };
    let last_words = control::run(&link, &start, Box::leak(Box::new(hardware)), parts);
    Ok(link.send(&last_words.unwrap_or_else(|error| Report::Refused(format!("{error:#}"))), &[])?)
}
