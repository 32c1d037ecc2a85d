//! The life of one node. Each role is a state machine, which moves when an event reaches it and
//! when it is *driven*: told to look whether it can take a step towards its goal. Driving a node
//! that has nothing to do is harmless.

mod deaths;
mod disk;
mod file;
mod process;
mod program;
mod retry;

use vblk_config::Kind;

pub use deaths::{Deaths, LONGEST_PAUSE};
pub use disk::Disk;
pub use file::File;
pub use process::Process;
pub use program::{Program, Programs};
pub use retry::Retry;

use crate::event::NodeEvent;
use crate::facts::Phase;
use crate::graph::{Edge, NodeId};
use crate::stack::Stack;

pub enum Role {
    File(File),
    /// A function or a driver.
    Process(Box<Process>),
    Disk(Disk),
}

impl Role {
    /// `program` is what a process of ours is started from.
    pub fn new(node: NodeId, kind: &Kind, program: &Program) -> Self {
        match kind {
            Kind::File(_) => Self::File(File::new(node)),
            Kind::Disk(_) => Self::Disk(Disk::new(node)),
            _ => Self::Process(Box::new(Process::new(node, program.clone()))),
        }
    }

    pub fn process(&self) -> Option<&Process> {
        if let Self::Process(process) = self { Some(process) } else { None }
    }

    pub fn phase(&self) -> Phase {
        match self {
            Self::File(file) => file.phase(),
            Self::Process(process) => process.phase(),
            Self::Disk(disk) => disk.phase(),
        }
    }

    /// Whether it takes one of the places of the nodes that are starting.
    pub fn is_starting(&self) -> bool {
        match self {
            Self::File(file) => file.is_starting(),
            Self::Process(process) => process.is_starting(),
            Self::Disk(disk) => disk.is_starting(),
        }
    }

    /// What the host lacks to start it, if that is what it waits for.
    pub fn shortage(&self) -> Option<String> {
        match self {
            Self::File(file) => file.shortage(),
            Self::Process(process) => process.shortage(),
            Self::Disk(disk) => disk.shortage(),
        }
        .cloned()
    }

    /// The exports that its present process has been given.
    pub fn given_children(&self) -> impl Iterator<Item = Edge> {
        self.process().into_iter().flat_map(Process::given_children)
    }

    pub fn drive(&mut self, stack: &mut Stack) {
        match self {
            Self::File(file) => file.drive(stack),
            Self::Process(process) => process.drive(stack),
            Self::Disk(disk) => disk.drive(stack),
        }
    }

    pub fn hear(&mut self, stack: &mut Stack, event: NodeEvent) {
        match self {
            Self::File(file) => file.hear(stack, event),
            Self::Process(process) => process.hear(stack, event),
            Self::Disk(disk) => disk.hear(stack, event),
        }
    }

    /// The router has lacked the handles or the memory to take the node.
    pub fn router_lacks(&mut self, stack: &mut Stack, reason: String) {
        match self {
            Self::File(file) => file.router_lacks(stack, reason),
            Self::Process(process) => process.router_lacks(stack, reason),
            Self::Disk(disk) => disk.router_lacks(stack, reason),
        }
    }

    /// All that the router knew of the node has to be told to the next.
    pub fn router_has_ended(&mut self, stack: &mut Stack) {
        match self {
            Self::File(file) => file.router_has_ended(),
            Self::Process(process) => process.router_has_ended(stack),
            Self::Disk(disk) => disk.router_has_ended(),
        }
    }

    pub fn fail(&mut self, stack: &mut Stack, reason: String) {
        match self {
            Self::File(file) => file.fail(stack, reason),
            Self::Process(process) => process.fail(stack, reason),
            Self::Disk(disk) => disk.fail(stack, reason),
        }
    }

    /// Gives a node that has failed another chance, unless it is still trying by itself.
    pub fn try_again(&mut self) {
        match self {
            Self::File(file) => file.try_again(),
            Self::Process(process) => process.try_again(),
            Self::Disk(disk) => disk.try_again(),
        }
    }
}
