//! How other threads reach the executor: they send it calls, which it makes on its own thread.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

use serde_json::Value;
use vblk_supervisor_core::{Event, NodeEvent, NodeId, Obstacle, Request};

use super::disk::Disk;
use super::file::File;
use super::process::Process;
use super::{Executor, Node};

/// A child that talks without end makes its own thread wait, and takes no more memory than this.
const MAX_WAITING_CALLS: usize = 1024;

pub type Call = Box<dyn FnOnce(&mut Executor) + Send>;
pub type Answer = Sender<Result<Value, String>>;

/// The executor's own thread must not use it, as it would wait for itself.
#[derive(Clone, Debug)]
pub struct Handle(SyncSender<Call>);

impl Handle {
    pub fn new() -> (Self, Receiver<Call>) {
        let (sender, calls) = mpsc::sync_channel(MAX_WAITING_CALLS);
        (Self(sender), calls)
    }

    /// Nothing happens if the stack has stopped.
    pub fn call(&self, call: impl FnOnce(&mut Executor) + Send + 'static) {
        let _ = self.0.send(Box::new(call));
    }

    pub fn send(&self, event: Event) {
        self.call(|executor| executor.events.push_back(event));
    }

    /// Waits for the result of a call, which has to give it to the sender, now or later.
    pub fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Executor, Sender<Result<T, String>>) + Send + 'static,
    ) -> Result<T, String> {
        let (answer, answered) = mpsc::channel();
        self.call(|executor| call(executor, answer));
        answered.recv().unwrap_or_else(|_| Err("the stack has stopped".into()))
    }

    pub fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Executor) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        self.ask(|executor, answer| drop(answer.send(query(executor))))
    }

    /// Returns `None` if there is no answer in time. The request may still be carried out later.
    pub fn request_within(
        &self,
        request: Request,
        time: Duration,
    ) -> Option<Result<Value, String>> {
        let (answer, answered) = mpsc::channel();
        self.call(|executor| executor.request(request, answer));
        match answered.recv_timeout(time) {
            Err(mpsc::RecvTimeoutError::Timeout) => None,
            other => Some(other.unwrap_or_else(|_| Err("the stack has stopped".into()))),
        }
    }

    pub fn request(&self, request: Request) -> Result<Value, String> {
        self.ask(|executor, answer| executor.request(request, answer))
    }
}

/// Reaches one node. Once that has been released, whatever is sent here is dropped.
#[derive(Clone)]
pub struct Address {
    pub handle: Handle,
    pub node: NodeId,
    /// Tells the node from others that have had its id.
    pub birth: u64,
}

impl Address {
    fn call(&self, call: impl FnOnce(&mut Node) -> Vec<Event> + Send + 'static) {
        let (node, birth) = (self.node, self.birth);
        self.handle.call(move |executor| {
            match executor.nodes.get_mut(&node).filter(|node| node.address().birth == birth) {
                Some(node) => executor.events.extend(call(node)),
                // It may have a handle whose closing takes time.
                None => super::threads::run(|| drop(call)),
            }
        });
    }

    pub fn send(&self, event: Event) {
        self.call(|_| vec![event]);
    }

    pub fn answer(&self, event: NodeEvent) {
        self.send(Event::Node(self.node, event));
    }

    pub fn file(&self, call: impl FnOnce(&mut File) -> Vec<Event> + Send + 'static) {
        self.call(|node| if let Node::File(file) = node { call(file) } else { Vec::new() });
    }

    pub fn process(&self, call: impl FnOnce(&mut Process) -> Vec<Event> + Send + 'static) {
        self.call(
            |node| if let Node::Process(process) = node { call(process) } else { Vec::new() },
        );
    }

    pub fn disk(&self, call: impl FnOnce(&mut Disk) -> Vec<Event> + Send + 'static) {
        self.call(|node| if let Node::Disk(disk) = node { call(disk) } else { Vec::new() });
    }
}

/// Tells a lack of processes, handles or memory, which passes, from any other error.
pub fn obstacle(error: anyhow::Error) -> Obstacle {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    // A fork that is over a limit fails as if it would block.
    match causes.any(|it| vblk_os::is_shortage(it) || it.kind() == io::ErrorKind::WouldBlock) {
        true => Obstacle::Shortage(format!("{error:#}")),
        false => Obstacle::Refused(format!("{error:#}")),
    }
}
