//! The `main` of a function's process: sandbox first, then the ring.

pub mod generated;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context as _;
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, Interest, Pace, Pacer, Poller, process, shm};
use zeroize::Zeroizing;

use crate::control::{Hello, PROTOCOL, Remembered, Report};
use crate::{Environment, Function, Runner, Start};

/// The most that cryptsetup takes from a key file.
pub const MAX_SECRET: usize = 8 << 20;
const LINK: u64 = 0;
const BELL: u64 = 1;

/// The whole `main` of a user's function.
pub fn main<F: Function>() -> ! {
    if !is_a_users() {
        eprintln!(
            "This is a function for vblk, which starts it: name it as `exec` in a [function.NAME]."
        );
        std::process::exit(2);
    }
    let result = run::<F>("function").inspect_err(|error| log::error!("{error:#}"));
    std::process::exit(result.is_err().into())
}

fn is_a_users() -> bool {
    process::role().is_some_and(|role| role == process::USER_ROLE)
}

/// Runs `F` in a process that [`vblk_os::process::spawn`] started, until it is told to stop.
///
/// The first message on the link is the [`Start`] and the [`Remembered`], with these handles in order: our doorbell,
/// the router's, the ring, the own pool, the keep; the upper and the lower pool, if it changes
/// data; and its key file, or a pipe with its passphrase, if it has one. A user's function
/// asks for that with a [`Hello`].
pub fn run<F: Function>(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    sandbox::isolate().context("the sandbox could not be set up")?;
    if is_a_users() {
        link.send(&Hello { vblk_function: PROTOCOL, changes_data: F::CHANGES_DATA }, &[])?;
    }
    let ((start, remembered), handles) = link.receive::<(Start, Remembered)>()?;
    let mut handles = handles.into_iter();
    let mut next = || handles.next().context("a handle is missing");
    let (bell, router) = (next()?, Doorbell::from(next()?));
    let mut map = || anyhow::Ok(shm::map(next()?)?);
    let (ring, own, keep) = (map()?, map()?, map()?);
    let pools = if start.transforms { Some((map()?, map()?)) } else { None };
    let secret = handles.next().map(read_secret).transpose();

    let mut poller = Poller::new()?;
    poller.add(&link, LINK, Interest::Level)?;
    poller.add(&bell, BELL, Interest::Bell)?;
    sandbox::filter(Policy::Function).context("the sandbox could not be set up")?;

    let secret = match secret {
        Ok(secret) => secret,
        Err(error) => {
            return Ok(link.send(&Report::Refused(format!("its key file: {error}")), &[])?);
        }
    };
    let random = |bytes: &mut [u8]| process::random(bytes).expect("the kernel has randomness");
    let mut runner = Runner::new::<F>(
        start,
        Environment { ring, own, pools, keep, secret, random, remembered },
    )?;
    let (mut pacer, mut ready) = (Pacer::default(), Vec::new());
    loop {
        let now = pacer.begin();
        let worked = runner.turn(now)?;
        if runner.publish() {
            router.ring();
        }
        for report in runner.take_reports() {
            link.send(&report, &[])?;
            if matches!(
                report,
                Report::Refused(_) | Report::NeedsKey | Report::Locked | Report::Stopped(_)
            ) {
                return Ok(());
            }
        }
        match pacer.end(worked) {
            Pace::Poll => continue,
            Pace::Look => poller.wait(&mut ready, Some(Duration::ZERO))?,
            Pace::Sleep => {
                ready.clear();
                if runner.prepare_to_sleep() {
                    poller
                        .wait(&mut ready, runner.deadline().map(|due| due.saturating_sub(now)))?;
                }
                runner.awake();
            }
        }
        if ready.iter().any(|event| event.key == LINK) {
            runner.order(link.receive()?.0)?;
        }
    }
}

fn read_secret(handle: OwnedFd) -> io::Result<Zeroizing<Vec<u8>>> {
    // Sized once, so that no copy is left behind by a vector that grows.
    let mut secret = Zeroizing::new(Vec::with_capacity(MAX_SECRET + 64));
    File::from(handle).take(MAX_SECRET as u64 + 1).read_to_end(&mut secret)?;
    if secret.len() > MAX_SECRET {
        return Err(io::Error::other("it is larger than 8 MiB"));
    }
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_file_over_8_mib_is_refused() {
        let read = |len| read_secret(shm::create("key", len).unwrap()).map(|key| key.len()).ok();
        assert_eq!([read(8 << 20), read((8 << 20) + 1)], [Some(8 << 20), None]);
    }
}
