//! What each message does. Their layouts are those of QEMU's "vfio-user Protocol Specification",
//! which are mostly those of `linux/vfio.h`.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use vblk_nvme::Status;
use vblk_os::Slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::config;
use super::function::{BAR_BYTES, Function, Tag, is_doorbell};
use super::message::{self, Header, MAX_DATA};
use super::record::Record;
use crate::guest_memory;
use crate::nvme::Namespace;
use crate::vmm::{Channel, Connection, MAX_HANDLES};
use crate::warnings::Warnings;
use crate::{Disk, Port};

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const GET_INFO: u16 = 4;
const GET_REGION_INFO: u16 = 5;
const GET_IRQ_INFO: u16 = 7;
const SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const RESET: u16 = 13;

const REGIONS: u32 = 9;
const BAR: u32 = 0;
const CONFIG: u32 = 7;
const IRQ_KINDS: u32 = 5;
const MSIX: u32 = 2;
/// QEMU warns of a PCI Express function that has none. It is never raised.
const ERROR: u32 = 3;

/// Of a region, and of memory.
const READ_WRITE: u32 = 3;
const RESETS_AND_IS_PCI: u32 = 3;
const BY_EVENTFD: u32 = 1;
const TRIGGER_NOTHING: u32 = 1 << 5 | 1;
const TRIGGER_EVENTFD: u32 = 1 << 5 | 1 << 2;
const UNMAP_ALL: u32 = 1 << 1;

/// The protocol's default. QEMU refuses virtio-mem unless this covers each of its blocks and all of
/// KVM's 32,764 slots, of which a guest uses a handful.
const MAX_MAPS: u32 = 65_535;
/// Memory of this size that comes without a file is the guest's RAM, and not a ROM or a BAR.
const SURELY_RAM: u64 = 64 << 20;
/// The most messages that are handled in a turn.
const BATCH: usize = 64;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Access {
    offset: u64,
    region: u32,
    count: u32,
}

/// A reply that has to wait until the function has let go of the guest's memory.
enum Wait {
    Orphans,
    Regions(Vec<Slice>),
}

pub struct Client {
    pub channel: Channel,
    pub function: Function,
    has_greeted: bool,
    /// No message is read behind it. It is not committed, so the next router reads it again, and
    /// until then there must be no snapshot.
    deferred: Option<(Header, Wait)>,
    /// Kept from message to message.
    message: Vec<u8>,
    reply: Vec<u8>,
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T, Errno> {
    T::read_from_prefix(body).map(|(value, _)| value).or(Err(Errno::INVAL))
}

#[inline]
fn body_of(message: &[u8]) -> &[u8] {
    &message[size_of::<Header>()..]
}

/// Logs why the keeper cannot hold a handle, and gives the error for the client.
fn cannot_keep(error: io::Error, warnings: &mut Warnings) -> Errno {
    warnings.warn(format_args!("refused a handle: {error}"));
    Errno::MFILE
}

fn size_of_region(region: u32) -> usize {
    match region {
        BAR => BAR_BYTES,
        CONFIG => config::BYTES,
        _ => 0,
    }
}

impl Client {
    /// Goes on from where the last router was, if this was its client.
    pub fn new(connection: Connection, disk: &Disk, port: &dyn Port) -> io::Result<Self> {
        let mut channel = Channel::open(connection, message::framing, super::SOCKET, port)?;
        let mut function = Function::new(disk, Record::open(&mut channel.handles, port)?);
        let snapshot = channel.restore(&mut function.memory)?;
        let has_greeted = snapshot.is_some();
        if let Some(snapshot) = snapshot {
            function.restore(snapshot, disk.size, &mut channel.handles)?;
        }
        channel.handles.release_unused(port);
        let (message, reply) = Default::default();
        Ok(Self { channel, function, has_greeted, deferred: None, message, reply })
    }

    #[cold]
    fn commit_snapshot(&mut self, namespace: &Namespace<Tag>, port: &dyn Port) -> io::Result<()> {
        let snapshot = self.function.snapshot(namespace.disk.size);
        self.channel.commit_snapshot(&snapshot, &self.function.memory, port)
    }

    #[inline]
    fn has_admin_work(&mut self) -> bool {
        self.deferred.is_none() && self.function.has_admin_work()
    }

    fn has_messages(&self, namespace: &Namespace<Tag>) -> bool {
        match &self.deferred {
            None => self.channel.is_ready(),
            Some((_, Wait::Orphans)) => !namespace.has_orphans(),
            Some((_, Wait::Regions(regions))) => regions.iter().all(Slice::is_last),
        }
    }

