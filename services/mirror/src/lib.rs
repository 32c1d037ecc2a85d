//! The mirroring function.
