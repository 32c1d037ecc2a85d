//! The pool's maps and counts, as far as they are in memory.
//!
//! Nothing here waits. An operation that needs a block which is not cached stops with
//! [`Snag::Miss`] at a point where everything is consistent, and is simply run again once the
//! block is there. So an I/O error never leaves a change half made.
//!
//! No block that the last checkpoint can reach is ever overwritten: a change goes to a copy in
//! another place, and a cluster that is released stays held until the next checkpoint.

mod branch;
mod cache;
mod compare;
mod directory;
mod reclaim;
mod release;
mod space;
mod stock;
mod tally;
mod tree;
mod view;
mod volumes;

use std::cell::Cell;
use std::collections::BTreeSet;

use vblk_function::store::{Block, Uuid};

pub use cache::{Cache, Words};
pub use space::Purpose;
pub use tally::Tally;
pub use tree::Tree;
pub use view::View;
pub use volumes::Run;

use crate::format::{Header, Layout, Pointer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snag {
    Miss(Pointer, [u8; 8]),
    NoSpace,
    /// Too few free clusters are ready for this purpose. The number is how many are needed.
    Unprepared(Purpose, usize),
    Damaged,
}

/// The most nodes that one change can copy or make: a path in a map and one in the directory.
const ONE_CHANGE: isize = 8;

/// How many free clusters an operation must find. The tiers keep a full pool able to finish
/// the writes that it has begun, and always able to give space back.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// A change that the log shows to have fitted.
    Replay = 0,
    /// A change that takes no more space once it is checkpointed.
    Release = ONE_CHANGE,
    Change = 2 * ONE_CHANGE,
    Data = 3 * ONE_CHANGE,
}

pub struct Metadata {
    pub layout: Layout,
    pub cache: Cache,
    pub volumes: directory::Directory,
    /// That of the last checkpoint.
    pub generation: u64,
    pub features: u16,
    /// See [`Header::has_filled_homes`].
    pub has_filled_homes: bool,
    /// What replaying the changes of counts since the last checkpoint would take: about a
    /// microsecond each.
    pub effort: u64,
    /// Blocks of the space map that the operation which has just missed needs as well.
    pub further_misses: Cell<Vec<Pointer>>,
    space: u64,
    directory: Tree,
    /// Those whose entry in the directory is out of date. Their leaves are dirty already.
    changed_volumes: BTreeSet<usize>,
    /// Clusters that have no reference and yet are not free: being filled or punched, kept for a
    /// view, or in `released` or `released_nodes`.
    held: BTreeSet<u64>,
    released: Vec<u64>,
    /// These are not punched, but become spares for later nodes.
    released_nodes: Vec<u64>,
    stock: stock::Stock,
    /// Clusters that a volume has let go of since the last checkpoint, and a clone may still have.
    left: BTreeSet<u64>,
    /// Free, and still taking space below.
    unpunched: BTreeSet<u64>,
    viewer: Option<view::Viewer>,
    /// Where the search for a free cluster goes on, for each [`space::Purpose`].
    cursors: [u64; 2],
}

impl Metadata {
    /// The volumes are still to be read, with [`Self::read_volumes`].
    pub fn new(uuid: Uuid, layout: Layout, generation: u64, header: &Header) -> Self {
        let mut stock = stock::Stock::default();
        stock.spares.extend(header.spares.iter().map(|it| it.get()));
        stock.spares.retain(|cluster| layout.is_usable(*cluster));
        Self {
            layout,
            cache: Cache::new(uuid),
            volumes: directory::Directory::default(),
            generation,
            features: 0,
            has_filled_homes: header.has_filled_homes != 0,
            effort: 0,
            further_misses: Cell::default(),
            space: header.space.get(),
            directory: Tree {
                root: Pointer(header.directory.get()),
                depth: header.directory_depth.get(),
            },
            changed_volumes: BTreeSet::new(),
            held: BTreeSet::new(),
            released: Vec::new(),
            released_nodes: Vec::new(),
            stock,
            left: BTreeSet::new(),
            unpunched: BTreeSet::new(),
            viewer: None,
            cursors: [0, layout.first_for_nodes()],
        }
    }

    /// Takes on the clusters that a larger child has added. A space map that was never written
    /// there says that they are free.
    pub fn grow(&mut self, layout: Layout) {
        self.layout = layout;
        self.cursors[Purpose::Node as usize] = layout.first_for_nodes();
    }

    fn stamp(&self) -> u64 {
        Pointer::stamp_of(self.generation + 1)
    }

    /// Begins a checkpoint: returns its header. Nothing may change until [`Self::checkpointed`].
    pub fn checkpoint(&mut self, mut block: Block) -> Block {
        self.store_volumes();
        block.generation = (self.generation + 1).into();
        block.features = self.features.into();
        let mut spares = self.spares_to_list();
        block.set_body(&Header {
            has_filled_homes: u64::from(self.has_filled_homes).into(),
            spares: std::array::from_fn(|_| spares.next().unwrap_or(0).into()),
            cluster_size: self.layout.cluster_size.into(),
            log_blocks: self.layout.log_blocks.into(),
            clusters: self.layout.clusters.into(),
            space: self.space.into(),
            directory: self.directory.root.0.into(),
            directory_depth: self.directory.depth.into(),
            volumes: u32::try_from(self.volumes.len()).expect("at most MAX_VOLUMES").into(),
        });
        block
    }

    /// The checkpoint is durable.
    pub fn checkpointed(&mut self) {
        self.generation += 1;
        self.effort = 0;
        self.cache.mark_clean();
        self.settle_releases();
    }
}
