//! The supervisor's process. It opens every file and socket, starts the router and the functions
//! with only their own handles, and starts them again when they die. It touches no I/O.
//!
//! The crate `vblk-supervisor-core` makes every decision. Here `executor` carries those out,
//! `control` turns calls into requests, and `run` has what a run needs around it.

#![forbid(unsafe_code)]

pub mod console;
pub mod control;
pub mod drive_server;
mod executor;
mod keys;
mod record;
mod run;
mod socket_file;
pub mod terminal;

pub use executor::{check_classifiers, probe, qemu_nbd, qemu_vfio_user, qemu_vhost_user, quoted};
pub use keys::Passphrase;
pub use run::{
    HYPERVISOR_SCHEME, Job, Preview, ROOT_SCHEME, above, amend, open_for, run, run_bare,
};
pub use vblk_supervisor_core::{
    Amendment, Changes, Endpoints, Face, NodeStatus, ProcessStatus, Status,
};
