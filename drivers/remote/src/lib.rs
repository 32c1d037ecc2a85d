//! The driver for a disk that something else serves: a server on the network, or another
//! `disk.*` scheme on Redox.
//!
//! [`engine`] keeps requests going over one connection after another, which a protocol's
//! [`server::Dialer`] opens. [`keep`] has what outlives both a connection and this process.

#![deny(unsafe_code)]

mod engine;
mod hidden;
mod keep;
mod nbd;
mod nvme_tcp;
#[cfg(target_os = "linux")]
mod rbd;
mod recover;
mod scheme;
mod server;
mod socket;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use vblk_function::Offer;
use vblk_function::control::{DriverOrder, Order, Report, Update, Updated};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, Interest, Link, Pace, Pacer, process, shm};
use vblk_ring::{Awaited, Channel, Side, ToDriver, ToRouter};

use engine::Engine;
use keep::Keep;
pub use keep::{ANOTHER_DISK, KEEP_BYTES};
use server::{Command, Dialer, SERVER, Site};
use socket::Sockets;

const LINK: u64 = 0;
const BELL: u64 = 1;
/// The most commands that are taken in a turn.
const BATCH: usize = 64;

/// The first message on the link. It comes with our doorbell, the router's, the ring and its pool.
#[derive(Deserialize, Serialize)]
pub enum Start {
    /// The disk follows those.
    Scheme(Offer),
    /// The keep follows those, and then the sockets that a predecessor may have written to.
    Network(Protocol, Settings),
    /// The keep follows those.
    Ceph(Rbd, Settings),
}

#[derive(Deserialize, Serialize)]
pub enum Protocol {
    Nbd { export: String },
    NvmeTcp(NvmeTcp),
}