    pub fn prepare_to_sleep(&mut self, namespace: &Namespace<Tag>) -> bool {
        self.function.prepare_to_sleep(namespace)
            && !self.has_messages(namespace)
            && !self.has_admin_work()
            && !self.function.can_replay(namespace)
            && !self.function.memory.is_cut_short()
    }

    /// Returns whether there was work. An error ends the connection.
    #[inline]
    pub fn poll(
        &mut self,
        namespace: &mut Namespace<Tag>,
        warnings: &mut Warnings,
        port: &mut dyn Port,
    ) -> io::Result<bool> {
        if self.function.memory.is_cut_short() {
            return Err(io::Error::other("it has cut its memory short"));
        }
        // Before the messages, one of which may take away the memory of these commands.
        let replays = self.function.can_replay(namespace);
        if replays {
            self.function.replay(namespace, port);
        }
        // Before the answer to a reset, which a read of the status may follow at once.
        self.function.end_reset(namespace);
        let has_messages = self.has_messages(namespace);
        if has_messages {
            self.converse(namespace, warnings, port)?;
        }
        let has_admin_work = self.has_admin_work();
        if has_admin_work {
            self.function.serve_admin(namespace);
            self.commit_snapshot(namespace, port)?;
        }
        Ok(self.function.poll(namespace, port) || has_messages || has_admin_work || replays)
    }

    fn converse(
        &mut self,
        namespace: &mut Namespace<Tag>,
        warnings: &mut Warnings,
        port: &mut dyn Port,
    ) -> io::Result<()> {
        if let Some((header, _)) = self.deferred.take() {
            header.reply(&mut self.channel, Ok(&self.reply));
            self.commit_snapshot(namespace, port)?;
        }
        for _ in 0..BATCH {
            let Some(handles) = self.channel.receive(&mut self.message, port)? else { break };
            let header: Header = parse(&self.message)?;
            if (header.command == VERSION) == std::mem::replace(&mut self.has_greeted, true) {
                return Err(io::Error::other(
                    "its first message, and no other, must give its version",
                ));
            }
            self.reply.clear();
            let result = match header.command {
                REGION_READ | REGION_WRITE => {
                    self.access(header.command == REGION_WRITE, namespace, port)
                }
                DMA_MAP => self.map(handles, warnings, port),
                DMA_UNMAP | RESET => match self.let_go(header.command == RESET, namespace) {
                    Ok(wait) => {
                        self.deferred = Some((header, wait));
                        break;
                    }
                    Err(errno) => Err(errno),
                },
                SET_IRQS => self.set_interrupts(handles, warnings, port),
                command => self.describe(command),
            };
            header.reply(&mut self.channel, result.map(|()| &self.reply[..]));
            if header.command == REGION_WRITE && self.only_rang_a_doorbell() {
                self.channel.commit()?;
            } else {
                self.commit_snapshot(namespace, port)?;
            }
        }
        Ok(())
    }

    /// Whether the record has all that the write in `message` has changed.
    #[inline]
    fn only_rang_a_doorbell(&self) -> bool {
        let rings = |Access { offset, region, count }| {
            region == BAR && is_doorbell(offset.try_into().unwrap_or(0), count as usize)
        };
        parse(body_of(&self.message)).is_ok_and(rings) && self.function.queues.mistake.is_none()
    }

