//! The NVMe driver, without an operating system: registers, DMA memory, interrupts and time are
//! passed in through [`Platform`].
//!
//! One thread looks after the [`Controller`], and each worker owns a [`Queue`]. What must stay true:
//! - nothing that the drive says is believed unchecked, and every wait for it ends;
//! - no doorbell is rung during a reset (`controller.rs`);
//! - a request is answered only when the drive has let go of its memory. So a drive that fails
//!   answers nothing more: whoever owns the memory must first cut the drive off.
//!
//! Section numbers are those of the NVM Express Base Specification 1.4.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod admin;
mod controller;
mod describe;
mod memory;
mod pair;
pub mod partition;
mod platform;
mod pointer;
mod power;
mod queue;
mod request;
mod upkeep;

use vblk_nvme::Status;

pub use controller::Controller;
pub use describe::{Drive, Health, Namespace, Unusable};
pub use memory::{MAX_QUEUES, memory_bytes};
pub use platform::{Clock, Dma, Interrupts, Platform, Registers, Witness};
pub use pointer::Run;
pub use power::{Stopped, stop};
pub use queue::Queue;
pub use request::{Request, Volume};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the drive is gone")]
    Gone,
    #[error("the drive has stopped answering")]
    Silent,
    #[error("the drive did not {0} in time")]
    Slow(&'static str),
    #[error("the drive cannot be used: {0}")]
    Unsupported(&'static str),
    #[error("the drive refused admin command {opcode:#04x}: {status}")]
    Refused { opcode: u8, status: Status },
    #[error("the drive is being reset; try again")]
    Resetting,
    #[error("the drive reports a fatal error")]
    Fatal,
    #[error("a flush failed, so writes may be lost: {0}")]
    FlushFailed(Status),
    #[error("the drive {0}, so the writes in its cache may be lost")]
    CacheLost(&'static str),
    #[error("another drive has taken its place")]
    Replaced,
    #[error("namespace {0} has been removed, shrunk or formatted")]
    NamespaceChanged(u32),
}
