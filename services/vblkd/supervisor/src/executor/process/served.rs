//! A drive that another stack serves, as each one is on Redox. The router takes a ring to that
//! server for a driver's, so the node has no process. The server grants a new ring only when the
//! old one's requests have finished.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use vblk_function::control::Making;
use vblk_function::{Geometry, Offer};
use vblk_supervisor_core::Launched;
use vblk_vdisk::Connection;

/// A stack that has just died holds its namespaces for a moment.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// A server that is starting again has a controller to reset.
const COMEBACK: Duration = Duration::from_secs(60);
/// A call that has taken this long was with a server that died.
const ATTEMPT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);

/// `usage` says of each export whether it is written, and whether it has been served.
pub fn connect(
    scheme: &Path,
    exports: &[String],
    usage: &[(bool, bool)],
    is_cancelled: &AtomicBool,
) -> anyhow::Result<Connection> {
    let request = |(name, (writes, _)): (&String, &(bool, bool))| {
        format!("{}{name} ", if *writes { 'w' } else { 'r' })
    };
    let request: String = exports.iter().zip(usage).map(request).collect();
    let has_served = usage.iter().any(|(_, was_served)| *was_served);
    let started = Instant::now();
    loop {
        let result = attempt(scheme, request.clone());
        let patience = match &result {
            Err(_) if has_served => COMEBACK,
            Err(error) if error.kind() == ErrorKind::WouldBlock => LOCK_WAIT,
            // Its disks come back one by one.
            Ok(new) if usage.iter().zip(&new.disks).any(|((_, old), new)| *old && new.is_err()) => {
                COMEBACK
            }
            _ => Duration::ZERO,
        };
        if started.elapsed() >= patience || is_cancelled.load(Relaxed) {
            return match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("a namespace or partition that it writes to is open in another program")
                }
                other => other.context(
                    "its scheme gives no ring; if Redox's own nvmed drives it, name its disk in a [remote.NAME]",
                ),
            };
        }
        drop(result);
        std::thread::sleep(RETRY);
    }
}

/// On a thread of its own, because a call to a server that dies never returns.
fn attempt(scheme: &Path, request: String) -> io::Result<Connection> {
    let ((sender, opened), scheme) = (mpsc::channel(), scheme.to_owned());
    std::thread::Builder::new()
        .spawn(move || sender.send(Connection::open(&scheme, Some(&request))).ok())?;
    opened.recv_timeout(ATTEMPT).unwrap_or(Err(ErrorKind::TimedOut.into()))
}

/// What a driver would say that it serves.
pub fn offer(what: &Launched, connection: &Connection) -> Offer {
    let fresh = matches!(what, Launched::Drive { start, .. } if start.making == Making::Always);
    let geometry = |it: vblk_vdisk::Geometry| {
        let vblk_vdisk::Geometry { size, block_size, granularity, read_only, unmaps } = it;
        Geometry { size, block_size, granularity, read_only, unmaps, fresh }
    };
    Offer::of_a_driver(connection.disks.iter().map(|it| it.clone().map(geometry)).collect())
}
