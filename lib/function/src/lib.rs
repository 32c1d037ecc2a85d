//! The kit that vblk functions are written with.
