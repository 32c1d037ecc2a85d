//! The life of the router's process. Its clients' connections are held elsewhere, so its death is
//! only a pause: the nodes start over with its successor.

use std::time::Duration;

use vblk_protocol::Notice;

use crate::effect::Effect;
use crate::event::{Death, Generation, RouterEvent};
use crate::moves;
use crate::nodes::Nodes;
use crate::role::{Deaths, Disk, LONGEST_PAUSE, Program, Programs, Retry};
use crate::stack::Note;

#[derive(Debug, PartialEq)]
enum State {
    Waiting {
        until: Duration,
    },
    Launching,
    Running {
        pid: u32,
    },
    /// It has been killed: for hanging, or else for an upgrade or so that nodes can move.
    Ending {
        has_hung: bool,
    },
    GivenUp,
}

pub struct Router {
    state: State,
    generation: Generation,
    pub programs: Programs,
    pub deaths: Deaths,
    retry: Retry,
}

impl Default for Router {
    fn default() -> Self {
        Self {
            state: State::Waiting { until: Duration::ZERO },
            generation: 0,
            programs: Programs::default(),
            deaths: Deaths::default(),
            retry: Retry::default(),
        }
    }
}

impl Router {
    pub fn pid(&self) -> Option<u32> {
        if let State::Running { pid } = self.state { Some(pid) } else { None }
    }

    pub fn is_given_up(&self) -> bool {
        self.state == State::GivenUp
    }

    pub fn deadline(&self) -> Option<Duration> {
        if let State::Waiting { until } = self.state { Some(until) } else { None }
    }

    pub fn drive(&mut self, nodes: &mut Nodes) {
        if self.pid().is_some() && !nodes.stack.moved.is_empty() {
            log::info!("the router: restarting, so that some disks move to another worker");
            self.deaths.total += 1;
            self.kill(nodes, false);
        }
        if self.deadline().is_some_and(|until| nodes.stack.now.elapsed >= until) {
            moves::precede_a_router(&mut nodes.stack);
            self.generation = nodes.stack.unique();
            let program = self.programs.current.clone();
            nodes.stack.effects.push(Effect::LaunchRouter(self.generation, program));
            self.state = State::Launching;
        }
    }

    /// Returns a notice of the present router, which is for somebody else.
    pub fn hear(
        &mut self,
        nodes: &mut Nodes,
        of: Generation,
        event: RouterEvent,
    ) -> Option<Notice> {
        let now = nodes.stack.now.elapsed;
        match (event, &self.state) {
            _ if of != self.generation => {}
            (RouterEvent::Notice(notice), State::Running { .. } | State::Ending { .. }) => {
                return Some(notice);
            }
            (RouterEvent::Launched { pid }, State::Launching) => {
                self.state = State::Running { pid };
                self.retry = Retry::default();
                self.deaths.serving_since = Some(now);
                nodes.stack.has_router = nodes.stack.moved.is_empty();
                nodes.stack.locks_released = now;
                nodes.wake_all();
            }
            (RouterEvent::NotLaunched(obstacle), State::Launching) => {
                match self.retry.after("the router", obstacle, now, Duration::ZERO) {
                    Ok(until) => self.state = State::Waiting { until },
                    Err(reason) if self.fall_back(nodes, &reason) => {
                        self.state = State::Waiting { until: now }
                    }
                    Err(reason) => self.give_up(nodes, format!("the router: {reason}")),
                }
            }
            (RouterEvent::Hung, State::Running { .. }) => self.kill(nodes, true),
            (
                RouterEvent::Exited { death, busy, blamed },
                State::Running { .. } | State::Ending { .. },
            ) => {
                nodes.router_has_ended(&busy);
                if let Some(disk) = blamed {
                    // The last deaths count against the disk instead.
                    self.deaths.reset();
                    nodes.with_disk(disk, Disk::has_crashed_the_router);
                }
                match self.state {
                    State::Ending { has_hung: false } => self.state = State::Waiting { until: now },
                    State::Ending { has_hung: true } => self.died(
                        nodes,
                        Death { how: "killed because it hung".into(), crashed: false },
                    ),
                    _ => self.died(nodes, death),
                }
            }
            _ => {}
        }
        None
    }

    fn kill(&mut self, nodes: &mut Nodes, has_hung: bool) {
        nodes.stack.effects.push(Effect::KillRouter);
        self.state = State::Ending { has_hung };
    }

    /// `vblk restart router`. Returns false if there is no router to replace just now.
    pub fn upgrade(&mut self, nodes: &mut Nodes, program: &Program) -> bool {
        if self.pid().is_none() {
            return false;
        }
        log::info!("the router: restarting, as asked");
        self.programs.upgrade(program, nodes.stack.now.elapsed);
        self.deaths.total += 1;
        self.deaths.reset();
        self.kill(nodes, false);
        true
    }

    fn died(&mut self, nodes: &mut Nodes, Death { how, crashed }: Death) {
        if crashed {
            self.fall_back(nodes, &how);
        }
        let now = nodes.stack.now.elapsed;
        // Its clients only wait meanwhile, and whoever keeps killing it may stop.
        let after_a_kill = (!crashed).then_some(now + LONGEST_PAUSE);
        match self.deaths.note(now, Duration::ZERO).or(after_a_kill) {
            None => self.give_up(
                nodes,
                format!("the router keeps dying ({how}), so not all may be flushed"),
            ),
            Some(until) => {
                log::warn!("the router died ({how}); starting it again");
                self.state = State::Waiting { until };
            }
        }
    }

    fn fall_back(&mut self, nodes: &mut Nodes, trouble: &str) -> bool {
        let said = self.programs.fall_back("the router", trouble, nodes.stack.now.elapsed);
        said.map(|error| nodes.stack.notes.push_back(Note::FellBack(None, error))).is_some()
    }

    fn give_up(&mut self, nodes: &mut Nodes, error: String) {
        nodes.stack.outcome.errors.push(error);
        self.state = State::GivenUp;
    }
}
