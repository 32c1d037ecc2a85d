//! The two trusted processes: the supervisor, and the router with its workers.

#![forbid(unsafe_code)]

pub mod control;
mod protocol;
pub mod supervisor;
pub mod worker;
