//! What the controller says of itself and of its namespace (5.15).

use vblk_nvme::command::admin::NAMESPACE_NOTICES;
use vblk_nvme::identify::{self, Format};
use vblk_nvme::{ALL_NAMESPACES, Command, PAGE_BYTES, Status, fabrics};
use zerocopy::{FromZeros, IntoBytes};

use super::controller::VERSION;
use super::events::{LOGGED_ERRORS, MAX_REQUESTS};
use super::features::WARNING_KELVIN;
use super::namespace::NAMESPACE;
use super::{Controller, Outcome, Transport, dword};
use crate::Disk;

pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

/// A field that holds `text`, and then `filler`.
pub fn padded<const N: usize>(text: &str, filler: u8) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(filler))
}

/// The name of the subsystem that a disk with this UUID is.
pub fn nqn(uuid: u128) -> String {
    format!("nqn.2014-08.org.nvmexpress:uuid:{}", uuid::Uuid::from_u128(uuid))
}

impl Controller {
    pub(super) fn identify(&self, command: &Command, disk: &Disk) -> Outcome<Vec<u8>> {
        let (what, id) = (dword(command, 0) & 0xff, command.namespace.get());
        let mut data = match (what, id) {
            (identify::CONTROLLER, _) => self.describe(disk).as_bytes().to_vec(),
            _ if self.profile.transport == Transport::Discovery => {
                return Err(Status::INVALID_FIELD);
            }
            (identify::NAMESPACE, NAMESPACE) => self.describe_namespace(disk).as_bytes().to_vec(),
            (identify::ACTIVE_NAMESPACES, 0) => NAMESPACE.to_le_bytes().to_vec(),
            (identify::ACTIVE_NAMESPACES, _) if id < ALL_NAMESPACES - 1 => Vec::new(),
            (identify::NAMESPACE_IDS, NAMESPACE) => {
                [&[identify::UUID, 16, 0, 0][..], &disk.uuid.to_be_bytes()].concat()
            }
            (identify::NAMESPACE | identify::ACTIVE_NAMESPACES | identify::NAMESPACE_IDS, _) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            _ => return Err(Status::INVALID_FIELD),
        };
        data.resize(PAGE_BYTES, 0);
        Ok(data)
    }

    fn describe(&self, disk: &Disk) -> identify::Controller {
        use identify::Controller as It;
        let (mut it, transport) = (It::new_zeroed(), self.profile.transport);
        (it.serial, it.model) = (padded(&disk.serial, b' '), padded("vblk", b' '));
        (it.firmware, it.version, it.id) = (padded(FIRMWARE, b' '), VERSION.into(), self.id.into());
        let pages = self.profile.max_transfer as usize / PAGE_BYTES;
        it.max_transfer = pages.ilog2().try_into().expect("a small power");
        (it.abort_limit, it.event_limit) = (3, MAX_REQUESTS - 1);
        (it.error_limit, it.log_attributes) = (LOGGED_ERRORS - 1, It::LONG_LOGS);
        it.sgl_support = It::SGLS.into();
        if transport == Transport::Pci {
            (it.vendor, it.subsystem_vendor) = (super::VENDOR.into(), super::VENDOR.into());
            it.optional_admin = It::DOORBELL_BUFFERS.into();
        } else {
            it.sgl_support |= It::SGL_OFFSETS;
            (it.attributes, it.keep_alive_granularity) =
                (It::LONG_HOST_ID_AND_TRAFFIC_KEEPS_ALIVE.into(), 1.into());
            it.max_commands = self.profile.max_entries.into();
        }
        if transport == Transport::Discovery {
            (it.kind, it.subsystem) = (It::DISCOVERY, padded(fabrics::DISCOVERY_NQN, 0));
            return it;
        }
        if let Transport::Fabric { inline } = transport {
            it.max_descriptors = 1;
            it.capsule_sizes = [(64 + inline) / 16, 1].map(Into::into);
        }
        // A disk can have a controller on each of its endpoints. Only for such a namespace does Linux
        // repeat a command without limit, which a write that waits for space relies on.
        it.sharing = It::SEVERAL_CONTROLLERS;
        (it.kind, it.subsystem) = (It::IO, padded(&nqn(disk.uuid), 0));
        it.log_attributes |= It::HEALTH_BY_NAMESPACE_AND_EFFECTS_LOG;
        (it.optional_events, it.firmware_slots) =
            (NAMESPACE_NOTICES.into(), It::ONE_READ_ONLY_SLOT);
        it.kelvin_limits = [WARNING_KELVIN, WARNING_KELVIN + 30].map(Into::into);
        (it.entry_sizes, it.namespaces) = ([0x66, 0x44], NAMESPACE.into());
        it.optional_nvm = (It::COMPARE | It::DATASET_MANAGEMENT | It::WRITE_ZEROES).into();
        it.volatile_cache = It::CACHE_AND_FLUSH_OF_ALL;
        it
    }

    fn describe_namespace(&self, disk: &Disk) -> identify::Namespace {
        use identify::Namespace as It;
        let (mut it, blocks) = (It::new_zeroed(), disk.size / u64::from(disk.block_size));
        (it.blocks, it.capacity, it.in_use) = (blocks.into(), blocks.into(), blocks.into());
        let block_shift = disk.block_size.ilog2().try_into().expect("a small power");
        it.formats[0] = Format { metadata_bytes: 0.into(), block_shift, performance: 0 };
        it.sharing = 1;
        it.deallocation = if disk.unmaps { It::ZEROES_DEALLOCATE } else { 0 };
        it.attributes = if disk.read_only { It::WRITE_PROTECTED } else { 0 };
        it.unique_ids[..16].copy_from_slice(&disk.uuid.to_be_bytes());
        let unit = u16::try_from(disk.granularity / disk.block_size).unwrap_or(1 << 15).max(1);
        (it.features, it.preferred) = (It::HAS_PREFERENCES, [(unit - 1).into(); 5]);
        // A file's pages are no reason to cut requests.
        if disk.granularity as usize > PAGE_BYTES {
            it.optimal_boundary = unit.into();
        }
        it
    }
}
