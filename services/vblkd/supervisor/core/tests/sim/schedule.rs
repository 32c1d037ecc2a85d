//! What is going to happen, and when. Each channel keeps its order, and can be held up.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use vblk_supervisor_core::{Generation, NodeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    ToWorker(usize),
    /// The first also has the news of the router's process.
    FromWorker(usize),
    Process(Generation),
    /// The exit of a process, which follows a kill unless it is stuck in the kernel.
    Exit(Generation),
    /// The jobs of one node.
    Lane(NodeId),
    /// One thing that keeps no order with any other.
    Own(u64),
}

pub struct Schedule<T> {
    channels: BTreeMap<Channel, VecDeque<(Duration, T)>>,
    pub held: BTreeSet<Channel>,
}

impl<T> Schedule<T> {
    pub fn new() -> Self {
        Self { channels: BTreeMap::new(), held: BTreeSet::new() }
    }

    pub fn add(&mut self, channel: Channel, due: Duration, work: T) {
        self.channels.entry(channel).or_default().push_back((due, work));
    }

    /// Drops all that is in a channel, and lets what comes later through.
    pub fn clear(&mut self, channel: Channel) -> Vec<T> {
        self.held.remove(&channel);
        self.channels.remove(&channel).into_iter().flatten().map(|(_, work)| work).collect()
    }

    pub fn next(&self) -> Option<(Duration, Channel)> {
        let open = self.channels.iter().filter(|(channel, _)| !self.held.contains(channel));
        open.map(|(channel, queue)| (queue[0].0, *channel)).min()
    }

    pub fn take(&mut self, channel: Channel) -> T {
        let queue = self.channels.get_mut(&channel).unwrap();
        let (_, work) = queue.pop_front().unwrap();
        if queue.is_empty() {
            self.channels.remove(&channel);
        }
        work
    }
}
