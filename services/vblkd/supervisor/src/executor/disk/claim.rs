//! Which client may write to a disk. The router decides that, and it is kept here too, so that it
//! outlives the router: a successor is told whom to keep the disk for, and who has been evicted.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;
use vblk_config::Disk;
use vblk_front::Writer;
use vblk_os::socket;

use super::saved_claim::{Process, Saved};
use crate::executor::Answer;
use crate::executor::child::Shared;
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
    process: io::Result<Shared>,
    until: Option<Instant>,
}

impl Known {
    fn new(writer: Writer) -> Self {
        let process = writer.client.process().ok_or(ErrorKind::Unsupported.into());
        Self { process: process.and_then(socket::watch_process).map(Arc::new), writer, until: None }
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

    fn handle(&self) -> Option<Shared> {
        self.process.as_ref().ok().cloned()
    }

    fn eviction(&self, node: usize, confirms: bool) -> (Order, Option<Shared>) {
        let (client, within) = (self.writer.client.clone(), self.time_left(Instant::now()));
        (Order::Evict { node, client, within, confirms }, self.handle())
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
pub struct Claim {
    holder: Holder,
    barred: Vec<Known>,
    /// The router that runs now has not been told any of this.
    is_news: bool,
    /// What its file holds, once that has been read.
    saved: Option<Saved>,
    /// The commands that wait for the router to confirm an eviction, with their results.
    evictions: Vec<(Answer, Value)>,
}

impl Claim {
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

    /// The client that has the disk, as `status` shows it.
    pub fn client(&self) -> Option<String> {
        match &self.holder {
            Holder::Connected(known) => Some(known.describe()),
            Holder::Away(known) if !known.has_expired(Instant::now()) => {
                Some(format!("{}, which has yet to reconnect", known.describe()))
            }
            _ => None,
        }
    }

    pub fn set_writer(&mut self, writer: Option<Writer>) {
        self.holder = writer.map(Known::new).map_or(Holder::Nobody, Holder::Connected);
    }

    pub fn is_loaded(&self) -> bool {
        self.saved.is_some()
    }

    /// Takes what an earlier run has left in the disk's file.
    pub fn load(&mut self, saved: Saved) {
        let known = |it: &Process| Known::new(it.writer.clone());
        self.holder = saved.holder.as_ref().map(known).map_or(Holder::Nobody, Holder::Away);
        self.barred = saved.barred.iter().map(known).filter(|it| it.process.is_ok()).collect();
        self.is_news = true;
        self.saved = Some(saved);
    }

    /// What the disk's file has to hold, unless it does already.
    pub fn take_unsaved(&mut self, boot: u128) -> Option<Saved> {
        let process = |known: &Known| {
            known.handle().filter(|it| !socket::has_ended(it))?;
            Process::of(&known.writer, boot)
        };
        let holder = match &self.holder {
            Holder::Connected(known) | Holder::Away(known) if known.writer.reconnects => {
                process(known)
            }
            _ => None,
        };
        let saved = Saved { holder, barred: self.barred.iter().filter_map(process).collect() };
        (self.saved.replace(saved.clone()).as_ref() != Some(&saved)).then_some(saved)
    }

    /// Fails if a VM that has lost its connection is still running, and will come back to the disk.
    /// Whatever replaces the disk's data would do so under its guest.
    pub fn check_no_vm_returns(&self, title: &str) -> anyhow::Result<()> {
        if let Holder::Away(known) = &self.holder
            && known.writer.reconnects
            && !known.has_expired(Instant::now())
        {
            let client = known.describe();
            anyhow::bail!(
                "{client} is still running, and will reconnect to {title}; stop it first"
            );
        }
        Ok(())
    }

    /// What a new router has to be told before the disk opens, so that no other client comes first.
    pub fn restore(&mut self, node: usize) -> Vec<(Order, Option<Shared>)> {
        let (mut orders, now) = (Vec::new(), Instant::now());
        if std::mem::take(&mut self.is_news) {
            self.forget_the_expired(now);
            if let Holder::Away(known) = &mut self.holder {
                let is_sure_to_return = known.writer.reconnects && known.process.is_ok();
                known.until = (!is_sure_to_return).then(|| now + TO_RECONNECT);
                let (writer, within) = (known.writer.clone(), known.time_left(now));
                orders.push((Order::Reserve { node, writer, within }, known.handle()));
            }
            orders.extend(self.barred.iter().map(|known| known.eviction(node, false)));
        }
        orders
    }

    /// Returns the order for the router, if that has to confirm the eviction before it is answered.
    pub fn evict(
        &mut self,
        node: usize,
        title: &str,
        answer: Answer,
    ) -> Option<(Order, Option<Shared>)> {
        let now = Instant::now();
        self.forget_the_expired(now);
        let (Holder::Connected(mut known) | Holder::Away(mut known)) =
            std::mem::take(&mut self.holder)
        else {
            let _ = answer.send(Ok(json!({"client": null})));
            return None;
        };
        known.until = known.process.is_err().then(|| now + BARRED_FOR);
        let client = known.describe();
        log::warn!("{title}: evicting {client}, as asked");
        let order = (!self.is_news).then(|| known.eviction(node, true));
        self.barred.push(known);
        self.evictions.push((answer, json!({"client": client})));
        if order.is_none() {
            self.eviction_is_done();
        }
        order
    }
}

/// The file that keeps a disk's claim from one run to the next. It goes by the socket that a VM
/// returns to, if there is one, as the disk may be renamed. A drive's stack has no run directory.
pub fn file(run_dir: &Path, name: &str, disk: &Disk) -> Option<PathBuf> {
    let hash = |path: &PathBuf| Uuid::new_v5(&Uuid::nil(), path.as_os_str().as_encoded_bytes());
    let name = disk.vhost_user.as_ref().map_or(name.into(), |socket| hash(socket).to_string());
    (!run_dir.as_os_str().is_empty()).then(|| run_dir.join(format!("{name}.claim")))
}

/// A file that cannot be read only frees its disk.
pub fn read(file: Option<&Path>, boot: u128) -> Saved {
    let ignore = |path: &Path, error| log::warn!("{} is ignored: {error}", path.display());
    let load = |path| Saved::load(path, boot).map_err(|error| ignore(path, error)).ok();
    file.and_then(load).unwrap_or_default()
}

/// [`Claim::check_no_vm_returns`], for a disk that has not started in this run.
pub fn check_file(file: Option<&Path>, boot: u128, title: &str) -> anyhow::Result<()> {
    let mut claim = Claim::default();
    claim.load(read(file, boot));
    claim.check_no_vm_returns(title)
}
