//! The table of the kinds of node that vblk's own functions serve.
