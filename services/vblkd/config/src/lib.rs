//! Reads and validates a vblk config.
