//! Holds each node to what the record has of it, and tells the record what each has found.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context as _, bail, ensure};
use serde_json::Value;
use vblk_config::{Config, Edge, Kind, Node, format_size};
use vblk_function::control::{Making, Remembered};
use vblk_os::file;

use super::presence::FileId;
use super::recorder::{Recorder, Waiter};
use super::{Answer, Interlude, Job, Request, Supervisor, above};
use crate::record::mark::{Change, Mark};
use crate::record::{self, Record, has_header, parents};

/// The most that a function may keep in the record, as text.
const MAX_NOTES_BYTES: usize = 16 << 10;

/// What an operator can tell the record about a node and those above it.
#[derive(Clone, Copy, Debug)]
pub enum Amendment {
    /// They may find another store that exists.
    Adopt,
    /// They are new, so what is missing or blank is made.
    Forget,
}

impl Amendment {
    pub fn method(self) -> &'static str {
        match self {
            Self::Adopt => "adopt",
            Self::Forget => "forget",
        }
    }

    pub(super) fn apply(self, record: &mut Record, names: &[String]) {
        for name in names {
            match self {
                Self::Adopt => record.adopt(name),
                Self::Forget => record.forget(name),
            }
        }
    }
}

/// The names of a node and of all that is above it.
pub(crate) fn names_above(config: &Config, node: usize) -> Vec<String> {
    above(config, node).into_iter().map(|it| config.nodes[it].name.clone()).collect()
}

pub(super) fn open_record(config: &Config, job: &Job) -> anyhow::Result<Recorder> {
    let Some(path) = config.record_path() else { return Ok(Recorder::default()) };
    // `mirror force` looks at the legs before it asks, and that must decide nothing.
    if matches!(job, Job::Force { mirror, .. } if !config.nodes[*mirror].writes) {
        return Recorder::read_only(&path);
    }
    let neighbours = if path.exists() { Vec::new() } else { record::file::neighbours(&path) };
    Recorder::open(path, |record| {
        neighbours.into_iter().for_each(|other| drop(record.take_over(other, config)));
        record.welcome(config);
        record.follow(config);
    })
}

impl Supervisor {
    /// What the record has for a function's next process.
    pub(super) fn remembered(&self, node: usize) -> Remembered {
        let mut remembered = self.recorder.record.remembered(&self.config, node);
        // Whoever forces a leg means the mirror that is on it.
        remembered.may_differ |= self.nodes[node].function.force.is_some();
        if self.making(node) == Making::Always {
            remembered.exports.clear();
        }
        remembered
    }

    /// Refuses a file that is missing, blank or another, before anything is made or opened.
    pub(super) fn check_file_is_the_same(&self, node: usize) -> anyhow::Result<()> {
        let overwrite = self.reload.as_ref().map_or(&[][..], |reload| reload.may_overwrite());
        let is_asked_for = self.making(node) == Making::Always
            || overwrite.contains(&self.config.nodes[node].name);
        if is_asked_for || self.nodes[node].file.is_some() {
            return Ok(());
        }
        check_file(&self.recorder.record, self.recorder.failure.as_deref(), &self.config, node)
    }

    /// The same for the files that a reload gives another path, before it cuts any client off.
    pub(super) fn check_new_files(&self, request: &Request) -> anyhow::Result<()> {
        let mut record = self.recorder.record.clone();
        record.welcome(&request.config);
        for (index, node) in request.config.nodes.iter().enumerate() {
            let old = self.find(&node.name).map(|slot| &self.config.nodes[slot].kind);
            let is_as_before = matches!((old, &node.kind), (Some(Kind::File(old)), Kind::File(new)) if old.path == new.path);
            if !is_as_before && !request.overwrite.contains(&node.name) {
                check_file(&record, self.recorder.failure.as_deref(), &request.config, index)
                    .with_context(|| format!("file \"{}\"", node.name))?;
            }
        }
        Ok(())
    }