    fn describe(&mut self, command: u16) -> Result<(), Errno> {
        let index = |count| {
            Some(parse::<[u32; 3]>(body_of(&self.message))?[2])
                .filter(|it| *it < count)
                .ok_or(Errno::INVAL)
        };
        match command {
            VERSION => {
                let [0, minor] = parse::<[u16; 2]>(body_of(&self.message))? else {
                    return Err(Errno::NOTSUP);
                };
                let capabilities = format!(
                    r#"{{"capabilities":{{"max_msg_fds":{},"max_data_xfer_size":{MAX_DATA},"max_dma_maps":{MAX_MAPS}}}}}"#,
                    MAX_HANDLES / 4,
                );
                self.reply = [[0, minor.min(1)].as_bytes(), capabilities.as_bytes(), &[0]].concat();
            }
            GET_INFO => self.reply.extend([16, RESETS_AND_IS_PCI, REGIONS, IRQ_KINDS].as_bytes()),
            GET_REGION_INFO => {
                let region = index(REGIONS)?;
                let size = size_of_region(region) as u64;
                self.reply
                    .extend([32, if size > 0 { READ_WRITE } else { 0 }, region, 0].as_bytes());
                self.reply.extend([size, 0].as_bytes());
            }
            GET_IRQ_INFO => {
                let kind = index(IRQ_KINDS)?;
                let count = if kind == MSIX {
                    self.function.interrupts.count().into()
                } else {
                    (kind == ERROR).into()
                };
                self.reply.extend([16, BY_EVENTFD, kind, count].as_bytes());
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    #[inline]
    fn access(
        &mut self,
        writes: bool,
        namespace: &mut Namespace<Tag>,
        port: &mut dyn Port,
    ) -> Result<(), Errno> {
        let (access, data) =
            Access::read_from_prefix(body_of(&self.message)).or(Err(Errno::INVAL))?;
        let (offset, count) =
            (usize::try_from(access.offset).unwrap_or(usize::MAX), access.count as usize);
        let is_inside =
            offset.checked_add(count).is_some_and(|end| end <= size_of_region(access.region));
        if !is_inside || !(1..=MAX_DATA).contains(&count) || (writes && data.len() != count) {
            return Err(Errno::INVAL);
        }
        self.reply.extend(access.as_bytes());
        match (access.region, writes) {
            (CONFIG, true) => self.function.config.write(offset, data),
            (CONFIG, false) => {
                self.reply.extend(&self.function.config.bytes[offset..offset + count])
            }
            (_, true) if (offset | count) % 4 != 0 => return Err(Errno::INVAL),
            (_, true) => {
                for (value, offset) in data.as_chunks().0.iter().zip((offset..).step_by(4)) {
                    self.function.write(offset, u32::from_le_bytes(*value), namespace, port);
                }
            }
            (_, false) => {
                let byte = |at: usize| self.function.read(at & !3).to_le_bytes()[at % 4];
                self.reply.extend((offset..offset + count).map(byte));
            }
        }
        Ok(())
    }

    /// Memory that is read-only, or has no file, is left out. A command that names it fails.
    fn map(
        &mut self,
        handles: Vec<OwnedFd>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Result<(), Errno> {
        let ([_, flags], [_, offset, address, len]) = (
            parse::<[u32; 2]>(body_of(&self.message))?,
            parse::<[u64; 4]>(body_of(&self.message))?,
        );
        match &handles[..] {
            [file] if flags & READ_WRITE == READ_WRITE => {
                let part = self.channel.handles.keep_file(file, port);
                let part = part.map_err(|error| cannot_keep(error, warnings))?;
                let region = guest_memory::Region { address, len, user: 0, offset };
                let added = self.function.memory.add(region, file, part);
                added.inspect_err(|error| warnings.warn(error)).map_err(|error| match error {
                    guest_memory::Error::Overlaps => Errno::EXIST,
                    _ => Errno::INVAL,
                })?;
                self.function.queues.remap(&self.function.memory);
            }
            [] if len >= SURELY_RAM => warnings
                .warn("some of the guest's memory is out of reach: does the VMM share its RAM?"),
            [] | [_] => {}
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    fn let_go(&mut self, resets: bool, namespace: &mut Namespace<Tag>) -> Result<Wait, Errno> {
        if resets {
            self.function.reset(namespace);
            return Ok(Wait::Orphans);
        }
        let ([_, flags], [_, address, len]) = (
            parse::<[u32; 2]>(body_of(&self.message))?,
            parse::<[u64; 3]>(body_of(&self.message))?,
        );
        let range =
            if flags & UNMAP_ALL != 0 { 0..u64::MAX } else { address..address.saturating_add(len) };
        let regions = self.function.memory.remove_within(range).ok_or(Errno::INVAL)?;
        self.function.queues.remap(&self.function.memory);
        if !regions.iter().all(Slice::is_last) {
            namespace.abandon(Status::TRANSFER_ERROR, |_| true);
        }
        self.reply.extend(&body_of(&self.message)[..24]);
        Ok(Wait::Regions(regions))
    }

    fn set_interrupts(
        &mut self,
        handles: Vec<OwnedFd>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Result<(), Errno> {
        let [_, flags, kind, start, count] = parse::<[u32; 5]>(body_of(&self.message))?;
        let interrupts = &mut self.function.interrupts;
        let all = 0..u32::from(interrupts.count());
        match (flags, count) {
            (TRIGGER_NOTHING, 0) if kind != MSIX => {}
            (TRIGGER_EVENTFD, 1) if kind == ERROR => {}
            (TRIGGER_NOTHING, 0) => {
                all.for_each(|vector| interrupts.connect(vector as usize, None))
            }
            (TRIGGER_EVENTFD, _)
                if kind == MSIX
                    && start.checked_add(count).is_some_and(|end| end <= all.end)
                    && [0, count as usize].contains(&handles.len()) =>
            {
                let kept = handles.into_iter().map(|it| self.channel.handles.keep(it, port));
                let kept = kept.collect::<io::Result<Vec<_>>>();
                let mut handles = kept.map_err(|error| cannot_keep(error, warnings))?.into_iter();
                (start..start + count)
                    .for_each(|vector| interrupts.connect(vector as usize, handles.next()));
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }
}
