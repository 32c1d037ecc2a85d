//! The router's process.

#![forbid(unsafe_code)]

pub mod worker;
