//! Taking a node out of a running graph. Its number may be used again once nothing refers to it.

use crate::flow::Parent;
use crate::node::Node;
use crate::{Event, Files, Router};

impl<F: Files> Router<F> {
    /// Fails a detached node and cuts the edges to it. Answered by [`Event::Removed`].
    pub fn remove(&mut self, index: usize) {
        for child in self.nodes.iter_mut().flat_map(|node| &mut node.children) {
            child.take_if(|edge| edge.node == index);
        }
        self.leaving.push(index);
        self.fail(index);
    }

    /// Whether any request of this front end has not been taken from [`Self::completions`].
    pub fn owes(&self, id: u32) -> bool {
        let is_its = |parent| matches!(parent, Parent::Client { client, .. } if client.id == id);
        self.requests.iter().any(|(_, request)| is_its(request.parent))
            || self.completions.iter().any(|completion| completion.client.id == id)
    }

    #[cold]
    pub(crate) fn forget_the_drained(&mut self) {
        let is_drained = |index: &mut usize| {
            !self.nodes[*index].fencing && self.requests.iter().all(|(_, it)| it.node != *index)
        };
        for node in self.leaving.extract_if(.., is_drained).collect::<Vec<_>>() {
            if let Some(file) = self.file_of(node) {
                self.files.close(file);
            }
            self.nodes[node] = Node::default();
            self.gates.remove(node);
            self.stalled.forget(node);
            self.events.push(Event::Removed { node });
        }
    }
}
