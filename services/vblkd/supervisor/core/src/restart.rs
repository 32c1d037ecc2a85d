//! `vblk restart`: replaces a process with one from the executable that is on disk now.
//!
//! The old process is simply killed, so an upgrade takes the path that every crash takes. If the
//! new one refuses its node or crashes soon, the executable that ran before is used again.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use vblk_config::Kind;
use vblk_protocol::Clients;

use crate::effect::Effect;
use crate::event::Ticket;
use crate::facts::Phase;
use crate::graph::NodeId;
use crate::nodes::Nodes;
use crate::role::Program;
use crate::router::Router;
use crate::survey::{Survey, TO_ANSWER};

/// How long the answer waits for the nodes to be back.
const TO_RETURN: Duration = Duration::from_secs(60);

enum Stage {
    /// The router is being asked for clients that would not outlive it.
    Surveying(Survey),
    Returning,
}

pub struct Restart {
    ticket: Ticket,
    /// `None` for the router.
    node: Option<NodeId>,
    program: Program,
    stage: Stage,
    pub deadline: Duration,
    /// The nodes that have to be back.
    concerned: BTreeSet<NodeId>,
    errors: Vec<String>,
}

impl Restart {
    pub fn begin(
        nodes: &mut Nodes,
        ticket: Ticket,
        name: Option<&str>,
        program: Program,
    ) -> Result<Self, String> {
        let find = |name| nodes.stack.graph.find(name).ok_or(format!("{name} has been removed"));
        let node = name.map(find).transpose()?;
        if nodes.stack.is_stopping || (node.is_none() && !nodes.stack.has_router) {
            return Err("the stack is starting or stopping; try again".into());
        }
        let now = nodes.stack.now.elapsed;
        let (stage, deadline, concerned) = match node {
            Some(node) => (Stage::Returning, now + TO_RETURN, restart_node(nodes, node, &program)?),
            None => (
                Stage::Surveying(Survey::ask(&mut nodes.stack, &[])),
                now + TO_ANSWER,
                BTreeSet::new(),
            ),
        };
        Ok(Self { ticket, node, program, stage, deadline, concerned, errors: Vec::new() })
    }

    pub fn hear_clients(&mut self, question: u64, clients: &Clients) {
        if let Stage::Surveying(survey) = &mut self.stage {
            survey.hear(question, clients);
        }
    }

    pub fn fell_back(&mut self, node: Option<NodeId>, error: &str) {
        if self.node.is_none() || self.node == node {
            self.errors.push(error.into());
        }
    }

    /// Moves it on. Returns whether it has been answered.
    pub fn pursue(&mut self, nodes: &mut Nodes, router: &mut Router) -> bool {
        let is_overdue = nodes.stack.now.elapsed >= self.deadline;
        match std::mem::replace(&mut self.stage, Stage::Returning) {
            _ if nodes.stack.is_stopping => self.errors.push("the stack is stopping".into()),
            // A router that does not answer serves nobody either.
            Stage::Surveying(survey) if survey.is_answered() || is_overdue => {
                let stranded = describe_stranded(nodes, &survey.clients);
                survey.end(&mut nodes.stack);
                match stranded.map_or_else(|| self.restart_router(nodes, router), Err) {
                    Ok(()) => return false,
                    Err(error) => self.errors.push(error),
                }
            }
            surveying @ Stage::Surveying(_) => {
                self.stage = surveying;
                return false;
            }
            Stage::Returning => {
                let is_back = (self.node.is_some() || router.pid().is_some())
                    && nodes.starting.is_disjoint(&self.concerned);
                if !is_back && !is_overdue {
                    return false;
                }
                self.judge(nodes);
            }
        }
        router.programs.is_awaited &= self.node.is_some();
        for &node in &self.concerned {
            nodes.with_process(node, |process, _| process.programs.is_awaited = false);
        }
        let result =
            if self.errors.is_empty() { Ok(Value::Null) } else { Err(self.errors.join("\n")) };
        nodes.stack.effects.push(Effect::Answer(self.ticket, result));
        true
    }

    fn restart_router(&mut self, nodes: &mut Nodes, router: &mut Router) -> Result<(), String> {
        if !router.upgrade(nodes, &self.program) {
            return Err("the router is starting; try again".into());
        }
        self.deadline = nodes.stack.now.elapsed + TO_RETURN;
        nodes.program = self.program.clone();
        for node in nodes.stack.graph.wanted().to_vec() {
            // What has failed or is stalled already is not this restart's doing.
            if nodes.stack.facts[node].phase == Phase::Up
                && nodes.stack.absent_server_below(node).is_none()
            {
                self.concerned.insert(node);
            }
            nodes.with_process(node, |process, stack| {
                if process.programs.current.exec.is_none() {
                    process.programs.upgrade(&self.program, stack.now.elapsed);
                    process.programs.is_awaited = self.concerned.contains(&node);
                }
            });
        }
        Ok(())
    }

    fn judge(&mut self, nodes: &Nodes) {
        for &node in self.concerned.iter().filter(|node| nodes.stack.graph.is_wanted(**node)) {
            let title = nodes.stack.title(node);
            match &nodes.stack.facts[node].phase {
                Phase::Failed(reason) => self.errors.push(format!("{title} has failed: {reason}")),
                Phase::Starting => self.errors.push(format!("{title} is not back yet")),
                _ => {}
            }
        }
    }
}

/// Returns the nodes that have to come back. One that has failed gets another chance, and so does
/// what has failed above it.
fn restart_node(
    nodes: &mut Nodes,
    node: NodeId,
    program: &Program,
) -> Result<BTreeSet<NodeId>, String> {
    let spec = nodes.stack.spec(node);
    let (title, facts) = (spec.title(), &nodes.stack.facts[node]);
    // A change may have come between.
    let exec = if let Kind::Function(function) = &spec.kind { Some(&function.exec) } else { None };
    if exec != program.exec.as_ref()
        || facts.terms().is_some_and(|it| it.is_on_trial) && exec.is_some()
    {
        return Err(format!("{title} is being changed; try again"));
    }
    if nodes.process(node).is_none_or(|process| facts.phase == Phase::Up && process.pid.is_none()) {
        return Err(format!("{title} has no process"));
    }
    // A driver's new process would flush with success, and so hide what was lost.
    if let Some(reason) =
        facts.phase.failure().filter(|_| spec.on.is_empty() && facts.served.is_some())
    {
        return Err(format!("{title} may have lost writes, so it stays failed: {reason}"));
    }
    nodes.with_process(node, |process, stack| process.upgrade(stack, program));
    let above = nodes.stack.graph.above([node]);
    for &node in &above {
        nodes.with(node, |role, _| role.try_again());
    }
    Ok(above)
}

fn describe_stranded(nodes: &Nodes, clients: &Clients) -> Option<String> {
    let describe = |(disk, clients): &(Option<NodeId>, String)| match disk {
        Some(disk) => format!("{} has {clients}", nodes.stack.title(*disk)),
        None => clients.clone(),
    };
    let all: Vec<_> = clients.stranded.iter().map(describe).collect();
    (!all.is_empty())
        .then(|| format!("clients that cannot reconnect are attached: {}", all.join("; ")))
}
