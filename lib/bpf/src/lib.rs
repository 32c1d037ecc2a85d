//! Runs eBPF (RFC 9669) straight from `clang -target bpf -c`.
//!
//! There is no verifier. [`Program::load`] refuses what is wrong on its face, and [`Machine::run`]
//! checks every access and counts every instruction. No object and no program can make either
//! panic, hang or take memory without bound.
//!
//! A program reaches its context, its stack, its constants and its maps. A map is a writable global
//! variable, whose memory the caller supplies.

#![forbid(unsafe_code)]

mod address;
mod alu;
mod data;
mod decode;
mod elf;
mod error;
#[cfg(feature = "forge")]
pub mod forge;
mod link;
mod listing;
mod machine;
mod memory;
mod op;
mod program;
mod slot;
mod spell;

pub use data::Map;
pub use error::Error;
pub use machine::{Exit, Machine, Trap};
pub use program::Program;

/// In bytes, with any debug information.
pub const MAX_OBJECT: usize = 1 << 20;
/// In all functions together. Loading a 64-bit number or an address takes two.
pub const MAX_INSTRUCTIONS: usize = 4096;
pub const MAX_MAPS: usize = 16;
/// In all maps together.
pub const MAX_MAP_BYTES: usize = 16 << 20;
/// The entry function counts as one.
pub const MAX_CALL_DEPTH: usize = 8;
/// The stack of each call.
pub const FRAME_BYTES: usize = 512;
