//! The two trusted processes: the supervisor, and the router with its workers.

#![forbid(unsafe_code)]

pub mod console;
pub mod control;
pub mod drive_server;
mod protocol;
mod record;
mod socket_file;
pub mod supervisor;
pub mod terminal;
pub mod worker;
