//! Asynchronous events (5.2), and the log of errors (5.14.1.1).

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use vblk_nvme::log::{ErrorEntry, Event};
use vblk_nvme::{Completion, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::Outcome;

pub const MAX_REQUESTS: u8 = 4;
pub const LOGGED_ERRORS: u8 = 16;

#[derive(Deserialize, Serialize)]
struct LoggedError {
    queue: u16,
    id: u16,
    status: u16,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Events {
    /// The ids of the commands that wait for an event, and of those that have been aborted.
    requests: VecDeque<u16>,
    aborted: Vec<u16>,
    /// The values of [`Event`]s. No two have the same log page.
    unreported: VecDeque<u32>,
    /// The log pages that the host has been sent to, and has not read yet.
    unread: Vec<u8>,
    /// The namespace has grown since the host last read the log that says so.
    pub has_grown: bool,
    /// Newest first. They outlast a reset.
    errors: VecDeque<LoggedError>,
    pub error_count: u64,
}

impl Events {
    pub(super) fn is_sound(&self) -> bool {
        self.requests.len() + self.aborted.len() <= MAX_REQUESTS.into()
            && self.errors.len() <= LOGGED_ERRORS.into()
    }

    pub fn reset(&mut self) {
        let (errors, error_count) = (std::mem::take(&mut self.errors), self.error_count);
        *self = Self { errors, error_count, ..Self::default() };
    }

    pub fn request(&mut self, id: u16) -> Outcome<()> {
        if self.requests.len() + self.aborted.len() >= MAX_REQUESTS.into() {
            return Err(Status::TOO_MANY_EVENT_REQUESTS);
        }
        self.requests.push_back(id);
        Ok(())
    }

    pub fn abort(&mut self, id: u16) -> bool {
        let position = self.requests.iter().position(|waiting| *waiting == id);
        self.aborted.extend(position.and_then(|position| self.requests.remove(position)));
        position.is_some()
    }

    pub fn raise(&mut self, event: Event) {
        let page = event.log_page();
        let is_queued = self.unreported.iter().any(|it| Event(*it).log_page() == page);
        if !self.unread.contains(&page) && !is_queued {
            self.unreported.push_back(event.0);
        }
    }

    pub fn page_was_read(&mut self, page: u8) {
        self.has_grown &= page != vblk_nvme::log::CHANGED_NAMESPACES;
        self.unread.retain(|unread| *unread != page);
        self.unreported.retain(|event| Event(*event).log_page() != page);
    }

    pub fn has_answer(&self) -> bool {
        !self.aborted.is_empty() || !(self.requests.is_empty() || self.unreported.is_empty())
    }

    /// A waiting command that has ended, for the admin queue.
    pub fn next_answer(&mut self) -> Option<(u16, Outcome)> {
        if let Some(id) = self.aborted.pop() {
            return Some((id, Err(Status::ABORTED)));
        }
        let event = Event(*self.unreported.front()?);
        let id = self.requests.pop_front()?;
        self.unreported.pop_front();
        self.unread.push(event.log_page());
        Some((id, Ok(event.0)))
    }

    #[cold]
    pub fn log_error(&mut self, queue: u16, id: u16, status: Status) {
        self.error_count = self.error_count.saturating_add(1);
        self.errors.truncate(usize::from(LOGGED_ERRORS) - 1);
        self.errors.push_front(LoggedError { queue, id, status: status.0 });
    }

    /// The page Error Information.
    pub(super) fn error_log(&self) -> Vec<u8> {
        let mut page = [(); LOGGED_ERRORS as usize].map(|()| ErrorEntry::new_zeroed());
        let counts = (1..=self.error_count).rev();
        for ((entry, error), count) in page.iter_mut().zip(&self.errors).zip(counts) {
            entry.count = count.into();
            entry.queue = error.queue.into();
            entry.id = error.id.into();
            entry.tagged_status = (error.status << 1).into();
            entry.parameter = u16::MAX.into();
        }
        page.as_bytes().to_vec()
    }

    /// The completion of a command, but for its phase and its queue's head. Logs an error.
    #[inline]
    pub fn conclude(&mut self, queue: u16, id: u16, outcome: Outcome) -> Completion {
        let mut completion =
            Completion { queue: queue.into(), id: id.into(), ..Completion::new_zeroed() };
        match outcome {
            Ok(result) => completion.result = result.into(),
            Err(status) => {
                // Only these may go another way next time.
                let passes = matches!(
                    status,
                    Status::TRANSFER_ERROR
                        | Status::ABORTED
                        | Status::QUEUE_DELETED
                        | Status::PATH_ERROR
                        | Status::CONTROLLER_BUSY
                        | Status::TRANSIENT_TRANSPORT_ERROR
                        | Status::WRITE_FAULT
                        | Status::UNRECOVERED_READ
                );
                let status = Status(status.0 | if passes { 0 } else { Status::DO_NOT_RETRY });
                self.log_error(queue, id, status);
                completion.tagged_status = (status.0 << 1).into();
            }
        }
        completion
    }
}
