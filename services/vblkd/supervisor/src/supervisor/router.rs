//! Starts the router, hears from its workers, and starts everything over when it dies.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde_json::Value;

use vblk_os::{Link, shm};
use vblk_router::Event as RouterEvent;

use super::child::{self, Child, Death};
use super::{Ask, Event, Job, Phase, Supervisor, workers};
use vblk_protocol::{Boot, Notice, Order};

pub struct Process {
    pub child: Child,
    serial: u64,
    workers: Vec<Arc<Link>>,
}

impl Supervisor {
    pub(super) fn start_router(&mut self) {
        self.serials += 1;
        match self.spawn_router(self.serials) {
            Ok(process) => {
                (self.router, self.router_due) = (Some(process), Instant::now());
                self.router_deaths.serving_since = Some(Instant::now());
            }
            Err(error) => self.give_up(format!("the router cannot be started: {error}")),
        }
    }

    fn spawn_router(&self, serial: u64) -> std::io::Result<Process> {
        let child =
            Child::spawn(self.router_program.executable(), "router", "router", "router".into())?;
        let (mut workers, mut theirs) = (vec![child.link.clone()], Vec::new());
        for _ in 1..*workers::COUNT {
            let (link, end) = Link::pair()?;
            workers.push(Arc::new(link));
            theirs.push(end);
        }
        theirs.extend(self.keeper.new_router(serial, workers.len())?);
        let handles: Vec<_> = [&self.counters.0, &self.server.tracer.memory]
            .into_iter()
            .chain(&theirs)
            .map(AsFd::as_fd)
            .chain(shm::source()?)
            .collect();
        let of_a_drive = matches!(self.job, Job::ServeDrive { .. });
        let boot = Boot { workers: workers.len(), schemes: self.job.schemes(), of_a_drive };
        // If it is dead already, the listeners say so.
        let _ = child.link.send(&boot, &handles);
        for link in &workers {
            child::listen(link.clone(), self.events.clone(), move |notice| Event::Router {
                serial,
                notice,
            })?;
        }
        Ok(Process { child, serial, workers })
    }

    pub(super) fn tell_router(&mut self, node: usize, order: &Order, handles: &[BorrowedFd]) {
        for position in 0..self.nodes[node].workers.len() {
            self.tell_worker(self.nodes[node].workers[position], order, handles);
        }
    }

    /// Returns how many there are.
    pub(super) fn tell_workers(&mut self, order: &Order) -> usize {
        let count = self.router.as_ref().map_or(0, |router| router.workers.len());
        (0..count).for_each(|worker| self.tell_worker(worker, order, &[]));
        count
    }

    /// A router that cannot be told is killed, and its successor is told everything.
    pub(super) fn tell_worker(&mut self, worker: usize, order: &Order, handles: &[BorrowedFd]) {
        if let Some(router) = &mut self.router
            && router.workers[worker].send(order, handles).is_err()
        {
            router.child.kill();
        }
    }

    pub(super) fn hear_router(&mut self, serial: u64, notice: Option<(Notice, Vec<OwnedFd>)>) {
        if self.router.as_ref().is_none_or(|router| router.serial != serial) {
            // One worker's last words can come after the end of another's link.
            if let Some((Notice::Writer { node, writer }, _)) = notice {
                self.nodes[node].claim.hear_from_dead_router(writer);
            }
            return;
        }
        let (notice, handles) = notice.unzip();
        match notice {
            None => self.router_died(),
            Some(Notice::NeedsTick { worker }) => drop(self.clock.asking.insert(worker)),
            Some(Notice::Writer { node, writer }) => self.set_writer(node, writer),
            Some(Notice::Evicted { node }) => self.nodes[node].claim.eviction_is_done(),
            Some(Notice::Identify { node, question, here, peer }) => {
                self.identify(serial, node, question, [here, peer])
            }
            Some(Notice::Clients { clients, .. }) => self.hear_clients(clients),
            Some(Notice::Reshaped { .. }) => {}
            Some(Notice::Lacks { node, reason }) => self.fail(node, reason),
            Some(Notice::Router(RouterEvent::Hung { node })) => self.function_hung(node),
            Some(Notice::Router(RouterEvent::Poison { node, export, what })) => {
                self.note_poison(node, export, &what)
            }
            Some(Notice::Question { question, method }) => {
                self.take_question(serial, question, &method)
            }
            Some(Notice::Region { node, seat, region, range }) => {
                self.lend(node, seat, region, range, handles.unwrap_or_default())
            }
            Some(Notice::Opened { node, result: Ok(()) }) => self.disk_opened(node),
            Some(
                Notice::Opened { node, result: Err(reason) }
                | Notice::Router(RouterEvent::Failed { node, reason }),
            ) => {
                self.fail(node, reason);
            }
            Some(Notice::Closed { node, result }) => {
                self.log_usage(node);
                self.stopped(node, result);
            }
            Some(Notice::Classified { node, serial, result }) => {
                self.classifier_taken(node, serial, result)
            }
            // The worker sends that as `Classified`.
            Some(Notice::Router(RouterEvent::ClassifierStopped { .. })) => {}
            Some(Notice::Router(RouterEvent::Faulted { node, what })) => {
                log::warn!("{}: {what}", self.title(node))
            }
            Some(Notice::Router(RouterEvent::Fenced { node })) => {
                self.nodes[node].function.fenced()
            }
            Some(Notice::Router(RouterEvent::Removed { node })) => {
                self.nodes[node].remembered_by.iter_mut().for_each(|count| *count -= 1)
            }
            Some(Notice::Router(RouterEvent::Misbehaved { node, reason })) => {
                self.function_died(node, Some(&reason))
            }
            Some(Notice::Router(RouterEvent::Full { node, full })) => self.note_full(node, full),
            Some(Notice::Blocking { node, reason }) => self.note_blocking(node, &reason),
        }
    }

