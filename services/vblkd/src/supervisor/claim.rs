//! Which client may write to a disk. The router decides that, and it is kept here too, so that it
//! outlives the router: a successor is told whom to keep the disk for, and who has been evicted.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_front::Writer;
use vblk_os::socket;

use super::{Answer, Supervisor};
use crate::protocol::Order;

/// How long a new router keeps a disk for a writer that may not come back. Linux's NVMe driver
/// tries every ten seconds.
const TO_RECONNECT: Duration = Duration::from_secs(30);
/// How long an evicted client stays out if we cannot see its process end.
const BARRED_FOR: Duration = Duration::from_secs(120);

/// A writer, with what ends our memory of it once it has no connection.
struct Known {
    writer: Writer,
    /// The error is `NotFound` if the process had ended already.
    process: io::Result<OwnedFd>,
    until: Option<Instant>,
}

impl Known {
    fn new(writer: Writer) -> Self {
        let process = writer.client.process().ok_or(ErrorKind::Unsupported.into());
        Self { process: process.and_then(socket::watch_process), writer, until: None }
    }

    fn has_expired(&self, now: Instant) -> bool {
        let has_ended = match &self.process {
            Ok(process) => socket::has_ended(process),
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        has_ended || self.until.is_some_and(|until| now >= until)
    }

    fn time_left(&self, now: Instant) -> Option<Duration> {
        self.until.map(|until| until.saturating_duration_since(now))
    }

    fn handle(&self) -> Option<BorrowedFd<'_>> {
        self.process.as_ref().ok().map(AsFd::as_fd)
    }

    fn describe(&self) -> String {
        let name = self.writer.client.process().and_then(socket::process_name);
        let name = name.map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{}{name} over {}", self.writer.client, self.writer.protocol)
    }
}

#[derive(Default)]
enum Holder {
    #[default]
    Nobody,
    Connected(Known),
    /// It lost its connection with a router.
    Away(Known),
}

#[derive(Default)]
pub struct State {
    holder: Holder,
    barred: Vec<Known>,
    /// The router that runs now has not been told any of this.
    is_news: bool,
    /// The commands that wait for the router to confirm an eviction, with their results.
    evictions: Vec<(Answer, Value)>,
}

impl State {
    pub fn set_writer(&mut self, writer: Option<Writer>) {
        self.holder = writer.map(Known::new).map_or(Holder::Nobody, Holder::Connected);
    }

    /// It counts until the next router has been told.
    pub fn hear_from_dead_router(&mut self, writer: Option<Writer>) {
        if self.is_news {
            self.holder = writer.map(Known::new).map_or(Holder::Nobody, Holder::Away);
        }
    }

    pub fn router_has_ended(&mut self) {
        self.holder = match std::mem::take(&mut self.holder) {
            Holder::Connected(known) | Holder::Away(known) => Holder::Away(known),
            Holder::Nobody => Holder::Nobody,
        };
        self.is_news = true;
        while !self.evictions.is_empty() {
            self.eviction_is_done();
        }
    }

    pub fn eviction_is_done(&mut self) {
        if !self.evictions.is_empty() {
            let (answer, result) = self.evictions.remove(0);
            let _ = answer.send(Ok(result));
        }
    }

    fn forget_the_expired(&mut self, now: Instant) {
        self.barred.retain(|known| !known.has_expired(now));
        if matches!(&self.holder, Holder::Away(known) if known.has_expired(now)) {
            self.holder = Holder::Nobody;
        }
    }
}

impl Supervisor {
    /// The client that has the disk, as `status` shows it.
    pub(super) fn client_of(&self, node: usize) -> Option<String> {
        match &self.nodes[node].claim.holder {
            Holder::Connected(known) => Some(known.describe()),
            Holder::Away(known) if !known.has_expired(Instant::now()) => {
                Some(format!("{}, which has yet to reconnect", known.describe()))
            }
            _ => None,
        }
    }

    /// Precedes a disk's opening, so that no client of a new router comes first.
    pub(super) fn restore_claim(&mut self, node: usize) {
        let (mut state, now) = (std::mem::take(&mut self.nodes[node].claim), Instant::now());
        if std::mem::take(&mut state.is_news) {
            state.forget_the_expired(now);
            if let Holder::Away(known) = &mut state.holder {
                let is_sure_to_return = known.writer.reconnects && known.process.is_ok();
                known.until = (!is_sure_to_return).then(|| now + TO_RECONNECT);
                let (writer, within) = (known.writer.clone(), known.time_left(now));
                self.tell_router(
                    node,
                    &Order::Reserve { node, writer, within },
                    known.handle().as_slice(),
                );
            }
            state.barred.iter().for_each(|known| self.send_eviction(node, known, false));
        }
        self.nodes[node].claim = state;
    }

    fn send_eviction(&mut self, node: usize, known: &Known, confirms: bool) {
        let (client, within) = (known.writer.client.clone(), known.time_left(Instant::now()));
        self.tell_router(
            node,
            &Order::Evict { node, client, within, confirms },
            known.handle().as_slice(),
        );
    }

    pub(super) fn disk_command(&mut self, node: usize, method: &str, _: Value, answer: Answer) {
        let refusal = match &self.config.nodes[node].kind {
            _ if method != "evict" => format!("a disk has no command {method}"),
            Kind::Disk(disk) if disk.shared => {
                format!("{} is shared, so no client has it to itself", self.title(node))
            }
            _ => return self.evict(node, answer),
        };
        let _ = answer.send(Err(refusal));
    }

    fn evict(&mut self, node: usize, answer: Answer) {
        let (state, now) = (&mut self.nodes[node].claim, Instant::now());
        state.forget_the_expired(now);
        let (Holder::Connected(mut known) | Holder::Away(mut known)) =
            std::mem::take(&mut state.holder)
        else {
            return drop(answer.send(Ok(json!({"client": null}))));
        };
        let is_told_now = !state.is_news;
        known.until = known.process.is_err().then(|| now + BARRED_FOR);
        let client = known.describe();
        log::warn!("{}: evicting {client}, as asked", self.title(node));
        let result = json!({"client": client});
        if is_told_now {
            self.send_eviction(node, &known, true);
            self.nodes[node].claim.evictions.push((answer, result));
        } else {
            let _ = answer.send(Ok(result));
        }
        self.nodes[node].claim.barred.push(known);
    }
}