    /// A function checks its own store before it writes. A driver writes nothing of itself, so its
    /// disk is checked here, unless a header on it tells more.
    pub(super) fn check_device_is_the_same(&self, node: usize) -> anyhow::Result<()> {
        let (config, record) = (&self.config, &self.recorder.record);
        let known = record.get(config, node).and_then(|entry| entry.identity.as_ref());
        if let (Some(known), Some(found)) = (known, &self.nodes[node].identity)
            && config.nodes[node].on.is_empty()
        {
            ensure!(
                known == found || has_header(config, node) || record.may_differ(config, node),
                "it had {known}, and now finds {found}; bring that back, or `vblk adopt {}` accepts this one",
                config.nodes[node].name
            );
        }
        Ok(())
    }

    pub(super) fn check_no_header_is_exposed(&self, node: usize) -> anyhow::Result<()> {
        if self.nodes[node].exports.is_some() {
            return Ok(());
        }
        self.recorder.record.check_no_header_is_exposed(&self.config, node)
    }

    /// Enters a node that has just opened, or grown.
    pub(super) fn record_opening(&mut self, node: usize) {
        // Its name may be another node's by now.
        if self.leaving.contains(&node) {
            return;
        }
        let open = self.nodes[node].file.as_ref().and_then(|it| file::peek(it, false).ok());
        self.nodes[node].file_id = open.and_then(|it| it.metadata().ok()).map(|it| FileId::of(&it));
        let (state, this) = (&self.nodes[node], &self.config.nodes[node]);
        let mark = self.mark(node, !this.writes);
        if matches!(&self.job, Job::Format(nodes) if nodes.contains(&node)) {
            self.recorder.record.adopt(&this.name);
        }
        let entry = self.recorder.record.opened(&self.config, node);
        entry.file = mark;
        entry.identity.clone_from(&state.identity);
        if this.kind.is_pool() {
            // A volume that is missing stays known, or the next start would make it.
            let is_known = |(name, export): &(&String, &Result<_, _>)| {
                export.is_ok() || entry.exports.contains(name)
            };
            let exports = this.exports.iter().zip(state.exports.iter().flatten()).filter(is_known);
            entry.exports = exports.map(|(name, _)| name.clone()).collect();
        }
    }

    fn mark(&self, node: usize, is_at_rest: bool) -> Option<Mark> {
        let file = file::peek(self.nodes[node].file.as_ref()?, false).ok()?;
        match is_at_rest {
            true => Mark::at_rest(&file, has_header(&self.config, node)).ok(),
            false => Mark::of(&file).ok(),
        }
    }

    /// Samples the files that have stopped cleanly, so that a copy of one can be recognised.
    pub(super) fn close_record(&mut self) {
        for node in self.order.clone() {
            if self.nodes[node].phase == super::Phase::Stopped && self.nodes[node].exports.is_some()
            {
                self.recorder.record.end_adoption(&self.config.nodes[node].name);
                if let Some(mark) = self.mark(node, true) {
                    self.recorder.record.entry(&self.config, node).file = Some(mark);
                }
            }
        }
        self.recorder.retry();
        if self.recorder.is_behind() {
            self.recorder.write_now();
        }
    }

    pub(super) fn take_notes(
        &mut self,
        node: usize,
        waiter: Waiter,
        notes: Value,
    ) -> anyhow::Result<()> {
        ensure!(notes.to_string().len() <= MAX_NOTES_BYTES, "its notes are longer than 16 KiB");
        ensure!(self.recorder.waiters.len() < super::SLOTS, "it keeps sending notes");
        self.recorder.record.entry(&self.config, node).notes = notes;
        self.recorder.waiters.push(waiter);
        Ok(())
    }

    /// `vblk adopt` or `vblk forget`, on a running stack.
    pub(super) fn amend_record(&mut self, amendment: Amendment, names: &[String], answer: Answer) {
        amendment.apply(&mut self.recorder.record, names);
        self.recorder.waiters.push(Waiter::Client(answer));
    }