    /// Answers a client of a drive's scheme, whose first node is the drive.
    fn take_question(&mut self, serial: u64, question: usize, method: &str) {
        let ((answer, answered), events) = (mpsc::channel(), self.events.clone());
        match method {
            "status" => self.answer(Ask::Status, answer),
            _ => self.command(0, method, Value::Null, answer),
        }
        std::thread::spawn(move || {
            let answer = answered.recv().unwrap_or_else(|error| Err(error.to_string()));
            let order = Order::Answer { question, answer: answer.map(|it| format!("{it:#}\n")) };
            let _ = events.send(Event::ForRouter { serial, order });
        });
    }

    /// Passes on an order that was made for the router with this serial number.
    pub(super) fn forward(&mut self, serial: u64, order: &Order) {
        if self.router.as_ref().is_some_and(|router| router.serial == serial) {
            match order {
                Order::Identified { node, .. } => self.tell_router(*node, order, &[]),
                _ => self.tell_worker(0, order, &[]),
            }
        }
    }

    /// The functions restart with it. Its files stay locked, and go to the next router once its
    /// last I/O has ended.
    pub(super) fn end_router(&mut self) -> Option<Death> {
        let death = self.router.take().map(|router| router.child.reap());
        for node in 0..self.nodes.len() {
            let had_process = self.nodes[node].function.pid().is_some();
            self.end_function(node, false);
            let state = &mut self.nodes[node];
            state.function.fenced();
            state.lacks_space = false;
            state.claim.router_has_ended();
            state.remembered_by = state.remembered_by.map(|_| 0);
            state.function.deaths.total += u64::from(had_process);
            // One that has failed and has a process is waiting for its server.
            if state.is_active() || (had_process && state.phase != Phase::Stopped) {
                state.phase = Phase::Waiting;
            }
        }
        death
    }

    pub(super) fn router_hung(&mut self, serial: u64) {
        if let Some(router) = self.router.as_mut().filter(|it| it.serial == serial) {
            log::warn!("the router hangs; killing it");
            self.keeper.router_crashed();
            router.child.kill();
        }
    }

    fn router_died(&mut self) {
        let Some(Death { how, crashed }) = self.end_router() else { return };
        if crashed {
            self.keeper.router_crashed();
            self.fall_back(None, &how);
        }
        if let Some(survey) = self.open_survey() {
            (survey.unanswered, survey.was_cut_short) = (0, true);
        }
        match self.router_deaths.note(Instant::now(), Duration::ZERO) {
            None => {
                self.give_up(format!("the router keeps dying ({how}), so not all may be flushed"))
            }
            Some(due) => {
                log::warn!("the router died ({how}); starting the stack again");
                self.router_due = due;
            }
        }
    }

    fn give_up(&mut self, error: String) {
        self.errors.push(error);
        for node in self.nodes.iter_mut().filter(|node| node.phase == Phase::Waiting) {
            node.phase = Phase::Stopped;
        }
        self.stop();
    }
}
