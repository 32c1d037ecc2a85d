//! Another `disk.*` scheme on Redox, which takes one plain read or write at a time.
//!
//! Such a call waits, and never returns if the scheme's daemon dies. That is why it is made here
//! and not in the router.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Context as _;
use vblk_function::control::Report;
use vblk_function::{Offer, Status};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, Interest, Link, Pace, Pacer, Poller, Slice, plain, shm};
use vblk_ring::{Channel, Op, Side, ToDriver, ToRouter};

use crate::server::Command;
use crate::{BELL, LINK, obey};

pub fn run(
    link: &Link,
    offer: Offer,
    [bell, router, ring, pool, disk]: [OwnedFd; 5],
) -> anyhow::Result<()> {
    let (router, pool, poller) = (Doorbell::from(router), shm::map(pool)?, Poller::new()?);
    let mut channel = Channel::new(shm::map(ring)?.into_words(), Side::Function)?;
    poller.add(link, LINK, Interest::Level)?;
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
        if ready.iter().any(|event| event.key == LINK) && obey(link, &link.receive()?.0)? {
            return Ok(());
        }
    }
}

/// An error is the end of the node.
fn serve(message: ToDriver, disk: &OwnedFd, pool: &Slice) -> anyhow::Result<ToRouter> {
    let (tag, Command { op, offset, len, data }) = Command::from_ring(message, pool)?;
    let status = match plain::transfer(disk.as_fd(), op, offset..offset + len, data.into_iter()) {
        Ok(()) => Status::Ok,
        Err(error) if op == Op::Flush => {
            return Err(error).context("a flush failed, so writes may be lost");
        }
        Err(error) => {
            log::warn!("{op:?} at byte {offset} failed: {error}");
            Status::Io
        }
    };
    Ok(ToRouter::Answer { tag, status })
}
