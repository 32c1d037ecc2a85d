//! A drive that another process serves, as each one is on Redox. The router takes a ring to that
//! server for a driver's, so this node has no process.
//!
//! A thread makes the connection and then waits for it to end, because a call to a server that
//! dies never returns. A new ring is granted only when the old one's requests have finished.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use vblk_function::control::Making;
use vblk_function::{Geometry, Offer};
use vblk_vdisk::Connection;

use super::file::LOCK_WAIT;
use super::{Event, Phase, Supervisor};
use vblk_protocol::{Order, Seat};

/// A server that is starting again has a controller to reset.
const COMEBACK: Duration = Duration::from_secs(60);
/// A call that has taken this long was with a server that died.
const ATTEMPT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct State {
    serial: u64,
    pub connection: Option<Connection>,
    trying_since: Option<Instant>,
}

impl Supervisor {
    pub(super) fn connect_to_server(&mut self, node: usize, scheme: PathBuf) -> anyhow::Result<()> {
        let is_written = |export| self.is_written(vblk_config::Edge { node, export });
        let exports = self.config.nodes[node].exports.iter().enumerate();
        let exports: String = exports
            .map(|(index, name)| format!("{}{name} ", if is_written(index) { 'w' } else { 'r' }))
            .collect();
        self.serials += 1;
        let (serial, events) = (self.serials, self.events.clone());
        std::thread::Builder::new().spawn(move || {
            let (sender, opened) = mpsc::channel();
            let open = move || sender.send(Connection::open(&scheme, Some(&exports))).ok();
            let result = std::thread::Builder::new().spawn(open).and_then(|_| {
                opened.recv_timeout(ATTEMPT).unwrap_or(Err(ErrorKind::TimedOut.into()))
            });
            let link = result.as_ref().ok().map(|connection| connection.link.clone());
            events.send(Event::Served { node, serial, result: Some(result) }).ok()?;
            let _ = link?.receive::<()>();
            events.send(Event::Served { node, serial, result: None }).ok()
        })?;
        let state = &mut self.nodes[node];
        (state.phase, state.served.serial) = (Phase::Starting, serial);
        state.served.trying_since.get_or_insert_with(Instant::now);
        Ok(())
    }

    /// `None` says that the connection has ended.
    pub(super) fn hear_server(
        &mut self,
        node: usize,
        serial: u64,
        result: Option<io::Result<Connection>>,
    ) {
        let state = &self.nodes[node];
        match result {
            _ if state.served.serial != serial => {}
            None => self.function_died(node, None),
            Some(_) if state.phase != Phase::Starting => {}
            Some(result) => {
                if let Err(error) = self.connected(node, result) {
                    self.fail(node, format!("{error:#}"));
                }
            }
        }
    }

    fn connected(&mut self, node: usize, result: io::Result<Connection>) -> anyhow::Result<()> {
        let (fresh, state) = (self.making(node) == Making::Always, &mut self.nodes[node]);
        let waited = state.served.trying_since.map_or(Duration::ZERO, |since| since.elapsed());
        let again = match (&result, &state.exports) {
            (Err(error), None) => error.kind() == ErrorKind::WouldBlock && waited < LOCK_WAIT,
            (Ok(_), None) => false,
            (Err(_), Some(_)) => waited < COMEBACK,
            // Its disks come back one by one.
            (Ok(new), Some(old)) => {
                old.iter().zip(&new.disks).any(|(old, new)| old.is_ok() && new.is_err())
                    && waited < COMEBACK
            }
        };
        if again {
            (state.phase, state.not_before, state.served.serial) =
                (Phase::Waiting, Some(Instant::now() + RETRY), 0);
            return Ok(());
        }
        state.served.trying_since = None;
        let connection = match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("a namespace or partition that it writes to is open in another program")
            }
            other => other.context(
                "its scheme gives no ring; if Redox's own nvmed drives it, name its disk in a [remote.NAME]",
            )?,
        };
        let geometry = |it: vblk_vdisk::Geometry| {
            let vblk_vdisk::Geometry { size, block_size, granularity, read_only, unmaps } = it;
            Geometry { size, block_size, granularity, read_only, unmaps, fresh }
        };
        let offer = Offer::of_a_driver(
            connection.disks.iter().map(|it| it.clone().map(geometry)).collect(),
        );
        let seat = Seat { serial: state.served.serial, ring: 0 };
        self.tell_router(
            node,
            &Order::AttachDriver { node, seat, echoes: false },
            &connection.handles.each_ref().map(AsFd::as_fd),
        );
        self.nodes[node].served.connection = Some(connection);
        self.function_ready(node, offer)
    }

    /// Lets go of a node's connection. Returns whether it had one.
    pub(super) fn disconnect(&mut self, node: usize) -> bool {
        self.nodes[node].served.serial = 0;
        self.nodes[node].served.connection.take().is_some()
    }
}
