//! What the control socket can ask of the supervisor, and who answers it.

use std::sync::mpsc::{Receiver, Sender};

use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_function::control;

use super::{Candidate, Interlude, Job, Phase, Request, Supervisor, classifier};

pub type Answer = Sender<Result<Value, String>>;

pub(crate) enum Ask {
    Status,
    /// The status, with each node's traffic.
    Metrics,
    /// Either of those, once the mirrors have looked at their legs.
    Looked {
        with_traffic: bool,
    },
    /// The name of the node in each slot.
    Slots,
    Command {
        name: String,
        method: String,
        params: Value,
    },
    Force {
        name: String,
        params: Value,
    },
    /// A node, or the router.
    Restart(String, Candidate),
    Reload(Request),
    Classifier(String, classifier::Request),
    Interlude(Interlude),
    /// The sender is dropped once the client has been told.
    Down(Receiver<()>),
}

impl Supervisor {
    pub(super) fn answer(&mut self, ask: Ask, answer: Answer) {
        let removed = |name| Err(format!("{name} has been removed"));
        match ask {
            Ask::Status => self.look_and_tell_status(false, answer),
            Ask::Metrics => self.look_and_tell_status(true, answer),
            Ask::Looked { with_traffic } => drop(answer.send(Ok(json!(self.status(with_traffic))))),
            Ask::Slots => {
                let name = |(slot, node): (usize, &vblk_config::Node)| {
                    json!(self.order.contains(&slot).then_some(&node.name))
                };
                drop(answer.send(Ok(self.config.nodes.iter().enumerate().map(name).collect())))
            }
            Ask::Command { name, method, params } => match self.find(&name) {
                Some(node) if matches!(self.config.nodes[node].kind, Kind::Disk(_)) => {
                    self.disk_command(node, &method, params, answer)
                }
                Some(node) => self.command(node, &method, params, answer),
                None => drop(answer.send(removed(name))),
            },
            Ask::Force { name, params } => match self.find(&name) {
                Some(node) => self.force(node, params, answer),
                None => drop(answer.send(removed(name))),
            },
            Ask::Restart(name, executable) => match self.find(&name) {
                None if name != "router" => drop(answer.send(removed(name))),
                node => self.restart(node, executable, answer),
            },
            Ask::Classifier(name, request) => match self.find(&name) {
                Some(disk) => self.classifier_command(disk, request, answer),
                None => drop(answer.send(removed(name))),
            },
            Ask::Reload(request) => self.reload(request, None, answer),
            // Nothing is on it.
            Ask::Interlude(Interlude { name, method, params, .. })
                if !matches!(self.job, Job::Serve) =>
            {
                self.answer(Ask::Command { name, method, params }, answer)
            }
            Ask::Interlude(interlude) => {
                let request =
                    Request { config: self.server.config(), force: false, overwrite: Vec::new() };
                self.reload(request, Some(interlude), answer);
            }
            Ask::Down(told) => {
                self.waiting_for_stop.push((answer, told));
                self.stop();
            }
        }
    }

    pub(super) fn command(&mut self, node: usize, method: &str, params: Value, answer: Answer) {
        let title = self.title(node);
        let refusal = match &self.nodes[node].phase {
            Phase::Up => {
                self.serials += 1;
                self.commands.insert(self.serials, (node, answer));
                return self.order(
                    node,
                    &control::Order::Command { id: self.serials, method: method.into(), params },
                );
            }
            Phase::Failed(reason) => format!("{title} has failed: {reason}"),
            Phase::Waiting | Phase::Starting => format!("{title} is starting; try again"),
            Phase::Stopping | Phase::Stopped => format!("{title} is stopping"),
        };
        let _ = answer.send(Err(refusal));
    }
}
