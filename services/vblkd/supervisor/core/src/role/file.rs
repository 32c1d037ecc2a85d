//! The life of a file node: the executor opens the file, and the router does its I/O.

use std::time::Duration;

use anyhow::ensure;
use vblk_config::Kind;
use vblk_function::Geometry;
use vblk_function::control::Making;
use vblk_protocol::Order;

use super::Retry;
use crate::effect::{Effect, FileOpening};
use crate::event::{NodeEvent, Obstacle, OpenFile};
use crate::facts::Phase;
use crate::graph::NodeId;
use crate::record::{Amendment, Mark};
use crate::stack::{Note, Purpose, Stack};

/// Nobody waits longer than this for a file that has never opened, or for a last look at one.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
enum State {
    Waiting {
        until: Duration,
    },
    /// It counts as failed from `deadline` on, if it has never been open.
    Opening {
        deadline: Duration,
    },
    Open,
    /// It serves meanwhile. `asked` is the request to refresh that this answers.
    Growing {
        asked: u64,
    },
    /// The stack is stopping, and the record gets a sample by which a copy can be recognised.
    Sampling {
        deadline: Duration,
    },
    Stopped,
    Failed(String),
}

pub struct File {
    node: NodeId,
    state: State,
    retry: Retry,
    /// Why it counts as failed, although it is still being tried.
    given_up: Option<String>,
    /// Set once it has been open.
    geometry: Option<Geometry>,
    mark: Option<Mark>,
    /// Some worker of the present router could not take it.
    is_offered_again: bool,
    /// The opening that is under way was meant for a router that has ended.
    is_opening_in_vain: bool,
}

fn config(stack: &Stack, node: NodeId) -> vblk_config::File {
    let Kind::File(file) = &stack.spec(node).kind else { unreachable!("the role of a file") };
    file.clone()
}

impl File {
    pub fn new(node: NodeId) -> Self {
        let state = State::Waiting { until: Duration::ZERO };
        Self {
            node,
            state,
            retry: Retry::default(),
            given_up: None,
            geometry: None,
            mark: None,
            is_offered_again: false,
            is_opening_in_vain: false,
        }
    }

