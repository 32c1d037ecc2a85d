//! Keeps the record's file up to date. A thread writes it, so a slow file system holds up only
//! those who wait for the record.

use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;
use std::thread::JoinHandle;

use serde_json::Value;
use vblk_function::control::Order;

use super::{Answer, Event, Supervisor};
use crate::record::file::Failure;
use crate::record::{self, Record};

/// Who is told when the record, as it was when they asked, has been written.
pub enum Waiter {
    /// `is_erasing` says that its notes are null, so that it only wants the earlier ones gone.
    Function {
        node: usize,
        serial: u64,
        ticket: u32,
        is_erasing: bool,
    },
    Client(Answer),
}

#[derive(Default)]
pub struct Recorder {
    pub record: Record,
    /// A stack without a config file keeps its record in memory.
    path: Option<PathBuf>,
    /// What was last handed to a thread, or read.
    handed_over: Record,
    /// The thread, and those who wait for it.
    writing: Option<(JoinHandle<()>, Vec<Waiter>)>,
    /// Those who wait for the next write.
    pub waiters: Vec<Waiter>,
    /// Why the last write failed.
    pub failure: Option<String>,
    /// Since that failure, the file may have notes that are out of date.
    has_old_notes: bool,
}

impl Recorder {
    /// Reads the record, lets `prepare` change it, and writes it to find out whether that works.
    pub fn open(path: PathBuf, prepare: impl FnOnce(&mut Record)) -> anyhow::Result<Self> {
        let mut record = record::file::read(&path)?;
        prepare(&mut record);
        let mut recorder = Self { record, path: Some(path), ..Self::default() };
        recorder.write_now();
        Ok(recorder)
    }

    /// Reads the record, and never writes it.
    pub fn read_only(path: &Path) -> anyhow::Result<Self> {
        Ok(Self { record: record::file::read(path)?, ..Self::default() })
    }

    /// Whether the file is yet to get the latest change. It is not if it cannot be written.
    pub fn is_behind(&self) -> bool {
        self.writing.is_some() || (self.path.is_some() && self.record != self.handed_over)
    }

    /// Writes the record on this thread.
    pub fn write_now(&mut self) {
        if let Some((thread, _)) = self.writing.take() {
            let _ = thread.join();
        }
        if let Some(path) = &self.path {
            self.handed_over = self.record.clone();
            let result = record::file::write(path, self.record.clone());
            self.note(result);
        }
    }

    /// Has a write that failed tried again.
    pub fn retry(&mut self) {
        if self.failure.is_some() {
            self.handed_over = Record::default();
        }
    }

    fn note(&mut self, result: Result<(), Failure>) {
        if let (None, Err(failure)) = (&self.failure, &result) {
            log::warn!("{}", failure.message);
        }
        self.has_old_notes = result.as_ref().is_err_and(|failure| failure.has_old_notes);
        self.failure = result.err().map(|failure| failure.message);
    }

    /// Starts a write if one is due. Returns the waiters who need none.
    fn pursue(&mut self, events: &SyncSender<Event>) -> Vec<Waiter> {
        if self.writing.is_some() {
            return Vec::new();
        }
        if !self.waiters.is_empty() {
            self.retry();
        }
        let waiters = std::mem::take(&mut self.waiters);
        let Some(path) = self.path.clone().filter(|_| self.is_behind()) else { return waiters };
        let (record, events) = (self.record.clone(), events.clone());
        let write = move || {
            let result = record::file::write(&path, record);
            // Apart from this thread, which `write_now` joins while nobody takes events.
            std::thread::spawn(move || events.send(Event::Recorded(result)).ok());
        };
        self.handed_over = self.record.clone();
        match std::thread::Builder::new().spawn(write) {
            Ok(thread) => self.writing = Some((thread, waiters)),
            Err(_) => {
                self.write_now();
                return waiters;
            }
        }
        Vec::new()
    }
}

impl Supervisor {
    pub(super) fn keep_record(&mut self) {
        let waiters = self.recorder.pursue(&self.events);
        self.tell_waiters(waiters);
    }

    pub(super) fn hear_recorder(&mut self, result: Result<(), Failure>) {
        self.recorder.note(result);
        let waiters = self.recorder.writing.take().map(|(_, waiters)| waiters);
        self.tell_waiters(waiters.unwrap_or_default());
    }

    fn tell_waiters(&mut self, waiters: Vec<Waiter>) {
        let failure = self.recorder.failure.clone();
        let is_durable = failure.is_none() && self.recorder.path.is_some();
        for waiter in waiters {
            match waiter {
                Waiter::Client(answer) => {
                    drop(answer.send(failure.clone().map_or(Ok(Value::Null), Err)))
                }
                Waiter::Function { node, serial, ticket, is_erasing } => {
                    let is_durable = is_durable || (is_erasing && !self.recorder.has_old_notes);
                    if self.nodes[node].function.link(serial).is_some() {
                        self.order(node, &Order::Remembered { ticket, is_durable });
                    }
                }
            }
        }
    }
}
