//! Decides when the record's file is written, and who waits for that. One write is under way at a
//! time, and takes all that has changed since the last.

use std::time::Duration;

use super::Record;
use crate::event::{Generation, RecordFailure, Ticket};
use crate::graph::{Graph, NodeId};

/// How long a write that nobody waits for is put off during a change, which will soon want one itself.
const TO_GATHER: Duration = Duration::from_millis(100);

/// Who is told when the record, as it was when they asked, has been written.
#[derive(Debug)]
pub enum Waiter {
    /// `is_erasing` says that its notes are null, so that it only wants the earlier ones gone.
    Function {
        node: NodeId,
        generation: Generation,
        ticket: u32,
        is_erasing: bool,
    },
    /// No client may use a store that a crash would make the stack forget.
    Disk {
        node: NodeId,
        birth: u64,
    },
    Change(Ticket),
    Client(Ticket),
}

#[derive(Default)]
pub struct Recorder {
    record: Record,
    /// Without a file, the record is kept in memory.
    pub has_file: bool,
    /// What the last write was given, unless that has to be tried again.
    written: Option<Record>,
    /// The record may differ from that.
    is_touched: bool,
    /// Those who wait for the write that is under way, if there is one.
    writing: Option<Vec<Waiter>>,
    /// Those who wait for the next.
    waiters: Vec<Waiter>,
    pub put_off_until: Option<Duration>,
    /// Why the last write failed.
    pub failure: Option<RecordFailure>,
}

impl Recorder {
    /// `written` is the result of writing this very record, if it has a file.
    pub fn new(record: Record, written: Option<Result<(), RecordFailure>>) -> Self {
        let has_file = written.is_some();
        let mut recorder =
            Self { written: Some(record.clone()), record, has_file, ..Self::default() };
        recorder.finish(written.unwrap_or(Ok(())));
        recorder
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn edit(&mut self) -> &mut Record {
        self.is_touched = true;
        &mut self.record
    }

    /// For an edit to no entries but those of `node` and its children. If it changes none, the next
    /// step need not compare the whole record, which at a start it would do once for each node.
    pub fn edit_around(&mut self, graph: &Graph, node: NodeId, edit: impl FnOnce(&mut Record)) {
        let before = self.record.around(graph, node);
        edit(&mut self.record);
        self.is_touched |= self.record.around(graph, node) != before;
    }

    pub fn wait(&mut self, waiter: Waiter) {
        if !matches!(waiter, Waiter::Disk { .. }) {
            self.retry();
        }
        self.waiters.push(waiter);
    }

    /// Has a write that failed tried again.
    pub fn retry(&mut self) {
        if self.failure.is_some() {
            self.written = None;
            self.is_touched = true;
        }
    }

    /// Whether the file is yet to get the latest change. It is not if it cannot be written.
    pub fn is_behind(&self) -> bool {
        self.writing.is_some() || self.is_touched
    }

    /// Returns what to write, if a write is due, and the waiters who need none.
    pub fn begin(&mut self, now: Duration, is_changing: bool) -> (Option<Record>, Vec<Waiter>) {
        if self.writing.is_some() {
            return (None, Vec::new());
        }
        let until = self.put_off_until.take().unwrap_or(now + TO_GATHER);
        if is_changing && self.is_touched && self.waiters.is_empty() && now < until {
            self.put_off_until = Some(until);
            return (None, Vec::new());
        }
        let waiters = std::mem::take(&mut self.waiters);
        let is_touched = std::mem::take(&mut self.is_touched);
        if !is_touched || !self.has_file || self.written.as_ref() == Some(&self.record) {
            return (None, waiters);
        }
        self.written = Some(self.record.clone());
        self.writing = Some(waiters);
        (self.written.clone(), Vec::new())
    }

    /// Takes the result of a write, and returns those who waited for it.
    pub fn finish(&mut self, result: Result<(), RecordFailure>) -> Vec<Waiter> {
        if let (None, Err(failure)) = (&self.failure, &result) {
            log::warn!("{}", failure.message);
        }
        self.failure = result.err();
        self.writing.take().unwrap_or_default()
    }
}
