//! The table of the kinds of node that vblk's own functions serve.
//!
//! A new kind is its crate and one line here. The config, the supervisor and the command line learn
//! all that they need from the [`LayerKind`].

#![forbid(unsafe_code)]

use vblk_config::LayerKind;

/// In the order in which messages list them.
#[rustfmt::skip]
pub const ALL: &[LayerKind] = &[
    vblk_mirror::KIND,
    vblk_snap::KIND,
    vblk_crypt::KIND,
    vblk_slice::KIND,
    vblk_stripe::KIND,
    vblk_cache::KIND,
];

/// The kind with this name, which is also the role of its processes.
pub fn find(name: &str) -> Option<&'static LayerKind> {
    ALL.iter().find(|kind| kind.name == name)
}
