//! The supervisor's process, and its control socket.

#![forbid(unsafe_code)]

pub mod console;
pub mod control;
pub mod drive_server;
mod record;
mod socket_file;
pub mod supervisor;
pub mod terminal;
