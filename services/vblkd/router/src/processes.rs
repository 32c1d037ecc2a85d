//! The owner's calls for the life of a function's or a driver's process: it is attached, serves,
//! is watched, and is detached when it dies. Its successor is given what it left unanswered.

use std::collections::{BTreeMap, BTreeSet};

use vblk_os::Slice;
use vblk_ring::{Fault, Status};
use vblk_sums::Table;

use crate::checker::Checker;
use crate::lease::Leases;
use crate::node::{Availability, Driver, Function, Node};
use crate::poison::Trials;
use crate::request::{Id, Request, Requests, Stage};
use crate::ring::{Pulse, Ring};
use crate::{Attachment, Edge, Event, Files, Router};

/// Which processes the watchdog has to look after.
#[derive(Default)]
pub(crate) struct Watchdog {
    /// How many of the attached processes answer pings.
    watched: usize,
    /// The nodes that had an unanswered ping at the last tick.
    pinged: BTreeSet<usize>,
    /// The functions that have suspects here, and whether each still waits for its turn at trials.
    with_suspects: BTreeMap<usize, bool>,
}

fn has_suspects(requests: &Requests, node: usize) -> bool {
    requests.count_at(node) > 0
        && requests.iter().any(|(_, it)| it.node == node && Trials::is_suspect(it))
}

impl<F: Files> Router<F> {
    /// Lets a starting function reach its children. Requests wait until [`Self::serve`].
    pub fn attach(&mut self, index: usize, attachment: Attachment) -> Result<(), Fault> {
        let Attachment { ring, own, upper, lower, sums, children, exports } = attachment;
        let table = sums.map(|it| Table::new(it).ok_or(Fault("its table of sums is too small")));
        let checker = table.transpose()?.map(Checker::new);
        let ring = Ring::new(index, ring, true)?;
        let leases = Leases::new(exports, self.lease_capacity);
        let mut function = Function::new(own, upper, lower, checker, leases);
        function.trials = Trials::new(self.peers.flag_of(index));
        if let Node::Function(predecessor) = self.nodes.get_mut(index) {
            assert!(!predecessor.is_fencing, "its predecessor is fenced");
            function.trials = std::mem::take(&mut predecessor.trials);
        }
        self.install(index, Node::Function(Box::new(function)), ring);
        self.nodes.set_children(index, children);
        Ok(())
    }

    /// Gives a starting driver its ring, and [`crate::POOL_BYTES`] as region 0. Requests wait
    /// until [`Self::serve`]. `echoes` says that it answers pings, however slow its device is.
    pub fn attach_driver(
        &mut self,
        index: usize,
        ring: Slice,
        pool: Slice,
        echoes: bool,
    ) -> Result<(), Fault> {
        let ring = Ring::new(index, ring, echoes)?;
        self.install(index, Node::Driver(Box::new(Driver::new(pool))), ring);
        Ok(())
    }

    /// Puts a new process's node in the place of its predecessor's, whose requests it inherits.
    fn install(&mut self, index: usize, mut node: Node, mut ring: Ring) {
        let mut process =
            self.nodes.get_mut(index).process().map(std::mem::take).unwrap_or_default();
        assert!(process.ring.is_none(), "its predecessor is detached");
        self.watchdog.watched += usize::from(ring.answers_pings);
        ring.activate(&mut self.active);
        process.ring = Some(ring);
        process.availability = Availability::Paused;
        *node.process().expect("a function or a driver") = process;
        self.nodes.replace(index, node);
    }

    /// Sends requests to an attached process, first those that its predecessor left.
    /// Its calls will not cross multiples of `boundary`, unless that is zero.
    pub fn serve(&mut self, index: usize, boundary: u64) {
        if let Some(process) = self.nodes.get_mut(index).process().filter(|it| it.ring.is_some()) {
            process.boundary = boundary;
            self.serve_in_turn(index);
        }
    }

    /// Leaves a function paused if it has suspects here, and another worker is trying its own.
    fn serve_in_turn(&mut self, index: usize) {
        let node = self.nodes.get_mut(index);
        if let Node::Function(function) = node
            && has_suspects(&self.requests, index)
        {
            let must_wait = !function.trials.take_turn();
            self.watchdog.with_suspects.insert(index, must_wait);
            if must_wait {
                return;
            }
        }
        node.process().expect("it is attached").availability = Availability::Serving;
        self.replay(index);
    }

    /// Gives up the turns at trials that are not needed any more, and takes those that are free.
    fn pass_on_turns(&mut self) {
        for (index, is_waiting) in std::mem::take(&mut self.watchdog.with_suspects) {
            let Node::Function(function) = self.nodes.get_mut(index) else { continue };
            if is_waiting {
                self.serve_in_turn(index);
            } else if has_suspects(&self.requests, index) {
                self.watchdog.with_suspects.insert(index, false);
            } else {
                function.trials.end_turn();
            }
        }
    }

    /// Changes an attached process's surroundings without a restart. `children` are the same
    /// children, perhaps grown. A `withdrawn` export loses its leases and its bar, so that its
    /// number can be used again. A driver has none of these, so nothing changes for one.
    pub fn reshape(
        &mut self,
        index: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
        withdrawn: &[u16],
    ) {
        if let Node::Function(function) = self.nodes.get_mut(index) {
            function.leases.extend_to(exports);
            withdrawn.iter().for_each(|export| function.withdraw(*export));
            self.nodes.set_children(index, children);
        }
    }

