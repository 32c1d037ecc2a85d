//! One harness for each parser. The targets in `fuzz/targets` and the seeded tests both call them.
//!
//! A harness reads its bytes as choices: how to damage something that is valid, and what to do
//! next. It runs the real code on one thread and without a clock, and panics if that code hangs,
//! takes too much memory or breaks a rule. It returns whether the input got past the first checks,
//! so that a test can tell that it tests something.

#![cfg(target_os = "linux")]

mod bpf;
mod damage;
mod front;
mod image;
mod input;
#[cfg(test)]
mod limits;
mod luks;
mod mirror;
mod nbd;
mod nvme;
mod nvme_tcp;
mod pool;
mod ring;
mod store;
mod stripe;
mod vfio_user;
mod vhost_user;

pub use bpf::bpf;
pub use luks::luks;
pub use mirror::mirror;
pub use nbd::nbd;
pub use nvme_tcp::nvme_tcp;
pub use pool::pool;
pub use ring::ring;
pub use stripe::stripe;
pub use vfio_user::vfio_user;
pub use vhost_user::vhost_user;

/// The most heap that one input may cost, the harness's own included.
const MAX_HEAP: u64 = 16 << 20;

fn in_bounded_memory(bytes: &[u8], run: impl FnOnce(&mut input::Input) -> bool) -> bool {
    let mut reached = false;
    let heap = allocation_counter::measure(|| reached = run(&mut input::Input(bytes)));
    assert!(heap.bytes_max <= MAX_HEAP, "it took {} bytes of heap", heap.bytes_max);
    reached
}

fn memory(len: usize) -> vblk_os::Slice {
    vblk_os::Slice::anonymous(len).unwrap()
}
