//! What the control socket asks that changes the life of no node.

use std::sync::mpsc::Sender;

use serde_json::Value;
use vblk_supervisor_core::{Event, NodeEvent, NodeId, NodeStatus, Request, Status};

use super::disk::endpoint;
use super::{Answer, ClassifierRequest, Executor, Node};

impl Executor {
    pub fn absent_server_below(&self, name: &str) -> Option<String> {
        self.core.absent_server_below(name)
    }

    pub fn status(&self, with_traffic: bool) -> Status {
        let nodes =
            self.core.status(None).into_iter().map(|it| self.complete_status(it, with_traffic));
        Status { router: self.core.router_status(), nodes: nodes.collect() }
    }

    pub fn node_status(&self, name: &str) -> Result<NodeStatus, String> {
        let status = self.core.status(Some(self.find(name)?)).pop();
        status.map(|it| self.complete_status(it, false)).ok_or_else(String::new)
    }

    fn complete_status(
        &self,
        (node, mut status): (NodeId, NodeStatus),
        with_traffic: bool,
    ) -> NodeStatus {
        let counters = &self.counters.1;
        status.calls = counters.calls(node);
        status.traffic = with_traffic.then(|| counters.traffic(node));
        status.usage = self.core.counted_since(node).map(|since| counters.usage(node, since));
        if let Some(disk) = self.nodes.get(&node).and_then(Node::disk) {
            status.classifier = disk.classifier.as_ref().map(|it| it.file.clone());
            status.endpoints = Some(endpoint::describe(disk.endpoints.iter().map(|(_, it)| it)));
            status.client = disk.claim.client();
        }
        status
    }

    /// By id, the name of each node.
    pub fn names(&self) -> Vec<Option<String>> {
        let graph = self.core.graph();
        (0..graph.id_limit())
            .map(|it| graph.is_wanted(it).then(|| graph.spec(it).name.clone()))
            .collect()
    }

    fn find(&self, name: &str) -> Result<NodeId, String> {
        self.core.graph().find(name).ok_or_else(|| format!("{name} has been removed"))
    }

    /// Looks at the paths of files and sockets, and tells the core what is known of key files. Each
    /// look keeps a copy of `done` until it has ended.
    pub fn look_at_paths(&mut self, done: &Sender<()>) {
        let mut keys = Vec::new();
        for (&node, handles) in self.nodes.iter().filter(|(node, _)| self.core.is_up(**node)) {
            match (handles, self.core.graph().spec(node)) {
                (Node::File(file), _) => file.look(done.clone()),
                (Node::Disk(disk), _) => disk.look(done.clone()),
                (Node::Process(_), spec) if spec.kind.key().is_some() => {
                    let sight =
                        spec.kind.key_file().map(|_| self.server.key_files.sight(&spec.name));
                    keys.push(Event::Node(node, NodeEvent::Looked(sight.unwrap_or_default())));
                }
                (Node::Process(_), _) => {}
            }
        }
        self.events.extend(keys);
        self.events.push_back(Event::RetryRecord);
    }

    /// Has each mirror look whether its legs are still its own. One that is idle has no other
    /// occasion to find out.
    pub fn look_at_legs(&mut self, answer: &Answer) {
        let graph = self.core.graph();
        let may_look =
            |node: &&NodeId| graph.spec(**node).is_mirror() && self.core.is_responsive(**node);
        let names: Vec<_> =
            graph.wanted().iter().filter(may_look).map(|it| graph.spec(*it).name.clone()).collect();
        for name in names {
            self.request(
                Request::Command { name, method: "look".into(), params: Value::Null },
                answer.clone(),
            );
        }
    }

    pub fn evict(&mut self, name: &str, answer: Answer) {
        match self.find(name).map(|node| self.disk(node)) {
            Ok(Some((disk, router))) => disk.evict(router, answer),
            _ => drop(answer.send(Err(format!("{name} has been removed")))),
        }
    }

    pub fn classifier_command(&mut self, name: &str, request: ClassifierRequest, answer: Answer) {
        match self.find(name).map(|node| (self.core.is_active(node), self.disk(node))) {
            Ok((is_served, Some((disk, _)))) => disk.classifier_command(request, is_served, answer),
            _ => drop(answer.send(Err(format!("{name} has been removed")))),
        }
    }
}
