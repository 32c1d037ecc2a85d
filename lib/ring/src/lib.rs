//! Shared-memory rings, their messages and the wake protocol.
