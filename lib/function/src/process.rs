//! The `main` of a function's process: sandbox first, then the ring.

pub mod generated;
pub mod hashing;

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use serde_json::Value;
use vblk_os::process::secret;
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, Interest, Link, Pace, Pacer, Poller, process, shm};
use zeroize::Zeroizing;

use crate::control::{Hello, PROTOCOL, Remembered, Report};
use crate::{Environment, Function, Runner, Start};

/// The most that cryptsetup takes from a key file.
pub const MAX_SECRET: usize = 8 << 20;
const LINK: u64 = 0;
const BELL: u64 = 1;

thread_local! {
    /// For [`random`], which is called through a plain function pointer.
    static SUPERVISOR: OnceCell<Rc<Link>> = const { OnceCell::new() };
}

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
/// data; the table of sums, if it is a mirror; our doorbell, the worker's and the ring, for each further
/// ring; and if it has a key file, or a pipe with a passphrase, that and the link of [`hashing`].
/// A user's function asks for the message with a [`Hello`].
pub fn run<F: Function>(role: &str) -> anyhow::Result<()> {
    let link = Rc::new(process::attach(role)?);
    SUPERVISOR.with(|it| drop(it.set(link.clone())));
    let holds_keys = role == "crypt";
    if holds_keys {
        secret::lock_heap();
        secret::lock_stack();
    }
    sandbox::isolate().context("the sandbox could not be set up")?;
    let is_a_users = is_a_users();
    if is_a_users {
        link.send(&Hello { vblk_function: PROTOCOL, changes_data: F::CHANGES_DATA }, &[])?;
    }
    let ((mut start, remembered), handles) = link.receive::<(Start, Remembered)>()?;
    let mut handles = handles.into_iter();
    let mut next = || handles.next().context("a handle is missing");
    let (bell, router) = (next()?, Doorbell::from(next()?));
    let mut map = || anyhow::Ok(shm::map(next()?)?);
    let (ring, own, keep) = (map()?, map()?, map()?);
    let pools = if start.transforms { Some((map()?, map()?)) } else { None };
    let sums = remembered.situation.sums_bytes.map(|_| map()).transpose()?;
    let (mut bells, mut workers, mut more_rings) = (vec![bell], vec![router], Vec::new());
    for _ in 0..remembered.situation.more_rings {
        bells.push(next()?);
        workers.push(Doorbell::from(next()?));
        more_rings.push(shm::map(next()?)?);
    }
    let passphrase = handles.next().map(|file| read_secret(File::from(file))).transpose();
    let live_header = handles.next().map(hashing::connect).transpose()?;

    let poller = Poller::new()?;
    poller.add(&link, LINK, Interest::Level)?;
    bells.iter().try_for_each(|bell| poller.add(bell, BELL, Interest::Bell))?;
    // Our other functions draw only UUIDs, which need not be secret.
    let random = if holds_keys || is_a_users { random } else { unique };
    let policy = if holds_keys { Policy::Crypt } else { Policy::Function };
    sandbox::filter(policy).context("the sandbox could not be set up")?;

    let passphrase = passphrase.map_err(|error| format!("its key file: {error}"));
    let (secret, live_header) = match (passphrase, live_header.unwrap_or(Ok(Value::Null))) {
        (Ok(passphrase), Ok(live_header)) => (passphrase, live_header),
        (Err(why), _) | (_, Err(why)) => return Ok(link.send(&Report::Refused(why), &[])?),
    };
    if !live_header.is_null() {
        start.settings["live_header"] = live_header;
    }
    let mut runner = Runner::with_rings::<F>(
        start,
        Environment { ring, own, pools, keep, sums, secret, random, remembered },
        more_rings,
    )?;
    let (mut pacer, mut ready) = (Pacer::default(), Vec::new());
    loop {
        let now = pacer.begin();
        let worked = runner.turn(now)?;
        runner.publish_rings(|ring| workers[ring].ring());
        for report in runner.take_reports() {
            if holds_keys && matches!(report, Report::Ready(_)) {
                hashing::disconnect();
                secret::lock_stack();
            }
            link.send(&report, &[])?;
            if report.is_last() {
                return Ok(());
            }
        }
        // The filter of a user's function does not let it move.
        if worked && !is_a_users {
            pacer.follow(runner.callers_core());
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

/// Ends the process if there is no randomness that is fit for keys, before anything is made of it.
fn random(bytes: &mut [u8]) {
    let Err(error) = process::random(bytes) else { return };
    log::error!("{error}");
    let refusal = Report::Refused(error.to_string());
    SUPERVISOR.with(|link| link.get().map(|link| link.send(&refusal, &[])));
    std::process::exit(1)
}

fn unique(bytes: &mut [u8]) {
    process::unique(bytes).expect("the system has a generator");
}

/// Reads a passphrase to its end, into memory that is locked, and leaves no copy behind.
pub fn read_secret(mut source: File) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(Vec::new());
    for capacity in [256, 16 << 10, 512 << 10, MAX_SECRET + 1] {
        let mut larger = Zeroizing::new(vec![0; capacity]);
        secret::lock(larger.as_slice());
        let mut len = bytes.len();
        larger[..len].copy_from_slice(&bytes);
        bytes = larger;
        while len < capacity {
            match source.read(&mut bytes[len..]) {
                Ok(0) => {
                    bytes.truncate(len);
                    return Ok(bytes);
                }
                Ok(count) => len += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
    Err(io::Error::other("it is larger than 8 MiB"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_file_over_8_mib_is_refused() {
        let file = |len| File::from(shm::create("key", len).unwrap());
        let read = |len| read_secret(file(len)).map(|key| key.len()).ok();
        assert_eq!([read(8 << 20), read((8 << 20) + 1)], [Some(8 << 20), None]);
    }
}
