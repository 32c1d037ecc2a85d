//! The harness for black-box tests and benchmarks: it runs the real executable and talks to it as
//! users do, through libblkio, NBD, a Linux guest and command-line tools.
//!
//! A broken expectation panics, and the output of every process involved is shown. Every wait has
//! a deadline, and only processes that the harness started are ever signalled.

pub mod bench;
mod cable;
mod ceph;
pub mod classifier;
mod data;
mod death;
mod forks;
mod guest;
mod initramfs;
mod lab;
mod load;
mod mirror;
mod nbd;
mod nvme_disk;
pub mod nvme_host;
mod process;
mod procfs;
mod stack;
mod terminal;
mod tool;
mod traffic;
pub mod vfio_user;
mod vhost;
pub mod virtio;
mod wait;

pub use cable::{Cable, Tamper};
pub use ceph::Ceph;
pub use data::{KIB, MIB, assert_same, assert_says, contains, noise};
pub use death::die_after;
pub use forks::ForkGuard;
pub use guest::{Guest, Machine};
pub use initramfs::copy_modules;
pub use lab::{Drive, Lab};
pub use load::{Device, Load, Model};
pub use mirror::{data_on, leg_size, strip_sums, strip_sums_from};
pub use nbd::{Nbd, reserve_port};
pub use nvme_disk::NvmeDisk;
pub use process::{Outcome, Process};
pub use procfs::{Activity, Proc, allows_namespaces};
pub use rustix::process::Signal;
pub use stack::Stack;
pub use terminal::Terminal;
pub use tool::{Tool, cache as tools_cache, locate, tool};
pub use vhost::{Op, Vhost};
pub use wait::{DEADLINE, wait_for, wait_until};
