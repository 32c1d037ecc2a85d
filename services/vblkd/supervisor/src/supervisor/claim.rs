//! Which client may write to a disk. The router decides that, and it is kept here too, so that it
//! outlives the router: a successor is told whom to keep the disk for, and who has been evicted.

mod saved;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;
use vblk_config::{Disk, Kind};
use vblk_front::Writer;
use vblk_os::socket;

use self::saved::{Process, Saved};
use super::{Answer, Supervisor};
use vblk_protocol::Order;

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
    /// What its file holds, once that has been read.
    saved: Option<Saved>,
    /// The commands that wait for the router to confirm an eviction, with their results.
    evictions: Vec<(Answer, Value)>,
}

impl State {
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

    pub(super) fn set_writer(&mut self, node: usize, writer: Option<Writer>) {
        self.nodes[node].claim.holder =
            writer.map(Known::new).map_or(Holder::Nobody, Holder::Connected);
        // Otherwise it is we who have hung up.
        if self.stopping.is_none() {
            self.save_claim(node);
        }
    }

    /// Fails if a VM that has lost its connection is still running, and will come back to one of
    /// these nodes. Whatever replaces their data would do so under its guest.
    pub(super) fn check_no_vm_returns(&self, nodes: &[usize]) -> anyhow::Result<()> {
        for &node in nodes {
            let returning = match &self.nodes[node].claim {
                State { saved: None, .. } => self
                    .claim_file(node)
                    .and_then(|path| Saved::load(&path, self.boot).ok()?.holder)
                    .map(|process| Known::new(process.writer).describe()),
                State { holder: Holder::Away(known), .. } => (known.writer.reconnects
                    && !known.has_expired(Instant::now()))
                .then(|| known.describe()),
                _ => None,
            };
            if let Some(client) = returning {
                anyhow::bail!(
                    "{client} is still running, and will reconnect to {}; stop it first",
                    self.title(node)
                );
            }
        }
        Ok(())
    }

    /// It goes by the socket that a VM returns to, if there is one, as the disk may be renamed.
    /// A drive's stack has no run directory, and so saves no claims.
    fn claim_file(&self, node: usize) -> Option<PathBuf> {
        let name = match &self.config.nodes[node].kind {
            Kind::Disk(Disk { vhost_user: Some(socket), .. }) => {
                Uuid::new_v5(&Uuid::nil(), socket.as_os_str().as_encoded_bytes()).to_string()
            }
            _ => self.config.nodes[node].name.clone(),
        };
        let run_dir = &self.config.run_dir;
        (!run_dir.as_os_str().is_empty()).then(|| run_dir.join(format!("{name}.claim")))
    }

    fn load_claim(&mut self, node: usize) {
        let load = |path: PathBuf| {
            Saved::load(&path, self.boot)
                .inspect_err(|error| log::warn!("{} is ignored: {error}", path.display()))
                .ok()
        };
        let saved = self.claim_file(node).and_then(load).unwrap_or_default();
        let (state, known) =
            (&mut self.nodes[node].claim, |it: &Process| Known::new(it.writer.clone()));
        state.holder = saved.holder.as_ref().map(known).map_or(Holder::Nobody, Holder::Away);
        state.barred = saved.barred.iter().map(known).filter(|it| it.process.is_ok()).collect();
        state.is_news = true;
        state.saved = Some(saved);
    }

    fn save_claim(&mut self, node: usize) {
        let (path, state) = (self.claim_file(node), &mut self.nodes[node].claim);
        let process = |known: &Known| {
            known
                .handle()
                .filter(|it| !socket::has_ended(it))
                .and(Process::of(&known.writer, self.boot))
        };
        let holder = match &state.holder {
            Holder::Connected(known) | Holder::Away(known) if known.writer.reconnects => {
                process(known)
            }
            _ => None,
        };
        let saved = Saved { holder, barred: state.barred.iter().filter_map(process).collect() };
        if state.saved.as_ref() != Some(&saved)
            && let Some(path) = path
            && let Err(error) = saved.store(&path)
        {
            return log::warn!("{} cannot be written: {error}", path.display());
        }
        state.saved = Some(saved);
    }

    /// Precedes a disk's opening, so that no client of a new router comes first.
    pub(super) fn restore_claim(&mut self, node: usize) {
        if self.nodes[node].claim.saved.is_none() {
            self.load_claim(node);
        }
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
        }
        self.nodes[node].claim.barred.push(known);
        self.save_claim(node);
        if is_told_now {
            self.nodes[node].claim.evictions.push((answer, result));
        } else {
            let _ = answer.send(Ok(result));
        }
    }
}