#[derive(Deserialize, Serialize)]
pub struct NvmeTcp {
    pub subsystem: String,
    pub namespace: u32,
    pub host: String,
    pub host_id: [u8; 16],
    pub digests: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Rbd {
    pub pool: String,
    pub namespace: String,
    pub image: String,
    pub user: String,
    pub conf: PathBuf,
    pub keyring: Option<PathBuf>,
    /// The same for each process of this node while the machine is up, and for no other node.
    pub node: [u8; 16],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Settings {
    pub timeout: Duration,
    /// A mirror can do without this disk, so requests fail after the timeout. Otherwise they wait.
    pub gives_up: bool,
    pub writes: bool,
    pub fresh: bool,
    /// A server that has no flush command is refused.
    pub needs_flush: bool,
    /// A mirror is above, which writes only after it has found that this host may.
    pub is_leg: bool,
    /// Nothing above keeps a header on it, so only the server can tell it from another disk.
    pub is_raw: bool,
}

/// The `main` of its process.
pub fn run(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    let (start, mut handles) = link.receive::<Start>()?;
    let more = handles.split_off(handles.len().min(5));
    let handles: [OwnedFd; 5] = handles.try_into().ok().context("a handle is missing")?;
    let isolate = || sandbox::isolate().context("the sandbox could not be set up");
    let (protocol, settings) = match start {
        Start::Scheme(offer) => return isolate().and_then(|()| scheme::run(&link, offer, handles)),
        Start::Ceph(target, settings) => return run_ceph(link, target, settings, handles),
        Start::Network(protocol, settings) => (protocol, settings),
    };
    isolate()?;
    let site = Rc::new(Site::new(link, settings)?);
    let sockets = Sockets::new(site.clone(), more)?;
    sandbox::filter(Policy::Driver).context("the sandbox could not be set up")?;
    match protocol {
        Protocol::Nbd { export } => serve(&site, nbd::Dial { sockets, export }, handles),
        Protocol::NvmeTcp(target) => serve(&site, nvme_tcp::Dial { sockets, target }, handles),
    }
}

#[cfg(target_os = "linux")]
fn run_ceph(
    link: Link,
    target: Rbd,
    settings: Settings,
    handles: [OwnedFd; 5],
) -> anyhow::Result<()> {
    let site = Rc::new(Site::new(link, settings)?);
    let keep = Keep::new(&shm::map(handles[4].try_clone()?)?);
    match rbd::Dial::confined(site.clone(), target, keep) {
        Ok(dialer) => serve(&site, dialer, handles),
        Err(error) => Ok(site.link.send(&Report::Refused(format!("{error:#}")), &[])?),
    }
}

#[cfg(not(target_os = "linux"))]
fn run_ceph(link: Link, _: Rbd, _: Settings, _: [OwnedFd; 5]) -> anyhow::Result<()> {
    Ok(link.send(&Report::Refused("Ceph's librbd runs only on Linux".into()), &[])?)
}

fn serve(site: &Rc<Site>, dialer: impl Dialer, handles: [OwnedFd; 5]) -> anyhow::Result<()> {
    let [bell, router, ring, pool, keep] = handles;
    let (router, pool) = (Doorbell::from(router), shm::map(pool)?);
    let mut channel = Channel::new(shm::map(ring)?.into_words(), Side::Function)?;
    site.poller.borrow().add(&site.link, LINK, Interest::Level)?;
    site.poller.borrow().add(&bell, BELL, Interest::Bell)?;
    let mut engine = Engine::new(site.clone(), dialer, Keep::new(&shm::map(keep)?))?;
    let mut pacer = Pacer::awaiting(Awaited::Answer);
    let (mut ready, mut answers) = (Vec::new(), VecDeque::new());
    loop {
        site.begin(pacer.begin());
        let mut worked = false;
        for _ in 0..BATCH {
            let Some(entry) = channel.pop()? else { break };
            let (tag, command) = Command::from_ring(ToDriver::decode(entry)?, &pool)?;
            engine.take(tag, command);
            worked = true;
        }
        worked |= engine.turn(&mut answers)?;
        if engine.has_left() {
            // The connection is closed first: once we have answered, we are killed.
            drop(engine);
            return obey(&site.link, &DriverOrder::Order(Order::Stop)).map(drop);
        }
        while answers
            .front()
            .is_some_and(|&(tag, status)| channel.push(&ToRouter::Answer { tag, status }.encode()))
        {
            answers.pop_front();
        }
        channel.echo();
        if channel.publish() {
            router.ring();
        }
        let sleeps = match pacer.end(worked) {
            Pace::Poll => continue,
            Pace::Look => false,
            Pace::Sleep => channel.prepare_to_sleep(!answers.is_empty()),
        };
        let timeout = if sleeps { site.time_to_sleep() } else { Some(Duration::ZERO) };
        site.poller.borrow_mut().wait(&mut ready, timeout)?;
        channel.awake();
        if ready.iter().any(|event| event.key == SERVER) {
            site.note_event();
        }
        if ready.iter().any(|event| event.key == LINK) {
            match site.link.receive()? {
                (DriverOrder::Dialed(result), sockets) => {
                    site.dialed.set(Some(result.map(|()| sockets)))
                }
                (DriverOrder::HeaderAt(offset), _) => engine.hidden_headers().add(offset),
                (DriverOrder::Order(Order::Stop), _) => engine.leave(),
                (DriverOrder::Order(Order::Update(Update { settings, .. })), _) => {
                    let settings = settings.map(serde_json::from_value).transpose()?;
                    let answer = engine.update(settings.unwrap_or(site.settings()));
                    site.link.send(&Report::Updated(answer), &[])?
                }
                (order, _) => drop(obey(&site.link, &order)?),
            }
        }
    }
}

/// Returns whether the process is to end.
fn obey(link: &Link, order: &DriverOrder) -> anyhow::Result<bool> {
    match *order {
        DriverOrder::Order(Order::Stop) => link.send(&Report::Stopped(Ok(())), &[])?,
        // A scheme has no settings but how it is opened, which is the supervisor's doing.
        DriverOrder::Order(Order::Update(_)) => {
            link.send(&Report::Updated(Updated::NeedsRestart), &[])?
        }
        // The data is copied anyway, so nothing but our own pool is mapped.
        DriverOrder::Region { ring, region, range: Some(_) } => {
            link.send(&Report::Mapped { ring, region, mapped: false }, &[])?
        }
        _ => {}
    }
    Ok(matches!(order, DriverOrder::Order(Order::Stop)))
}
