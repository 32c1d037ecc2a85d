//! The controller's registers (3.1), as byte offsets into BAR 0, and their fields.

use core::time::Duration;

pub const CAPABILITIES: usize = 0x00;
pub const VERSION: usize = 0x08;
pub const CONFIGURATION: usize = 0x14;
pub const STATUS: usize = 0x1c;
pub const ADMIN_QUEUE_SIZES: usize = 0x24;
pub const ADMIN_SUBMISSION_QUEUE: usize = 0x28;
pub const ADMIN_COMPLETION_QUEUE: usize = 0x30;
/// Each queue pair has two, a stride apart: the submission tail and then the completion head.
pub const DOORBELLS: usize = 0x1000;

/// What any register of a device that has gone reads as.
pub const GONE: u32 = u32::MAX;

/// CAP (3.1.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    fn field(self, shift: u32, mask: u16) -> u16 {
        u16::try_from(self.0 >> shift & u64::from(mask)).unwrap_or_default()
    }

    /// MQES.
    pub fn max_queue_entries(self) -> u32 {
        u32::from(self.field(0, 0xffff)) + 1
    }

    /// TO: how long the controller may take to become ready, or to stop being so.
    pub fn timeout(self) -> Duration {
        Duration::from_millis(500) * self.field(24, 0xff).into()
    }

    /// DSTRD, in bytes.
    pub fn doorbell_stride(self) -> usize {
        4 << self.field(32, 0xf)
    }

    /// The first bit of CSS.
    pub fn has_nvm_commands(self) -> bool {
        self.field(37, 1) != 0
    }

    /// MPSMIN, in bytes.
    pub fn min_page_bytes(self) -> usize {
        4096 << self.field(48, 0xf)
    }
}

/// CC (3.1.5).
pub mod configuration {
    pub const ENABLE: u32 = 1;
    /// The command set, the page size and the arbitration.
    pub const OPTIONS: u32 = 0x3ff0;
    pub const DEFINED: u32 = 0x00ff_fff1;
    pub const SHUTDOWN_NORMAL: u32 = 1 << 14;
    pub const SHUTDOWN: u32 = 3 << 14;
    /// 64-byte submissions and 16-byte completions. The fields left at zero choose the NVM
    /// command set, 4 KiB pages and round-robin arbitration.
    pub const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
}

/// CSTS (3.1.6).
pub mod status {
    pub const READY: u32 = 1;
    pub const FATAL: u32 = 1 << 1;
    pub const SHUTTING_DOWN: u32 = 1 << 2;
    pub const SHUTDOWN_COMPLETE: u32 = 2 << 2;
    pub const SHUTDOWN: u32 = 3 << 2;
}
