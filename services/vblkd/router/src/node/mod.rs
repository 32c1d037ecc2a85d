//! What the router keeps for each node of the graph: an enum with a variant for each role.
//!
//! A role holds its own state and says what is to happen to a request. It starts and ends none:
//! `flow.rs` does that.

mod disk;
mod driver;
mod file;
mod function;
mod parts;

use std::collections::BTreeSet;

use vblk_ring::Extent;

pub(crate) use self::disk::{Decision, Disk};
pub(crate) use self::driver::Driver;
pub use self::driver::Loan;
pub(crate) use self::file::{File, Progress};
pub use self::file::{Files, Room};
pub use self::function::Attachment;
pub(crate) use self::function::Function;
pub(crate) use self::parts::{Availability, Junction, Plan, Process};
use crate::buffers::BufferPool;
use crate::data::Lists;
use crate::edge::Edge;
use crate::request::Request;
use crate::ring::Ring;

/// The roles are boxed, so that a number which another worker serves costs two words here.
#[derive(Default)]
pub(crate) enum Node {
    /// Never set up, or removed. It fails every request.
    #[default]
    Vacant,
    /// Not set up yet, but it will be. Its requests wait, as they do for a process.
    Awaited(Box<Process>),
    File(Box<File>),
    Function(Box<Function>),
    Driver(Box<Driver>),
    Disk(Box<Disk>),
}

impl Node {
    #[inline]
    pub fn availability(&self) -> Availability {
        let unless = |has_failed| match has_failed {
            true => Availability::Failed,
            false => Availability::Serving,
        };
        match self {
            Self::Vacant => Availability::Failed,
            Self::Awaited(process) => process.availability,
            Self::File(file) => unless(file.failure.is_set()),
            Self::Disk(disk) => unless(disk.has_failed),
            Self::Function(function) => function.process.availability,
            Self::Driver(driver) => driver.process.availability,
        }
    }

    /// Has every further request fail.
    pub fn fail(&mut self) {
        match self {
            Self::Vacant => {}
            Self::Awaited(process) => process.availability = Availability::Failed,
            Self::File(file) => _ = file.failure.set(),
            Self::Disk(disk) => disk.has_failed = true,
            Self::Function(function) => function.process.availability = Availability::Failed,
            Self::Driver(driver) => driver.process.availability = Availability::Failed,
        }
    }

    /// How the start of `extent`, which is all or the rest of `request`, can be served.
    #[inline]
    pub fn plan(&mut self, request: &Request, extent: Extent, lists: &Lists) -> Plan {
        match self {
            Self::Vacant | Self::Awaited(_) => Plan::new(request.op, extent, false),
            Self::File(file) => file.plan(request, extent, lists),
            Self::Function(function) => function.plan(request, extent),
            Self::Driver(driver) => driver.plan(request, extent, lists),
            Self::Disk(disk) => disk.plan(request, extent),
        }
    }

    #[inline]
    pub fn buffers(&mut self) -> Option<&mut BufferPool> {
        match self {
            Self::Vacant | Self::Awaited(_) => None,
            Self::File(file) => Some(&mut file.bounce),
            Self::Driver(driver) => Some(&mut driver.bounce),
            Self::Function(_) | Self::Disk(_) => self.junction()?.buffers.as_mut(),
        }
    }

    /// What a node with children has.
    #[inline]
    pub fn junction(&mut self) -> Option<&mut Junction> {
        match self {
            Self::Function(function) => Some(&mut function.junction),
            Self::Disk(disk) => Some(&mut disk.junction),
            _ => None,
        }
    }

    /// What a node that a process serves has.
    #[inline]
    pub fn process(&mut self) -> Option<&mut Process> {
        match self {
            Self::Awaited(process) => Some(process),
            Self::Function(function) => Some(&mut function.process),
            Self::Driver(driver) => Some(&mut driver.process),
            _ => None,
        }
    }

    /// The ring to its process, while one is attached.
    #[inline]
    pub fn ring(&mut self) -> Option<&mut Ring> {
        self.process()?.ring.as_mut()
    }

    /// For a caller that knows the role, because it holds a request that was routed here.
    #[inline]
    pub fn expect_junction(&mut self) -> &mut Junction {
        self.junction().expect("a node with children")
    }

    /// For a caller that knows the role, because it acts on the function's word or request.
    #[inline]
    pub fn expect_function(&mut self) -> &mut Function {
        let Self::Function(function) = self else { unreachable!("a function's node") };
        function
    }
}

/// The nodes by number. Any number may be looked up: one that is not in use is vacant.
#[derive(Default)]
pub(crate) struct Nodes {
    all: Vec<Node>,
    /// Each edge as its child and its parent, so that a node's parents are found without a scan.
    edges: BTreeSet<(usize, usize)>,
    /// Stands for every number past the end of `all`. It is never replaced.
    vacant: Node,
}

impl Nodes {
    #[inline]
    pub fn get(&self, index: usize) -> &Node {
        self.all.get(index).unwrap_or(&self.vacant)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut Node {
        self.all.get_mut(index).unwrap_or(&mut self.vacant)
    }

    /// Returns the node that had this number. The new one gets its children afterwards.
    pub fn replace(&mut self, index: usize, node: Node) -> Node {
        self.set_children(index, Vec::new());
        if self.all.len() <= index {
            self.all.resize_with(index + 1, Node::default);
        }
        std::mem::replace(&mut self.all[index], node)
    }

    /// The disk with this number, which is made if there is none.
    pub fn disk(&mut self, index: usize) -> &mut Disk {
        if !matches!(self.get(index), Node::Disk(_)) {
            self.replace(index, Node::Disk(Box::default()));
        }
        let Node::Disk(disk) = self.get_mut(index) else { unreachable!("it has just been made") };
        disk
    }

    pub fn set_children(&mut self, parent: usize, children: Vec<Option<Edge>>) {
        let Some(junction) = self.all.get_mut(parent).and_then(Node::junction) else { return };
        for edge in junction.children.iter().flatten() {
            self.edges.remove(&(edge.node, parent));
        }
        self.edges.extend(children.iter().flatten().map(|edge| (edge.node, parent)));
        junction.children = children;
    }

    /// Makes sure that no request is routed to this node any more.
    pub fn cut_edges_to(&mut self, child: usize) {
        while let Some(&(_, parent)) = self.edges.range((child, 0)..=(child, usize::MAX)).next() {
            self.edges.remove(&(child, parent));
            for edge in &mut self.all[parent].expect_junction().children {
                edge.take_if(|edge| edge.node == child);
            }
        }
    }
}
