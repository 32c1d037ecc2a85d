//! The supervisor and the router process.
