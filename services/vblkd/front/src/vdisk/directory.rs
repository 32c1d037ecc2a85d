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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    NoSuchDisk,
    ReadOnly,
    InUse,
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

    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        self.entries.values().map(|entry| &*entry.disk)
    }

    pub fn claim(&mut self, name: &str, writes: bool) -> Result<Claim, Denial> {
        let has =
            |outer: &str, inner: &str| self.of_a_drive && inner.split('p').next() == Some(outer);
        let taken = self.entries.values().any(|Entry { disk, writer, .. }| {
            writer.strong_count() > 0
                && (disk.name == name || has(&disk.name, name) || has(name, &disk.name))
        });
        let found = self.entries.iter_mut().find(|(_, entry)| entry.disk.name == name);
        let (&number, entry) = found.ok_or(Denial::NoSuchDisk)?;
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

    /// Claims a disk for writing that has other endpoints too. `join` is given its number.
    pub fn claim_among_writers(
        &mut self,
        name: &str,
        join: impl FnOnce(usize) -> Option<Ticket>,
    ) -> Result<Claim, Denial> {
        let reader = self.claim(name, false)?;
        if reader.disk.read_only {
            return Err(Denial::ReadOnly);
        }
        let ticket = join(reader.number).filter(|it| it.claim() == Verdict::Granted);
        let ticket = ticket.ok_or(Denial::InUse)?;
        let claim = match ticket.is_shared() {
            true => Claim { writer: Some(Rc::new(())), ..reader },
            false => self.claim(name, true)?,
        };
        Ok(Claim { ticket: Some(Rc::new(ticket)), ..claim })
    }

    /// Claims what [`vblk_vdisk::Connection::open`] lists. A drive's disks have those names as
    /// their serial numbers. Only a clash fails them all.
    pub fn claim_exports(&mut self, exports: &str) -> Result<Vec<Result<Claim, String>>, Denial> {
        let claim = |word: &str| {
            let (writes, serial) = (word.starts_with('w'), word.get(1..).unwrap_or_default());
            let found = self.disks().find(|disk| disk.serial == serial);
            let Some((name, read_only)) = found.map(|disk| (disk.name.clone(), disk.read_only))
            else {
                return Ok(Err(format!("the drive serves no namespace or partition {serial}")));
            };
            self.claim(&name, writes && !read_only).map(Ok)
        };
        exports.split_whitespace().map(claim).collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each disk is its name and serial number.
    pub fn directory(disks: &[(&str, &str)], size: u64, block_size: u32) -> Directory {
        let mut directory = Directory::default();
        for (number, (name, serial)) in disks.iter().enumerate() {
            let (name, serial, read_only) = ((*name).into(), (*serial).into(), *name == "ro");
            let (granularity, queues, unmaps, zero_copy) = (4096, 1, true, false);
            let disk = Disk {
                name,
                size,
                block_size,
                granularity,
                read_only,
                uuid: 1,
                serial,
                queues,
                unmaps,
                zero_copy,
            };
            directory.add(number, disk);
        }
        directory
    }

    #[test]
    fn disk_has_one_writer_until_its_last_request_ends_and_any_readers() {
        let mut directory = directory(&[("web", ""), ("webp", ""), ("ro", "")], 512, 512);
        let in_flight = directory.claim("web", true).unwrap().clone();
        assert_eq!(directory.claim("web", true).err(), Some(Denial::InUse));
        assert!(!directory.claim("web", false).unwrap().writes());
        assert!(directory.claim("webp", true).is_ok());
        drop(in_flight);
        assert!(directory.claim("web", true).is_ok());
        assert_eq!(directory.claim("ro", true).err(), Some(Denial::ReadOnly));
        directory.remove(0);
        assert_eq!(directory.claim("web", false).err(), Some(Denial::NoSuchDisk));
    }

    #[test]
    fn namespace_and_its_partitions_keep_each_other_out() {
        let disks = [("1", "1"), ("1p0", "1p2"), ("1p1", "1p5"), ("11", "11")];
        let mut directory = Directory { of_a_drive: true, ..directory(&disks, 512, 512) };
        let ring = directory.claim_exports("w1p5 r1 w1p9").unwrap();
        let names: Vec<_> =
            ring.iter().map(|it| it.as_ref().ok().map(|it| &*it.disk.name)).collect();
        assert_eq!(names, [Some("1p1"), Some("1"), None]);
        let free =
            |directory: &mut Directory| disks.map(|(name, _)| directory.claim(name, true).is_ok());
        assert_eq!(free(&mut directory), [false, true, false, true]);
        assert_eq!(directory.claim_exports("w11 w1").err(), Some(Denial::InUse));
        drop(ring);
        let _whole = directory.claim("1", true).unwrap();
        assert_eq!(free(&mut directory), [false, false, false, true]);
    }
}
