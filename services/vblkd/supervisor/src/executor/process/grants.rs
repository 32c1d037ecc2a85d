//! What a new process is granted: the one place that says what each can reach. Later, a driver gets
//! only the memory that the router lends to it, and sockets to its own server.
//!
//! Rings and buffers are new for each process, so that nothing of a dead one's is left in them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Context as _;
use serde::Serialize;
use serde_json::json;
use vblk_function::control::{KEEP_BYTES, Remembered};
use vblk_function::{Geometry, OWN_BYTES, Offer, Start};
use vblk_os::process::secret;
use vblk_os::{Doorbell, shm};
use vblk_ring::CHANNEL_BYTES;
use vblk_router::POOL_BYTES;
use vblk_supervisor_core::Launched;

use super::spawn::Extras;
use super::{Process, remote};
use crate::executor::child::Shared;

/// Room for what each of thousands of partitions is.
const DRIVE_KEEP_BYTES: usize = 4 << 20;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Message {
    Function(Start, Box<Remembered>),
    Drive(Start),
    Remote(vblk_remote::Start),
}

/// The first message to a process, and what the core has to know of it.
pub struct Grant {
    pub message: Message,
    pub handles: Vec<Shared>,
    pub changes_data: bool,
    /// It answers pings however slow its device is.
    pub echoes: bool,
}

fn memory(name: &str, len: usize) -> io::Result<Shared> {
    shm::create(name, len).map(Arc::new)
}

/// The handles by which a function or a driver gets memory that a device may be using.
pub fn for_untrusted(memory: impl IntoIterator<Item = Shared>) -> io::Result<Vec<Shared>> {
    memory.into_iter().map(|it| shm::for_untrusted(it.as_fd()).map(Arc::new)).collect()
}

/// The two doorbells of the process, and those of the router.
fn doorbells() -> io::Result<[Vec<Shared>; 2]> {
    Ok(Doorbell::between()?.map(|pair| pair.map(Arc::new).into()))
}

fn keep(process: &mut Process, len: usize) -> io::Result<Shared> {
    let keep = process.keep.take().map_or_else(|| memory("vblk-keep", len), Ok)?;
    Ok(process.keep.insert(keep).clone())
}

/// A table that has another size starts empty, which the mirror takes as it does a power cut.
fn sums(process: &mut Process, len: usize) -> io::Result<Shared> {
    let kept = process.sums.take().filter(|(old, _)| *old == len).map(|(_, memory)| memory);
    let sums = kept.map_or_else(|| memory("vblk-sums", len), Ok)?;
    process.sums = Some((len, sums.clone()));
    Ok(sums)
}

/// Makes a driver's ring, and keeps the router's side for it. Returns the driver's: its doorbell,
/// the router's, the ring and its buffers.
fn driver_ring(process: &mut Process) -> io::Result<Vec<Shared>> {
    let [own, routers] = doorbells()?;
    let shared = vec![memory("vblk-ring", CHANNEL_BYTES)?, memory("vblk-bounce", POOL_BYTES)?];
    process.for_router.push([routers, shared.clone()].concat());
    Ok([own, shared].concat())
}

pub fn grant(
    process: &mut Process,
    what: Launched,
    pid: u32,
    extras: Extras,
    boot: u128,
) -> anyhow::Result<Grant> {
    process.for_router.clear();
    let driver = |message, handles, echoes| Grant { message, handles, changes_data: false, echoes };
    Ok(match what {
        Launched::Function { start, remembered, .. } => {
            function(process, start, remembered, extras.key)?
        }
        Launched::UsersFunction { start, remembered } => function(
            process,
            Start { transforms: extras.changes_data, ..start },
            remembered,
            Vec::new(),
        )?,
        Launched::Remote(config, terms) => {
            let mut handles = driver_ring(process)?;
            // On a scheme it waits inside each call, for as long as that disk takes.
            let echoes = extras.scheme_disk.is_none();
            let start = if let Some((disk, size, block_size)) = extras.scheme_disk {
                handles.push(disk.into());
                let (read_only, fresh) = (!terms.is_written, terms.is_formatted);
                let geometry = Geometry {
                    size,
                    block_size,
                    granularity: 4096,
                    read_only,
                    unmaps: false,
                    fresh,
                };
                vblk_remote::Start::Scheme(Offer::of_a_driver(vec![Ok(geometry)]))
            } else {
                handles.push(keep(process, vblk_remote::KEEP_BYTES)?);
                remote::start(&config, terms, boot)?
            };
            handles.extend_from_slice(process.sockets.begin(config, terms));
            driver(Message::Remote(start), handles, echoes)
        }
        Launched::Drive { start, workers, .. } => {
            process.drive.device = process.drive.device.take().or(extras.device);
            let rings = workers.len() + usize::from(process.serves_schemes);
            // A device that is still running keeps to the old queues.
            let queues = shm::create_contiguous("vblk-queues", vblk_nvmed::memory_bytes(rings))?;
            let mut handles = vec![keep(process, DRIVE_KEEP_BYTES)?, queues.into()];
            for _ in 0..rings {
                handles.extend(driver_ring(process)?);
            }
            process.drive.own.clone_from(&handles);
            let (device, granted) = process.drive.device.as_ref().context("it is gone")?.grant(pid);
            for handle in granted {
                handles.push(handle.try_clone_to_owned()?.into());
            }
            let settings =
                json!(vblk_nvmed::Settings { device, rings, pool_bytes: POOL_BYTES as u64 });
            driver(Message::Drive(Start { settings, ..start }), handles, true)
        }
    })
}

/// `key` is its passphrase, and the link for hashing that.
fn function(
    process: &mut Process,
    start: Start,
    remembered: Remembered,
    key: Vec<OwnedFd>,
) -> io::Result<Grant> {
    let [mut handles, mut routers] = doorbells()?;
    let rings = [memory("vblk-ring", CHANNEL_BYTES)?, memory("vblk-own", OWN_BYTES)?];
    let lower = memory("vblk-lower", POOL_BYTES)?;
    let upper = start.transforms.then(|| memory("vblk-upper", POOL_BYTES)).transpose()?;
    let keep = keep(process, KEEP_BYTES)?;
    if !key.is_empty() && process.resident.is_none() {
        process.resident = secret::Resident::new(keep.as_fd(), KEEP_BYTES);
    }
    let sums = remembered.situation.sums_bytes.map(|len| sums(process, len)).transpose()?;
    routers.extend(rings.iter().chain([&lower]).chain(&sums).chain(&upper).cloned());
    process.for_router = vec![routers];

    let own = rings[1].clone();
    handles.extend(for_untrusted(rings)?.into_iter().chain([keep]));
    // One that only maps addresses gets no data: its lower buffers are for the router's copies.
    handles.extend(for_untrusted(upper.map(|upper| [upper, lower]).into_iter().flatten())?);
    handles.extend(sums.clone());
    // Only a function that leaves the data alone has more rings, and each worker makes its own copies.
    for _ in 0..remembered.situation.more_rings {
        let [bells, mut workers] = doorbells()?;
        let ring = memory("vblk-ring", CHANNEL_BYTES)?;
        workers.extend([ring.clone(), own.clone(), memory("vblk-lower", POOL_BYTES)?]);
        workers.extend(sums.clone());
        process.for_router.push(workers);
        handles.extend(bells.into_iter().chain(for_untrusted([ring])?));
    }
    handles.extend(key.into_iter().map(Arc::new));
    let changes_data = start.transforms;
    Ok(Grant {
        message: Message::Function(start, remembered.into()),
        handles,
        changes_data,
        echoes: true,
    })
}
