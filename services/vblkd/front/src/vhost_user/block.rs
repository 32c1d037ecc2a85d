//! The virtio block device (§5.2): its features, its configuration and what its requests mean.
//!
//! Nothing here has state, so a new router offers a running guest just what the old one did.

use vblk_ring::{Op, Status};
use vhost::vhost_user::VhostUserVirtioFeatures;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::chain::{Chain, HEADER_LEN};
use crate::Disk;

/// Requests count in these whatever the block size (§5.2.6).
const SECTOR: u32 = 512;
const PAGE: u32 = 4096;
/// The size that QEMU and cloud-hypervisor give a queue unless they are told another.
pub const USUAL_QUEUE_SIZE: u16 = 128;
/// No chain may be longer than its queue (§2.7.5.3.1), and each has a header and a status. A VMM
/// reads this before it says how long its queues are. Linux puts a chain into the queue itself when
/// it has no memory for an indirect table, and waits for ever if it does not fit.
const MAX_SEGMENTS: u32 = USUAL_QUEUE_SIZE as u32 - 2;
/// For a discard or a write-zeroes.
const MAX_RANGE_SECTORS: u32 = (1 << 30) / SECTOR;

/// §5.2.6
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Code {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

pub fn status_code(status: Status) -> Code {
    if status == Status::Ok { Code::Ok } else { Code::IoError }
}

#[derive(Clone, Copy, Default)]
pub struct Features(pub u64);

impl Features {
    /// Those that are not offered, and would change what the rings mean.
    pub const INCOMPATIBLE: u64 = 1 << VIRTIO_F_RING_PACKED | 1 << VIRTIO_F_ACCESS_PLATFORM;

    /// `CONFIG_WCE` is left out because the VMM does not repeat the guest's choice after a
    /// reconnect. `SIZE_MAX` is left out because there is no such limit, and SeaBIOS before
    /// 1.16.3 keeps its product with `seg_max` in 16 bits of sectors.
    pub fn offered(disk: &Disk) -> Self {
        let always = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_MQ,
        ];
        let rights: &[u32] = match disk.read_only {
            true => &[VIRTIO_BLK_F_RO],
            false => &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES],
        };
        let vhost = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        Self(always.iter().chain(rights).fold(vhost, |all, bit| all | 1 << bit))
    }

    pub fn event_idx(self) -> bool {
        self.0 & 1 << VIRTIO_RING_F_EVENT_IDX != 0
    }

    /// §5.2.6.2: a driver that cannot flush is owed stable writes.
    pub fn write_through(self) -> bool {
        self.0 & 1 << VIRTIO_BLK_F_FLUSH == 0
    }

    /// "Ring states": a client without protocol features has no way to enable a ring.
    pub fn enables_rings(self) -> bool {
        self.0 & VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits() != 0
    }
}

/// §5.2.4
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry: [u8; 4],
    blk_size: U32,
    physical_block_exp: u8,
    alignment_offset: u8,
    min_io_size: U16,
    opt_io_size: U32,
    writeback: u8,
    unused0: u8,
    num_queues: U16,
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
    max_write_zeroes_sectors: U32,
    max_write_zeroes_seg: U32,
    write_zeroes_may_unmap: u8,
    unused1: [u8; 3],
}
const _: () = assert!(size_of::<Config>() == 60);

/// Fills `into` from `offset` in the configuration space, which is zero past the fields we know.
pub fn read_config(disk: &Disk, offset: usize, into: &mut [u8]) {
    // A whole cluster as the physical block would be more than file systems accept.
    let blocks_per_page = (disk.granularity.min(PAGE) / disk.block_size.max(SECTOR)).max(1);
    let physical_block_exp = u8::try_from(blocks_per_page.ilog2()).unwrap_or(0);
    let config = Config {
        capacity: (disk.size / u64::from(SECTOR)).into(),
        seg_max: MAX_SEGMENTS.into(),
        blk_size: disk.block_size.into(),
        physical_block_exp,
        min_io_size: (1 << physical_block_exp).into(),
        writeback: 1,
        num_queues: disk.queues.into(),
        max_discard_sectors: MAX_RANGE_SECTORS.into(),
        max_discard_seg: 1.into(),
        discard_sector_alignment: (disk.granularity / SECTOR).into(),
        max_write_zeroes_sectors: MAX_RANGE_SECTORS.into(),
        max_write_zeroes_seg: 1.into(),
        write_zeroes_may_unmap: 1,
        ..Config::new_zeroed()
    };
    let mut bytes = config.as_bytes().iter().skip(offset);
    into.fill_with(|| bytes.next().copied().unwrap_or(0));
}

