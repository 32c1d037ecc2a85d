//! The kinds of node that vblk's own functions serve.
//!
//! Each service describes its kind once, as a [`LayerKind`]. Everything outside the service goes
//! by the [`Layer`] that the kind makes of a node's table, and never by the kind's name.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use crate::error::Fault;
use crate::paths::Home;
use crate::table::Table;

/// One kind of node.
#[derive(Clone, Copy)]
pub struct LayerKind {
    /// The `KIND` of `[KIND.NAME]`, and the role that its process is started with.
    pub name: &'static str,
    /// Reads one node's table. It must allow the key `on`, whose value is read for it.
    pub parse: fn(&Table, &Home) -> Result<Layer, Fault>,
    /// The `main` of its process, which is given its role.
    pub run: fn(&str) -> anyhow::Result<()>,
}

impl fmt::Debug for LayerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for LayerKind {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// All that anyone outside a service needs to know of one of its nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    /// [`LayerKind::name`].
    pub kind: &'static str,
    /// The service's own typed settings, serialised. Its process is started with these.
    pub settings: Value,
    /// Its process sees the data of reads and writes, and so gets an upper and a lower pool.
    pub changes_data: bool,
    /// Set if the router is to check its data: the size of the table of sums that the two share.
    pub sums_bytes: Option<usize>,
    pub header: Header,
    pub children: Children,
    /// Where its data lies unchanged in each child, if it does.
    pub window: Option<Window>,
    /// It uses only its window of its child, so other nodes may write to the rest.
    pub is_a_part: bool,
    /// Set if it opens with a passphrase or a key.
    pub key: Option<Key>,
    /// Set for a pool, whose exports have names: the volumes to make or grow, with their sizes.
    pub volumes: Option<BTreeMap<String, u64>>,
    /// The settings under which it would show other data, as text. If this differs between two
    /// configs, they have two different nodes.
    pub identity: String,
    /// It writes to its child only for its parents, so it is read-only if they all are.
    pub follows_readers: bool,
    /// It keeps copies of its child's data, which a write that went past it would leave stale.
    pub keeps_copies: bool,
    /// What `vblk check` prints about it, besides its volumes.
    pub facts: Vec<String>,
}

impl Layer {
    /// A layer that has one child, and none of the other properties.
    pub fn new(kind: &'static str, settings: &impl Serialize) -> Self {
        let settings = serde_json::to_value(settings).expect("settings are plain data");
        Self { kind, settings, ..Self::default() }
    }

    /// The window of a layer that uses nothing else of its child.
    pub fn part(&self) -> Option<Window> {
        self.window.filter(|_| self.is_a_part)
    }
}

/// What a layer stores on its children to know them again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Header {
    #[default]
    None,
    /// Key slots. They may be overwritten from outside, by a restore of the ciphertext.
    Key,
    /// The header of a store that only this layer may write.
    Store,
}

/// What a layer's children are to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Children {
    /// Each has all of the data, so any one suffices, and they may change.
    Copies,
    /// Each has a part of the data: they are a fixed set, in any order.
    Parts,
    #[default]
    One,
}

/// A range of a child's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub offset: u64,
    /// Without one, it reaches to the end of the child.
    pub size: Option<u64>,
}

impl Window {
    pub fn range(self) -> Range<u64> {
        self.offset..self.size.map_or(u64::MAX, |size| self.offset + size)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Key {
    /// Without one, the passphrase is asked for.
    pub file: Option<PathBuf>,
}
