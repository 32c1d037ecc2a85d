//! The owner's calls that add files and disks to the running graph, and take any node out of it.

use vblk_os::Slice;

use crate::buffers::BufferPool;
use crate::node::{File, Node};
use crate::{Classifier, Edge, Event, Files, Router, Share};

impl<F: Files> Router<F> {
    /// Serves `node` from a file whose buffers must be multiples of `alignment`. `bounce` is
    /// [`crate::POOL_BYTES`] of memory for those that it cannot use.
    pub fn add_file(&mut self, node: usize, number: u32, alignment: usize, bounce: Slice) {
        let failure = self.peers.flag_of(node);
        let file = Node::File(Box::new(File::new(number, alignment, bounce, failure)));
        if let Node::Awaited(awaited) = self.nodes.replace(node, file) {
            awaited.parked.into_iter().for_each(|id| self.arrive(id));
            self.settle();
        }
    }

    /// The number that a node's file has among the [`Files`].
    pub fn file_of(&self, node: usize) -> Option<u32> {
        match self.nodes.get(node) {
            Node::File(file) => Some(file.number),
            _ => None,
        }
    }

    /// Makes a disk, or changes one. `edge` leads to the first of `nodes`, and has the disk's
    /// shape. `copies` is [`crate::POOL_BYTES`] for writes that go to several nodes.
    pub fn set_disk(
        &mut self,
        index: usize,
        edge: Edge,
        nodes: Vec<Option<Edge>>,
        share: Share,
        copies: Option<Slice>,
    ) {
        let disk = self.nodes.disk(index);
        disk.has_failed = false;
        disk.size = edge.size;
        if disk.junction.buffers.is_none() {
            disk.junction.buffers = copies.map(BufferPool::new);
        }
        self.nodes.set_children(index, nodes);
        self.gates.set(index, edge, share);
    }

    /// Takes effect for the next request.
    pub fn set_classifier(&mut self, disk: usize, classifier: Option<Classifier>) {
        self.events
            .retain(|it| !matches!(it, Event::ClassifierStopped { node, .. } if *node == disk));
        self.nodes.disk(disk).set_classifier(classifier);
    }

    /// Has a disk behave as if its classifier had broken a rule.
    pub fn stop_classifier(&mut self, disk: usize) {
        self.nodes.disk(disk).stop_classifier();
    }

    /// Fails a detached node and cuts the edges to it. Answered by [`Event::Removed`], after which
    /// its number may be used again.
    pub fn remove(&mut self, index: usize) {
        self.nodes.cut_edges_to(index);
        self.leaving.push(index);
        self.fail(index);
    }

    /// Finishes the removal of the nodes that no request refers to any more.
    #[inline]
    pub(crate) fn forget_the_drained(&mut self) {
        self.leaving.retain(|&node| {
            let is_fencing = matches!(self.nodes.get(node), Node::Function(it) if it.is_fencing);
            if is_fencing || self.requests.count_at(node) > 0 {
                return true;
            }
            if let Node::File(file) = self.nodes.replace(node, Node::Vacant) {
                self.files.close(file.number);
            }
            self.gates.remove(node);
            self.stalled.forget(node);
            self.events.push(Event::Removed { node });
            false
        });
    }
}