/// §5.2.6
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    _reserved: U32,
    sector: U64,
}
const _: () = assert!(size_of::<Header>() == HEADER_LEN);

/// The data of a discard or a write-zeroes (§5.2.6).
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Segment {
    sector: U64,
    sectors: U32,
    flags: U32,
}
const _: () = assert!(size_of::<Segment>() == 16);

pub enum Action {
    /// The chain's data is the request's.
    Submit {
        op: Op,
        offset: u64,
        len: u64,
    },
    Answer(Code),
    /// The driver is at fault, for this reason.
    Refuse(Code, &'static str),
}

#[inline]
pub fn decode(chain: &mut Chain, disk: &Disk) -> Action {
    if let Some(flaw) = chain.flaw {
        return Action::Refuse(Code::IoError, flaw);
    }
    let header: Header = transmute!(chain.header);
    let sector = header.sector.get();
    match (header.kind.get(), chain.readable, chain.writable) {
        (VIRTIO_BLK_T_IN, 0, len) => ranged(Op::Read, sector, len),
        (VIRTIO_BLK_T_OUT, len, 0) => ranged(Op::Write, sector, len),
        (VIRTIO_BLK_T_FLUSH, ..) => {
            chain.data.clear();
            Action::Submit { op: Op::Flush, offset: 0, len: 0 }
        }
        (VIRTIO_BLK_T_GET_ID, 0, _) => {
            let mut id = [0; VIRTIO_BLK_ID_BYTES as usize];
            id.iter_mut().zip(disk.serial.bytes()).for_each(|(to, from)| *to = from);
            chain.write(&id);
            Action::Answer(Code::Ok)
        }
        (kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES), _, 0) => erase(kind, chain),
        (
            VIRTIO_BLK_T_IN
            | VIRTIO_BLK_T_OUT
            | VIRTIO_BLK_T_GET_ID
            | VIRTIO_BLK_T_DISCARD
            | VIRTIO_BLK_T_WRITE_ZEROES,
            ..,
        ) => Action::Refuse(Code::IoError, "a buffer has the wrong direction"),
        _ => Action::Refuse(Code::Unsupported, "its type is unknown"),
    }
}

fn erase(kind: u32, chain: &mut Chain) -> Action {
    const LEN: u64 = size_of::<Segment>() as u64;
    match chain.readable {
        ..LEN => return Action::Refuse(Code::IoError, "its range is incomplete"),
        LEN => {}
        _ => return Action::Refuse(Code::Unsupported, "it has more than one range"),
    }
    let mut segment = Segment::new_zeroed();
    chain.read(segment.as_mut_bytes());
    chain.data.clear();
    // §5.2.6.2
    let op = match (kind, segment.flags.get()) {
        (VIRTIO_BLK_T_DISCARD, 0) => Op::Discard,
        (VIRTIO_BLK_T_WRITE_ZEROES, 0) => Op::Zero,
        (VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => Op::Unmap,
        _ => return Action::Refuse(Code::Unsupported, "its flags are unknown"),
    };
    if segment.sectors.get() > MAX_RANGE_SECTORS {
        return Action::Refuse(Code::IoError, "its range is longer than 1 GiB");
    }
    ranged(op, segment.sector.get(), u64::from(segment.sectors.get() * SECTOR))
}

#[inline]
fn ranged(op: Op, sector: u64, len: u64) -> Action {
    if !len.is_multiple_of(SECTOR.into()) || len > u32::MAX.into() {
        return Action::Refuse(Code::IoError, "its length is no multiple of 512, or over 4 GiB");
    }
    match sector.checked_mul(SECTOR.into()).filter(|offset| offset.checked_add(len).is_some()) {
        None => Action::Refuse(Code::IoError, "its sector is out of range"),
        Some(_) if len == 0 => Action::Answer(Code::Ok),
        Some(offset) => Action::Submit { op, offset, len },
    }
}
