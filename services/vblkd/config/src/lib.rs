//! Reads and validates a vblk config.
//!
//! [`Config::load`] returns a graph that has passed every check that needs no disk, or an
//! [`Error`] that shows the line and the fix. `load.rs` lists the steps, and `docs/config.md` the
//! rules.

#![forbid(unsafe_code)]

mod claims;
mod config;
mod disk;
mod error;
mod graph;
mod identity;
mod kinds;
mod layer;
mod link;
mod load;
mod lookup;
mod name;
mod net;
mod paths;
mod pci;
mod size;
mod source;
mod sources;
mod table;
mod text;
mod url;
mod volumes;
mod writers;

pub use config::Config;
pub use disk::{DISK_KEYS, ValueType};
pub use error::{Error, Fault, suggest};
pub use graph::{Address, Disk, Edge, File, Function, Kind, Node, Nvme, Place, Remote, Target};
pub use kinds::MAX_FILE_BYTES;
pub use layer::{Children, Header, Key, Layer, LayerKind, Window};
pub use load::{MAX_NODES, run_dir_of};
pub use name::check_name;
pub use paths::Home;
pub use pci::parse_pci_address;
pub use size::{format_size, parse_size};
pub use source::MAX_WORKERS;
pub use source::Source;
pub use sources::{MAIN, Sources};
pub use table::{Entry, Table};
