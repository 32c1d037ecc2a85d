//! Which disks there are, and who may write to each.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use crate::Disk;
use crate::writers::{Ticket, Verdict};

/// The right to use a disk. A writer's keeps others out for as long as any clone of it lasts, so
/// every request in flight has one.
#[derive(Clone)]
pub struct Claim {
    /// The router's number for the disk.
    pub number: usize,
    pub disk: Rc<Disk>,
    writer: Option<Rc<()>>,
    /// What keeps out the writers of the disk's other endpoints. A drive's disks have none.
    pub ticket: Option<Rc<Ticket>>,
    _user: Rc<()>,
}

impl Claim {
    pub fn writes(&self) -> bool {
        self.writer.is_some()
    }

    pub fn is_evicted(&self) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| ticket.is_evicted())
    }

    /// Leaves it the right to read.
    pub fn stop_writing(&mut self) {
        self.writer = None;
        self.ticket = None;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Denial {
    NoSuchDisk,
    ReadOnly,
    InUse,
    /// A reload is about to change it.
    Changing,
}

struct Entry {
    disk: Rc<Disk>,
    writer: Weak<()>,
    users: Rc<()>,
}

#[derive(Default)]
pub struct Directory {
    entries: BTreeMap<usize, Entry>,
    /// The disks are a drive's, so `1` has `1p0` in it.
    pub of_a_drive: bool,
}

impl Directory {
    /// Adds a disk, or changes it. A claim keeps the size that the disk had when it was made.
    pub fn add(&mut self, number: usize, disk: Disk) {
        let (writer, users) =
            self.entries.remove(&number).map(|old| (old.writer, old.users)).unwrap_or_default();
        self.entries.insert(number, Entry { disk: Rc::new(disk), writer, users });
    }

    pub fn is_claimed(&self, number: usize) -> bool {
        self.entries.get(&number).is_some_and(|entry| Rc::strong_count(&entry.users) > 1)
    }

    pub fn remove(&mut self, number: usize) {
        self.entries.remove(&number);
    }

    pub fn is_open(&self, number: usize) -> bool {
        self.entries.contains_key(&number)
    }

    pub fn claim(&mut self, number: usize, writes: bool) -> Result<Claim, Denial> {
        let name = &self.entries.get(&number).ok_or(Denial::NoSuchDisk)?.disk.name;
        let has =
            |outer: &str, inner: &str| self.of_a_drive && inner.split('p').next() == Some(outer);
        let taken = self.entries.values().any(|Entry { disk, writer, .. }| {
            writer.strong_count() > 0
                && (disk.name == *name || has(&disk.name, name) || has(name, &disk.name))
        });
        let entry = self.entries.get_mut(&number).ok_or(Denial::NoSuchDisk)?;
        let writer = match writes {
            true if entry.disk.read_only => return Err(Denial::ReadOnly),
            true if taken => return Err(Denial::InUse),
            _ => writes.then(|| Rc::new(())),
        };
        writer.iter().for_each(|writer| entry.writer = Rc::downgrade(writer));
        Ok(Claim {
            number,
            disk: entry.disk.clone(),
            writer,
            ticket: None,
            _user: entry.users.clone(),
        })
    }

    /// Claims a disk for writing that has other endpoints too.
    pub fn claim_among_writers(
        &mut self,
        number: usize,
        join: impl FnOnce() -> Option<Ticket>,
    ) -> Result<Claim, Denial> {
        let reader = self.claim(number, false)?;
        if reader.disk.read_only {
            return Err(Denial::ReadOnly);
        }
        let ticket = join().filter(|it| it.claim() == Verdict::Granted);
        let ticket = ticket.ok_or(Denial::InUse)?;
        let claim = match ticket.is_shared() {
            true => Claim { writer: Some(Rc::new(())), ..reader },
            false => self.claim(number, true)?,
        };
        Ok(Claim { ticket: Some(Rc::new(ticket)), ..claim })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(names: &[&str]) -> Directory {
        let mut directory = Directory::default();
        for (number, name) in names.iter().enumerate() {
            let disk = Disk {
                name: (*name).into(),
                size: 512,
                block_size: 512,
                granularity: 4096,
                read_only: *name == "ro",
                uuid: 1,
                serial: String::new(),
                queues: 1,
                unmaps: true,
                zero_copy: false,
            };
            directory.add(number, disk);
        }
        directory
    }

    #[test]
    fn disk_has_one_writer_until_its_last_request_ends_and_any_readers() {
        let mut directory = directory(&["web", "webp", "ro"]);
        let in_flight = directory.claim(0, true).unwrap().clone();
        assert_eq!(directory.claim(0, true).err(), Some(Denial::InUse));
        assert!(!directory.claim(0, false).unwrap().writes());
        assert!(directory.claim(1, true).is_ok());
        drop(in_flight);
        assert!(directory.claim(0, true).is_ok());
        assert_eq!(directory.claim(2, true).err(), Some(Denial::ReadOnly));
        directory.remove(0);
        assert_eq!(directory.claim(0, false).err(), Some(Denial::NoSuchDisk));
    }

    #[test]
    fn namespace_and_its_partitions_keep_each_other_out() {
        let mut directory = Directory { of_a_drive: true, ..directory(&["1", "1p0", "1p1", "11"]) };
        let free =
            |directory: &mut Directory| [0, 1, 2, 3].map(|it| directory.claim(it, true).is_ok());
        let partition = directory.claim(2, true).unwrap();
        assert_eq!(free(&mut directory), [false, true, false, true]);
        drop(partition);
        let _whole = directory.claim(0, true).unwrap();
        assert_eq!(free(&mut directory), [false, false, false, true]);
    }
}
