//! The driver for a disk that something else serves. So far that is another `disk.*` scheme on
//! Redox, which takes one plain read or write at a time.
//!
//! Such a call waits, and never returns if the scheme's daemon dies. That is why it is made here
//! and not in the router.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Context as _;
use vblk_function::control::{DriverOrder, Order, Report};
use vblk_function::{Offer, Status};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, Interest, Pace, Pacer, Poller, Slice, plain, process, shm};
use vblk_ring::{Channel, Op, Side, ToDriver, ToRouter};

const LINK: u64 = 0;
const BELL: u64 = 1;

/// The `main` of its process.
///
/// The first message on the link is the [`Offer`] to make, with these handles in order: our
/// doorbell, the router's, the ring, its pool and the disk.
pub fn run(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (offer, handles) = link.receive::<Offer>()?;
    let handles: Option<[OwnedFd; 5]> = handles.try_into().ok();
    let [bell, router, ring, pool, disk] = handles.context("a handle is missing")?;
    let (router, pool, mut poller) = (Doorbell::from(router), shm::map(pool)?, Poller::new()?);
    let mut channel = Channel::new(shm::map(ring)?.into_words(), Side::Function)?;
    poller.add(&link, LINK, Interest::Level)?;
    poller.add(&bell, BELL, Interest::Bell)?;
    sandbox::filter(Policy::Driver).context("the sandbox could not be set up")?;
    link.send(&Report::Ready(offer), &[])?;

    let (mut pacer, mut ready, mut answer) = (Pacer::default(), Vec::new(), None);
    loop {
        pacer.begin();
        let command = if answer.is_none() { channel.pop()? } else { None };
        if let Some(command) = command {
            answer = match serve(ToDriver::decode(command)?, &disk, &pool) {
                Ok(answer) => Some(answer.encode()),
                Err(error) => return Ok(link.send(&Report::Refused(format!("{error:#}")), &[])?),
            };
        }
        answer.take_if(|entry| channel.push(entry));
        if channel.publish() {
            router.ring();
        }
        let sleeps = match pacer.end(command.is_some()) {
            Pace::Poll => continue,
            Pace::Look => false,
            Pace::Sleep => channel.prepare_to_wait(answer.is_none(), answer.is_some()),
        };
        poller.wait(&mut ready, (!sleeps).then_some(Duration::ZERO))?;
        channel.awake();
        if ready.iter().any(|event| event.key == LINK) {
            match link.receive()?.0 {
                DriverOrder::Order(Order::Stop) => {
                    return Ok(link.send(&Report::Stopped(Ok(())), &[])?);
                }
                // The scheme copies anyway, so it is given nothing but our own pool.
                DriverOrder::Region { ring, region, range: Some(_) } => {
                    link.send(&Report::Mapped { ring, region, mapped: false }, &[])?;
                }
                _ => {}
            }
        }
    }
}

/// An error is the end of the node.
fn serve(message: ToDriver, disk: &OwnedFd, pool: &Slice) -> anyhow::Result<ToRouter> {
    let ToDriver::Command { tag, op, extent, last } = message else {
        anyhow::bail!("the router sent scattered data");
    };
    let data = pool
        .get(last.offset.try_into()?, last.len.try_into()?)
        .context("a buffer is outside the pool")?;
    let status =
        match plain::transfer(disk.as_fd(), op, extent.offset..extent.end(), [data].into_iter()) {
            Ok(()) => Status::Ok,
            Err(error) if op == Op::Flush => {
                return Err(error).context("a flush failed, so writes may be lost");
            }
            Err(error) => {
                log::warn!("{op:?} at byte {} failed: {error}", extent.offset);
                Status::Io
            }
        };
    Ok(ToRouter::Answer { tag, status })
}