    /// Ends a reload. A node that was forgotten while it was open, and has stayed, is entered again.
    pub(super) fn record_reload(&mut self) {
        self.recorder.record.follow(&self.server.config());
        for node in self.order.clone() {
            if self.nodes[node].phase == super::Phase::Up
                && self.recorder.record.get(&self.config, node).is_none()
            {
                self.record_opening(node);
            }
        }
    }

    /// Precedes a rollback, which may bring back a store from before a `format`.
    pub(super) fn expect_rollback(
        &mut self,
        Interlude { name, export, .. }: &Interlude,
    ) -> anyhow::Result<()> {
        let volume = format!("{name}/{export}");
        let is_on_it = |edge: &Edge| self.config.edge_name(*edge) == volume;
        let users = self.order.iter().filter(|it| self.config.nodes[**it].on.iter().any(is_on_it));
        let nodes: Vec<_> = users.flat_map(|user| above(&self.config, *user)).collect();
        self.check_no_vm_returns(&nodes)?;
        for node in nodes {
            if !matches!(self.config.nodes[node].kind, Kind::Disk(_)) {
                self.recorder.record.adopt(&self.config.nodes[node].name);
            }
        }
        Ok(())
    }
}

/// Whether a node is a leg of a mirror that may be able to go on without it.
fn has_another_leg(config: &Config, node: usize) -> bool {
    let may_be_there = |leg: &Edge| match &config.nodes[leg.node].kind {
        Kind::File(file) => leg.node != node && file.path.exists(),
        _ => true,
    };
    let mut parents = parents(config, node).map(|parent| &config.nodes[parent]);
    parents.any(|it| it.kind.has_copies() && it.on.iter().any(may_be_there))
}

/// `failure` says why the record cannot be written, in which case it may know too little.
fn check_file(
    record: &Record,
    failure: Option<&str>,
    config: &Config,
    node: usize,
) -> anyhow::Result<()> {
    let Node { name, kind: Kind::File(file), .. } = &config.nodes[node] else { return Ok(()) };
    let path = file.path.display();
    let adopt = format!("`vblk adopt {name}` accepts this one");
    let anew = match has_another_leg(config, node) {
        true => format!("`vblk reload --overwrite {name}` fills a new leg there"),
        false => format!("`vblk forget {name}` starts over with nothing"),
    };
    let loser = record.loses_its_store(config, node).map(|loser| &config.nodes[loser].name);
    let is_to_be_made = match file.path.metadata() {
        Err(error) => error.kind() == ErrorKind::NotFound,
        Ok(found) if found.is_file() || found.file_type().is_block_device() => {
            found.is_file() && found.len() == 0
        }
        // Opening it in earnest says what is wrong.
        Ok(_) => return Ok(()),
    };
    if is_to_be_made {
        let state = if file.path.exists() { "is empty" } else { "does not exist" };
        if let Some(loser) = loser {
            bail!(
                "{path} {state}, but \"{loser}\" has had a store before, so nothing is made in its place; \
                 mount its drive or mend `path`, or else {anew}"
            );
        }
        if let (Some(failure), Some(_)) = (failure, file.size) {
            bail!(
                "{path} {state}, and whether it had data is not known: {failure}; mend that, or else `vblk format {name}` makes it"
            );
        }
        return Ok(());
    }
    let known = record.get(config, node).and_then(|entry| entry.file.as_ref());
    let Some(known) = known.filter(|_| loser.is_some() && !record.has_moved(config, node)) else {
        return Ok(());
    };
    let has_header = has_header(config, node);
    let found = File::open(&file.path).and_then(|it| Mark::at_rest(&it, has_header));
    let (what, instead) = match found.ok().and_then(|found| known.change_to(&found, has_header)) {
        None => return Ok(()),
        Some(Change::Blank) => ("is blank, but has had data".into(), anew),
        Some(_) if record.may_differ(config, node) => return Ok(()),
        Some(Change::CutShort { from }) => {
            (format!("has been cut short from {}", format_size(from)), adopt)
        }
        Some(Change::Replaced) => ("is not the one that was there before".into(), adopt),
    };
    bail!("{path} {what}; put the right one back, or else {instead}")
}
