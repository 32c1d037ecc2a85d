//! Keeps other hosts from writing a namespace, by a Write Exclusive reservation (NVMe 1.4, 8.8).

use anyhow::{Context as _, ensure};
use vblk_nvme::{self as nvme, PAGE_BYTES};
use vblk_os::Slice;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::queue::Data;
use super::{Connection, execute};
use crate::server::HAS_A_WRITER;

/// In the controller's ONCS, and the place and the bit of Write Exclusive in the namespace's RESCAP.
pub const SUPPORTED: u16 = 1 << 5;
pub const CAPABILITIES_AT: usize = 31;
pub const CAN_WRITE_EXCLUSIVE: u8 = 1 << 1;
pub const CONFLICT: nvme::Status = nvme::Status(0x083);

/// Opcodes (6.10, 6.11, 6.13).
const REGISTER: u8 = 0x0d;
const REPORT: u8 = 0x0e;
const ACQUIRE: u8 = 0x11;
/// In dword 10 of those.
const UNREGISTER: u32 = 1;
const PREEMPT_AND_ABORT: u32 = 2;
const WRITE_EXCLUSIVE: u32 = 1 << 8;
/// In dword 11 of a report: hosts on a fabric have long identifiers.
const EXTENDED: u32 = 1;

/// One entry of an extended report, whose header is as long.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Registrant {
    controller: U16,
    /// The lowest bit says that it holds the reservation.
    status: u8,
    at_3: [u8; 5],
    key: U64,
    at_16: [u8; 48],
}

const _: () = assert!(size_of::<Registrant>() == 64);

/// The data of a registration or an acquisition: our current key, and a new one or another's.
fn keys(keys: [u64; 2]) -> std::io::Result<Data> {
    let data = Slice::anonymous(size_of_val(&keys))?;
    data.store(0, &keys.map(U64::new));
    Ok(Data::ToController(data))
}

impl Connection {
    /// Returns false for a conflict.
    async fn try_command(
        &mut self,
        opcode: u8,
        dwords: [u32; 2],
        data: Data,
    ) -> anyhow::Result<bool> {
        let command = nvme::Command::new(opcode, self.namespace, dwords);
        let status = execute(&self.site, &mut self.io, command, data).await?.status();
        let is_done = status.code() == nvme::Status::SUCCESS;
        ensure!(is_done || status.code() == CONFLICT, "reserving it failed: {status}");
        Ok(is_done)
    }

    async fn holder(&mut self) -> anyhow::Result<u64> {
        let page = Slice::anonymous(PAGE_BYTES)?;
        let dwords = u32::try_from(PAGE_BYTES / 4 - 1)?;
        self.try_command(REPORT, [dwords, EXTENDED], Data::FromController(page.clone())).await?;
        let entries = (0..PAGE_BYTES).step_by(size_of::<Registrant>()).skip(1);
        let holder = entries.map(|at| page.load::<Registrant>(at)).find(|it| it.status & 1 != 0);
        Ok(holder.context(HAS_A_WRITER)?.key.get())
    }

    /// With `may_preempt`, a holder loses the reservation and its commands in flight.
    pub async fn reserve(&mut self, key: u64, may_preempt: bool) -> anyhow::Result<()> {
        self.try_command(REGISTER, [0, 0], keys([0, key])?).await?;
        if !self.try_command(ACQUIRE, [WRITE_EXCLUSIVE, 0], keys([key, 0])?).await? {
            ensure!(may_preempt, HAS_A_WRITER);
            let (action, holder) = (WRITE_EXCLUSIVE | PREEMPT_AND_ABORT, self.holder().await?);
            ensure!(
                self.try_command(ACQUIRE, [action, 0], keys([key, holder])?).await?,
                HAS_A_WRITER
            );
        }
        self.key = Some(key);
        Ok(())
    }

    /// Gives the reservation back, so that any host can write after an orderly stop.
    pub async fn release(&mut self) -> anyhow::Result<()> {
        if let Some(key) = self.key.take().filter(|_| self.io.in_flight == 0) {
            self.try_command(REGISTER, [UNREGISTER, 0], keys([key, 0])?).await?;
        }
        Ok(())
    }
}
