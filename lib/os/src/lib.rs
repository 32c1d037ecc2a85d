//! What vblk needs from an operating system.