    pub fn phase(&self) -> Phase {
        match &self.state {
            State::Waiting { .. } | State::Opening { .. } => {
                self.given_up.clone().map_or(Phase::Starting, Phase::Failed)
            }
            State::Open | State::Growing { .. } => Phase::Up,
            State::Sampling { .. } => Phase::Stopping,
            State::Stopped => Phase::Stopped,
            State::Failed(reason) => Phase::Failed(reason.clone()),
        }
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.state, State::Opening { .. })
    }

    pub fn shortage(&self) -> Option<&String> {
        self.retry.shortage.as_ref()
    }

    pub fn drive(&mut self, stack: &mut Stack) {
        let node = self.node;
        match self.state {
            State::Stopped | State::Failed(_) => {}
            State::Sampling { deadline } => {
                if stack.has_come(node, deadline) {
                    self.state = State::Stopped;
                }
            }
            _ if stack.must_stop(node) => self.stop(stack),
            State::Waiting { until } => {
                if stack.can_start(node) && stack.has_come(node, until) && stack.admit(node) {
                    self.open(stack);
                }
            }
            State::Opening { deadline } => {
                if self.geometry.is_none() && stack.has_come(node, deadline) {
                    let path = config(stack, node).path;
                    self.give_up(
                        stack,
                        format!("the file system of {} does not answer", path.display()),
                    );
                }
            }
            State::Open if stack.facts[node].refresh.is_due() => self.grow(stack),
            State::Open | State::Growing { .. } => {}
        }
    }

    pub fn hear(&mut self, stack: &mut Stack, event: NodeEvent) {
        match (event, &self.state) {
            (NodeEvent::FileOpened(Ok(_)), State::Opening { .. }) if self.is_opening_in_vain => {
                self.state = State::Waiting { until: Duration::ZERO };
            }
            (NodeEvent::FileOpened(result), State::Opening { .. }) => {
                let refused = |error| Obstacle::Refused(format!("{error:#}"));
                if let Err(obstacle) = result.and_then(|it| self.opened(stack, it).map_err(refused))
                {
                    self.not_opened(stack, obstacle);
                }
            }
            (NodeEvent::FileGrown(result), &State::Growing { asked }) => {
                self.state = State::Open;
                match result {
                    Ok((length, mark)) => self.follow_length(stack, length, mark),
                    Err(error) => stack.notes.push_back(Note::Refused(self.node, error)),
                }
                stack.refreshed(self.node, asked);
            }
            (NodeEvent::FileSampled(mark), State::Sampling { .. }) => {
                self.state = State::Stopped;
                if mark.is_some() {
                    stack.recorder.edit().entry(&stack.graph, self.node).file = mark;
                }
            }
            _ => {}
        }
    }

    fn open(&mut self, stack: &mut Stack) {
        let node = self.node;
        let spec = stack.spec(node);
        let making = stack.making(node);
        let is_first = self.geometry.is_none();
        let may_be_anything = making == Making::Always || stack.may_overwrite(node, &spec.name);
        let failure = stack.recorder.failure.as_ref().map(|failure| &*failure.message);
        let expect = || stack.recorder.record().expect_file(&stack.graph, node, failure);
        let opening = FileOpening {
            file: config(stack, node),
            writes: spec.writes,
            making,
            has_header: stack.graph.has_header(node),
            is_first,
            is_offered_again: self.is_offered_again,
            workers: stack.facts[node].workers.len(),
            expected: (is_first && !may_be_anything).then(expect).flatten(),
        };
        self.is_opening_in_vain = false;
        stack.effects.push(Effect::OpenFile(node, opening.into()));
        self.state = State::Opening { deadline: stack.now.elapsed + PATIENCE };
        stack.wake(node);
    }

    fn opened(&mut self, stack: &mut Stack, file: OpenFile) -> anyhow::Result<()> {
        let node = self.node;
        let path = config(stack, node).path;
        let block_size = file.alignment.unwrap_or(512);
        ensure!(
            block_size.is_power_of_two() && block_size <= 4096,
            "{} needs blocks of {block_size} bytes, over 4096",
            path.display()
        );
        ensure!(file.length > 0, "{} is empty", path.display());
        file.made.into_iter().for_each(|line| stack.print(node, line));
        let geometry = Geometry {
            // What the last block lacks reads as zeros, and a write to that block adds it.
            size: file.length.next_multiple_of(block_size.into()),
            block_size,
            granularity: 4096,
            read_only: !stack.spec(node).writes,
            unmaps: file.unmaps,
            fresh: file.is_fresh,
        };
        self.serve(stack, geometry, file.mark)?;
        stack.facts[node].is_shared |= file.is_shared;
        stack.tell_each_worker(node, |slot| Order::AddFile {
            node,
            slot,
            alignment: file.alignment,
        });
        self.retry = Retry::default();
        self.state = State::Open;
        if self.given_up.take().is_some() {
            stack.notes.push_back(Note::Returned(node));
        }
        if !stack.has_router {
            self.router_has_ended();
        }
        Ok(())
    }

    fn serve(
        &mut self,
        stack: &mut Stack,
        geometry: Geometry,
        mark: Option<Mark>,
    ) -> anyhow::Result<()> {
        stack.serve(self.node, vec![(0, String::new(), Ok(geometry))], geometry.size, &[])?;
        self.geometry = Some(geometry);
        self.mark = mark;
        self.enter_in_record(stack);
        Ok(())
    }

    pub fn enter_in_record(&self, stack: &mut Stack) {
        // The name of one that is leaving may be another node's by now.
        if !stack.graph.is_wanted(self.node) {
            return;
        }
        stack.recorder.edit_around(&stack.graph, self.node, |record| {
            if matches!(&stack.purpose, Purpose::Format(nodes) if nodes.contains(&self.node)) {
                record.amend(Amendment::Adopt, &stack.graph.spec(self.node).name);
            }
            record.opened(&stack.graph, self.node).file.clone_from(&self.mark);
        });
    }

    fn not_opened(&mut self, stack: &mut Stack, obstacle: Obstacle) {
        if let Obstacle::LostWrites(_) = obstacle {
            stack.recorder.edit().suspect_logs_above(&stack.graph, self.node);
        }
        match self.retry.after(
            &stack.title(self.node),
            obstacle,
            stack.now.elapsed,
            stack.locks_released,
        ) {
            Ok(until) => {
                self.state = State::Waiting { until };
                if self.geometry.is_none() && self.retry.is_lasting {
                    self.give_up(stack, self.retry.shortage.clone().unwrap_or_default());
                }
            }
            Err(reason) => {
                stack.refuse_start(self.node, &reason);
                self.fail(stack, reason);
            }
        }
    }

    /// Lets all go on without the file, which is still being tried.
    fn give_up(&mut self, stack: &mut Stack, reason: String) {
        if self.given_up.is_none() {
            stack.refuse_start(self.node, &reason);
            stack.report_failure(self.node, &reason);
            self.given_up = Some(reason);
        }
    }

    /// Follows the config's `size` upwards, or a file or device that someone else has grown.
    fn grow(&mut self, stack: &mut Stack) {
        let Some(old) = self.geometry else { return };
        let size = config(stack, self.node).size.filter(|_| !old.read_only);
        // One that has been cut short must not be made to look whole.
        let least = old.size - u64::from(old.block_size) + 1;
        stack.effects.push(Effect::GrowFile { node: self.node, size, least });
        self.state = State::Growing { asked: stack.facts[self.node].refresh.asked };
    }

    fn follow_length(&mut self, stack: &mut Stack, length: u64, mark: Option<Mark>) {
        let (node, Some(old)) = (self.node, self.geometry) else { return };
        let size = length.next_multiple_of(old.block_size.into());
        let file = config(stack, node);
        if size > old.size && self.serve(stack, Geometry { size, ..old }, mark).is_ok() {
            stack.tell_router(node, || Order::Grown { node, size: length });
            stack.notes.push_back(Note::Changed(node));
        } else if let Some(wanted) = file.size.filter(|wanted| *wanted != length) {
            let path = file.path.display();
            let line = format!("{path} keeps its {length} bytes, though the config says {wanted}");
            stack.print(node, line);
        }
    }

    fn stop(&mut self, stack: &mut Stack) {
        let node = self.node;
        if self.geometry.is_some() && stack.graph.is_wanted(node) {
            let has_header = stack.graph.has_header(node);
            stack.effects.push(Effect::SampleFile { node, has_header });
            self.state = State::Sampling { deadline: stack.now.elapsed + PATIENCE };
            stack.wake(node);
        } else {
            self.state = State::Stopped;
        }
    }

    pub fn router_lacks(&mut self, stack: &mut Stack, reason: String) {
        if self.phase() == Phase::Up {
            self.is_offered_again = true;
            self.not_opened(stack, Obstacle::Shortage(reason));
        }
    }

    pub fn router_has_ended(&mut self) {
        // An opening that has not waited for this router's I/O must not count for the next router.
        let is_unfenced = std::mem::take(&mut self.is_offered_again) && self.is_starting();
        self.is_opening_in_vain |= is_unfenced;
        if self.phase() == Phase::Up {
            self.state = State::Waiting { until: Duration::ZERO };
        }
    }

    pub fn fail(&mut self, stack: &mut Stack, reason: String) {
        stack.report_failure(self.node, &reason);
        if self.geometry.is_none() {
            stack.effects.push(Effect::CutOff(self.node));
        }
        self.given_up = None;
        self.state = State::Failed(reason);
    }

    pub fn try_again(&mut self) {
        if let State::Failed(_) = self.state {
            self.state = State::Waiting { until: Duration::ZERO };
        }
    }
}
