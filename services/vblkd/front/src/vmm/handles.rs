//! The handles that a VMM has sent, as the keeper holds them for the next router.
//!
//! Each is a part of the connection's key, and a snapshot names it by that part's number. A handle
//! is kept before the first snapshot that names it, and released after the first that does not.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use super::{nonsense, part};
use crate::{Deposit, Deposits, Key, Port};

/// Enough for 256 queues with three handles each, and a file for each of 509 regions.
const MAX_KEPT: u16 = 2048;

/// The keeper holds a handle for as long as one of these names it.
#[derive(Clone)]
pub struct Part(Rc<u16>);

impl Part {
    pub fn number(&self) -> u16 {
        *self.0
    }
}

/// A handle that the router uses, and of which the keeper has a copy.
pub struct Held<T> {
    pub handle: T,
    part: Part,
}

impl<T> Held<T> {
    pub fn number(&self) -> u16 {
        self.part.number()
    }

    pub fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Held<U> {
        Held { handle: wrap(self.handle), part: self.part }
    }
}

/// A file's device and inode.
type FileId = (u64, u64);

fn file_id(file: &OwnedFd) -> io::Result<FileId> {
    let stat = rustix::fs::fstat(file)?;
    Ok((stat.st_dev, stat.st_ino))
}

struct Entry {
    part: Part,
    /// Set if it is a file of memory.
    file: Option<FileId>,
}

pub struct Handles {
    key: Key,
    entries: BTreeMap<u16, Entry>,
    /// What the last router left, until the snapshot has been restored.
    inherited: Deposits,
}

impl Handles {
    pub(super) fn new(key: Key, inherited: Deposits) -> Self {
        let numbers = inherited.range(part::FIRST_HANDLE..).map(|(number, _)| *number);
        let entries = numbers.map(|it| (it, Entry { part: Part(Rc::new(it)), file: None }));
        Self { key, entries: entries.collect(), inherited }
    }

    /// The key of one of the fixed parts.
    pub fn key(&self, part: u16) -> Key {
        self.key.part(part)
    }

    /// What the last router left in one of the fixed parts.
    pub fn take_deposit(&mut self, part: u16) -> Option<Deposit> {
        self.inherited.remove(&part)
    }

    pub fn keep(&mut self, handle: OwnedFd, port: &dyn Port) -> io::Result<Held<OwnedFd>> {
        Ok(Held { part: self.deposit(&handle, None, port)?, handle })
    }

    /// Keeps a file that is only mapped. All regions of one file share a handle.
    pub fn keep_file(&mut self, file: &OwnedFd, port: &dyn Port) -> io::Result<Part> {
        let id = Some(file_id(file)?);
        match self.entries.values().find(|entry| entry.file == id) {
            Some(entry) => Ok(entry.part.clone()),
            None => self.deposit(file, id, port),
        }
    }

    fn deposit(
        &mut self,
        handle: &OwnedFd,
        file: Option<FileId>,
        port: &dyn Port,
    ) -> io::Result<Part> {
        let mut numbers = part::FIRST_HANDLE..part::FIRST_HANDLE + MAX_KEPT;
        let number =
            numbers.find(|number| !self.entries.contains_key(number)).ok_or_else(|| {
                io::Error::other(format!("it has given more than {MAX_KEPT} files and doorbells"))
            })?;
        port.keep(self.key.part(number), &[handle.as_fd()])?;
        let part = Part(Rc::new(number));
        self.entries.insert(number, Entry { part: part.clone(), file });
        Ok(part)
    }

    /// Takes the handle that a snapshot names, if it names one.
    pub fn adopt(&mut self, number: Option<u16>) -> io::Result<Option<Held<OwnedFd>>> {
        let Some(number) = number else { return Ok(None) };
        let handle = self.inherited.get_mut(&number).and_then(|it| it.handles.pop());
        let found = handle.zip(self.entries.get(&number)).ok_or_else(|| nonsense("a handle"))?;
        Ok(Some(Held { handle: found.0, part: found.1.part.clone() }))
    }

    /// Lends a file of memory that a snapshot names.
    pub fn adopt_file(&mut self, number: u16) -> io::Result<(&OwnedFd, Part)> {
        let file = self.inherited.get(&number).and_then(|it| it.handles.first());
        let (file, entry) =
            file.zip(self.entries.get_mut(&number)).ok_or_else(|| nonsense("a file"))?;
        if entry.file.is_none() {
            entry.file = Some(file_id(file)?);
        }
        Ok((file, entry.part.clone()))
    }

    /// Releases what no [`Part`] names. The device must be as the last snapshot has it.
    pub fn release_unused(&mut self, port: &dyn Port) {
        self.inherited.clear();
        self.entries.retain(|number, entry| {
            let is_used = Rc::strong_count(&entry.part.0) > 1;
            if !is_used {
                port.release(self.key.part(*number));
            }
            is_used
        });
    }
}