    /// Fails the calls for these exports, until the node is next attached.
    pub fn bar(&mut self, index: usize, exports: Vec<u16>) {
        if let Node::Function(function) = self.nodes.get_mut(index) {
            function.bar(exports);
        }
    }

    /// Takes a driver's answer to a [`crate::Loan`].
    pub fn lent(&mut self, index: usize, region: u32, mapped: bool) {
        if let Node::Driver(driver) = self.nodes.get_mut(index) {
            driver.note_mapped(region, mapped);
        }
    }

    /// Has requests wait for a node that could not be set up yet, until it is, or is given up on.
    /// It changes nothing for a node that serves.
    pub fn pause(&mut self, index: usize) {
        if let Node::Vacant = self.nodes.get(index) {
            self.nodes.replace(index, Node::Awaited(Box::default()));
        }
        if let Some(process) = self.nodes.get_mut(index).process().filter(|it| it.ring.is_none()) {
            process.availability = Availability::Paused;
        }
    }

    /// Gives up on a detached node: every request to it fails.
    pub fn fail(&mut self, index: usize) {
        self.nodes.get_mut(index).fail();
        self.replay(index);
    }

    fn replay(&mut self, index: usize) {
        if let Node::Function(function) = self.nodes.get_mut(index) {
            function.trials.schedule(&mut function.process.parked, &mut self.requests);
        }
        self.unpark(index);
        // A successor does not know whom its predecessor turned away.
        self.retry_stalled();
        self.settle();
    }

    /// Stops listening to a process, drops its leases and takes back its calls. `crashed`
    /// says that it was not ended from outside, so that one of those calls may be the cause.
    pub fn detach(&mut self, index: usize, crashed: bool) {
        let node = self.nodes.get_mut(index);
        let Some(process) = node.process() else { return };
        let Some(ring) = process.ring.take() else { return };
        process.availability = Availability::Paused;
        self.watchdog.watched -= usize::from(ring.answers_pings);
        self.watchdog.pinged.remove(&index);
        self.watchdog.with_suspects.entry(index).and_modify(|is_waiting| *is_waiting = false);
        self.active.retain(|active| *active != index);
        self.loans.retain(|loan| loan.node != index);

        let mut unanswered = match node {
            Node::Function(function) => function.begin_fence(),
            Node::Driver(driver) => driver.forget_process(),
            _ => Vec::new(),
        };
        let is_held = |it: &Request| it.node == index && matches!(it.stage, Stage::Called { .. });
        unanswered.extend(self.requests.iter().filter(|(_, it)| is_held(it)).map(|(id, _)| id));
        for id in unanswered {
            self.release_buffer(id);
            if crashed && self.blame(id) {
                self.end(id, Status::Io);
            } else {
                self.arrive(id);
            }
        }
        if let Node::Function(function) = self.nodes.get_mut(index) {
            function.trials.interrupt();
            self.finish_waits(index);
        }
        self.settle();
    }

    /// Counts a function's crash against a request. Returns true if that shows it to be poison.
    fn blame(&mut self, id: Id) -> bool {
        let request = &mut self.requests[id];
        let Request { node, op, extent, .. } = *request;
        let Node::Function(function) = self.nodes.get_mut(node) else { return false };
        let is_poison = function.trials.blame(id, request);
        if is_poison {
            let what = format!("{op:?} of {} bytes at {}", extent.len, extent.offset);
            self.events.push(Event::Poison { node, export: extent.export, what });
        }
        is_poison
    }

    /// Whether there is a reason for another [`Self::tick`].
    #[inline]
    pub fn needs_tick(&self) -> bool {
        let is_busy = self.requests.len() > self.stalled.len() + self.gates.waiting();
        (is_busy && self.watchdog.watched > 0)
            || !self.watchdog.pinged.is_empty()
            || !self.watchdog.with_suspects.is_empty()
    }

    /// Pings each process that has requests or is `awaited`, and names it for its doorbell.
    /// Detaches those that have not answered in time.
    pub fn tick(&mut self, awaited: &[usize], mut ring_doorbell: impl FnMut(usize)) {
        self.pass_on_turns();
        self.report_delays(&mut ring_doorbell);
        // The nodes to look at, and whether each has work.
        let pinged = std::mem::take(&mut self.watchdog.pinged);
        let mut nodes: BTreeMap<_, _> = pinged.into_iter().map(|index| (index, false)).collect();
        nodes.extend(awaited.iter().map(|index| (*index, true)));
        for (_, request) in self.requests.iter() {
            if let Some(process) = self.nodes.get_mut(request.node).process()
                && (matches!(request.stage, Stage::Called { .. }) || !process.parked.is_empty())
            {
                nodes.insert(request.node, true);
            }
        }
        for (index, has_work) in nodes {
            let node = self.nodes.get_mut(index);
            // A driver that is starting has a device to wait for.
            let listens =
                matches!(node, Node::Function(_)) || node.availability() == Availability::Serving;
            match node.ring().map_or(Pulse::Idle, |ring| ring.tick(listens && has_work)) {
                Pulse::Idle => {}
                Pulse::Pinged => {
                    self.watchdog.pinged.insert(index);
                    ring_doorbell(index);
                }
                Pulse::Awaited => _ = self.watchdog.pinged.insert(index),
                Pulse::Hung => {
                    self.events.push(Event::Hung { node: index });
                    self.detach(index, true);
                }
            }
        }
    }
}
