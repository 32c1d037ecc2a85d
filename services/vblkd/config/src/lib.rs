//! Reads and validates a vblk config.
//!
//! [`Config::load`] returns a graph that has passed every check that needs no disk, or an
//! [`Error`] that shows the line and the fix. `load.rs` lists the steps, and `docs/config.md` the
//! rules.

#![forbid(unsafe_code)]

mod claims;
mod disk;
mod error;
mod graph;
mod kinds;
mod link;
mod load;
mod lookup;
mod name;
mod net;
mod paths;
mod pci;
mod size;
mod source;
mod table;
mod url;
mod writers;

pub use error::Error;
pub use graph::{
    Address, Cache, Config, Crypt, Disk, Edge, File, Function, Kind, Mirror, Node, Nvme, Place,
    Remote, Slice, Snap, Stripe, Target,
};
pub use load::{MAX_NODES, run_dir_of};
pub use name::check_name;
pub use pci::parse_pci_address;
pub use size::{format_size, parse_size};
