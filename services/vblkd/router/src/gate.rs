//! Where a client's request enters the graph, and waits if its disk is over a limit or has had
//! its share of a backend. It holds no buffer here, and delays no revoke.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vblk_os::Slice;
use vblk_ring::{Op, Status};

use crate::fair::{A_REQUEST, Group, Standing};
use crate::limit::Limit;
use crate::meters::Mark;
use crate::node::State;
use crate::pool::Pool;
use crate::{Client, Edge, Files, Id, Router, Submission};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Share {
    pub iops: Option<u64>,
    /// Bytes a second.
    pub bandwidth: Option<u64>,
    /// A number that all disks on its backend have, and its weight among those, above zero.
    pub weight: Option<(usize, u32)>,
    /// Zeros cost its backend as much as other data.
    pub writes_zeros: bool,
}

/// A request as its client made it.
#[derive(Clone, Copy, Debug)]
pub struct Visit {
    pub disk: usize,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    pub arrived: Duration,
    /// How long it was held at the gate.
    pub waited: Duration,
    /// What it counts for in its disk's [`Standing`].
    cost: u64,
    pub(crate) mark: Mark,
}

impl Visit {
    fn bytes(&self) -> u64 {
        if self.op.has_data() { self.len } else { 0 }
    }
}

pub(crate) struct Gate {
    /// To the first node, in the disk's shape.
    edge: Edge,
    share: Share,
    requests: Limit,
    bytes: Limit,
    /// No client is let past the limits before this.
    next_amnesty: Duration,
    waiting: VecDeque<(Id, Client)>,
    pub standing: Standing,
}

impl Gate {
    fn opens_at(&self) -> Duration {
        self.requests.opens_at().max(self.bytes.opens_at())
    }

    pub fn is_ready(&self, now: Duration) -> bool {
        !self.waiting.is_empty() && self.opens_at() <= now
    }

    pub fn weight(&self) -> u64 {
        self.share.weight.map_or(1, |(_, weight)| weight.into())
    }

    fn let_through(&mut self, now: Duration, visits: &mut [Option<Visit>]) -> Option<Id> {
        let (id, _) = self.waiting.pop_front()?;
        let visit = visits[id as usize].as_mut()?;
        if visit.op != Op::Flush {
            self.requests.take(now, 1);
            self.bytes.take(now, visit.bytes());
        }
        let is_written = self.share.writes_zeros && matches!(visit.op, Op::Zero | Op::Unmap);
        visit.cost =
            A_REQUEST + if is_written { visit.len.min(u32::MAX.into()) } else { visit.bytes() };
        visit.waited = now - visit.arrived;
        self.standing.charge(now, visit.cost, self.weight());
        Some(id)
    }
}

#[derive(Default)]
pub(crate) struct Gates {
    by_disk: Vec<Option<Box<Gate>>>,
    groups: Vec<Group>,
    /// By request.
    visits: Vec<Option<Visit>>,
    waiting: usize,
    admitted: Vec<Id>,
}

impl Gates {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    fn all(&self) -> impl Iterator<Item = (usize, &Gate)> {
        self.by_disk.iter().enumerate().filter_map(|(disk, gate)| Some((disk, gate.as_deref()?)))
    }

    pub fn remove(&mut self, disk: usize) {
        if self.by_disk.get_mut(disk).and_then(Option::take).is_some() {
            self.regroup();
        }
    }

    fn regroup(&mut self) {
        let mut groups = std::collections::BTreeMap::<_, Group>::new();
        let holds = |it: &Gate| it.share != Share::default() || !it.waiting.is_empty();
        for (disk, gate) in self.all().filter(|(_, gate)| holds(gate)) {
            let backend = gate.share.weight.map(|(backend, _)| backend).ok_or(disk);
            groups.entry(backend).or_default().disks.push(disk);
        }
        self.groups = groups.into_values().collect();
        self.by_disk.iter_mut().flatten().for_each(|gate| gate.standing.clock = 0);
    }

    /// A request no longer keeps the backend busy.
    #[inline]
    pub fn release(&mut self, id: Id) {
        if let Some(Some(visit)) = self.visits.get_mut(id as usize)
            && visit.cost != 0
            && let Some(gate) = &mut self.by_disk[visit.disk]
        {
            gate.standing.in_flight -= std::mem::take(&mut visit.cost);
        }
    }

    #[inline]
    pub fn mark_of(&self, id: Id) -> Mark {
        self.visits.get(id as usize).and_then(Option::as_ref).map(|it| it.mark).unwrap_or_default()
    }

    /// Takes the record of a client's request that has ended.
    #[inline]
    pub fn leave(&mut self, id: Id) -> Option<Visit> {
        self.release(id);
        self.visits.get_mut(id as usize)?.take()
    }
}

impl<F: Files> Router<F> {
    /// Makes a disk, or changes one. `edge` leads to the first of `nodes`, and has the disk's
    /// shape. `copies` is [`crate::POOL_BYTES`] for writes that go to several nodes.
    pub fn set_disk(
        &mut self,
        disk: usize,
        edge: Edge,
        nodes: Vec<Option<Edge>>,
        share: Share,
        copies: Option<Slice>,
    ) {
        let node = self.define(disk);
        (node.state, node.children) = (State::Serving, nodes);
        node.steering.get_or_insert_default().size = edge.size;
        if node.lower.is_none() && copies.is_some() {
            (node.lower, node.pool) = (copies, Pool::new());
        }
        let gates = &mut self.gates.by_disk;
        gates.resize_with(gates.len().max(disk + 1), || None);
        let gate = gates[disk].get_or_insert_with(|| {
            let (requests, bytes, next_amnesty, waiting, standing) = Default::default();
            Box::new(Gate { edge, share, requests, bytes, next_amnesty, waiting, standing })
        });
        (gate.edge, gate.share) = (edge, share);
        gate.requests.set(share.iops);
        gate.bytes.set(share.bandwidth);
        gate.next_amnesty = gate.next_amnesty.min(gate.opens_at());
        self.gates.regroup();
    }

    /// Starts a request to a disk that has been set, as [`Self::submit`] does.
    pub fn submit_to(&mut self, disk: usize, submission: Submission, buffers: &mut Vec<Slice>) {
        let (id, Submission { client, op, offset, len, .. }) = (self.next_id(), submission);
        let (mark, arrived, waited) = (self.mark_from(disk), self.now, Duration::ZERO);
        let Gates { by_disk, visits, waiting, .. } = &mut self.gates;
        if visits.len() <= id as usize {
            visits.resize(id as usize + 1, None);
        }
        visits[id as usize] = Some(Visit { disk, op, offset, len, arrived, waited, cost: 0, mark });
        let gate = by_disk[disk].as_mut().expect("the disk has been set");
        let own = Edge { node: disk, export: 0, ..gate.edge };
        if gate.share != Share::default()
            && own.stops(op, offset, len).is_none()
            && submission.fits(buffers)
        {
            gate.waiting.push_back((id, client));
            *waiting += 1;
            return self.hold(&own, submission, buffers);
        }
        let is_steered = self.nodes[disk].steering.as_ref().is_some_and(|it| !it.is_absent());
        let edge = if is_steered { own } else { gate.edge };
        self.submit(&edge, submission, buffers);
    }

    /// Fails what waits at a disk's gate, and flushes all of its nodes.
    pub fn close_disk(&mut self, disk: usize, client: Client) {
        let Some(edge) = self.turn_away(disk) else { return };
        let flush = Submission {
            client,
            op: Op::Flush,
            offset: 0,
            len: 0,
            write_through: false,
            volatile: false,
        };
        self.submit(&Edge { node: disk, export: 0, ..edge }, flush, &mut Vec::new());
    }

    /// Fails what waits at a disk's gate, if it has one, and gives that one's edge.
    pub fn turn_away(&mut self, disk: usize) -> Option<Edge> {
        let gate = self.gates.by_disk.get_mut(disk)?.as_mut()?;
        let edge = gate.edge;
        self.gates.waiting -= gate.waiting.len();
        self.ended.extend(gate.waiting.drain(..).map(|(id, _)| (id, Status::Io)));
        self.settle();
        Some(edge)
    }

    /// Begins a turn. `now` never goes back.
    pub fn begin(&mut self, now: Duration) {
        (self.now, self.turn) = (now, self.turn + 1);
        if let Some(meters) = &mut self.meters {
            meters.recorder.look_at_switch();
        }
    }

    /// Starts what has waited and may go now. It follows a turn's submissions, so that it can
    /// choose among them. Returns whether there was any.
    #[inline]
    pub fn admit(&mut self) -> bool {
        if self.gates.waiting == 0 {
            return false;
        }
        let Gates { by_disk, groups, visits, admitted, .. } = &mut self.gates;
        for group in groups {
            group.choose(by_disk, self.now, |gate| {
                admitted.extend(gate.let_through(self.now, visits))
            });
        }
        self.start_the_admitted()
    }

    /// Lets go all that a limit holds back of a disk whose client has left, or is stopping a queue
    /// and will soon stop the others. It is charged all the same, and not let off again until that
    /// has been paid. This looks at every request that waits. Returns whether any went.
    pub fn pardon(&mut self, mut is_abandoned: impl FnMut(Client) -> bool) -> bool {
        let (now, Gates { by_disk, groups, visits, admitted, .. }) = (self.now, &mut self.gates);
        for disk in groups.iter().flat_map(|group| &group.disks) {
            if let Some(gate) = &mut by_disk[*disk]
                && (gate.next_amnesty..gate.opens_at()).contains(&now)
                && gate.waiting.iter().any(|(_, client)| is_abandoned(*client))
            {
                admitted.extend(std::iter::from_fn(|| gate.let_through(now, visits)));
                gate.next_amnesty = gate.opens_at();
            }
        }
        self.start_the_admitted()
    }

    fn start_the_admitted(&mut self) -> bool {
        let mut admitted = std::mem::take(&mut self.gates.admitted);
        self.gates.waiting -= admitted.len();
        let any = !admitted.is_empty();
        admitted.drain(..).for_each(|id| self.arrive(id));
        self.gates.admitted = admitted;
        self.settle();
        any
    }

    /// When a limit next lets something go, or it is time to look for room again. What waits for
    /// its share goes when another request ends.
    pub fn deadline(&self) -> Option<Duration> {
        let gates = self.gates.groups.iter().flat_map(|group| &group.disks);
        let gates = gates.filter_map(|disk| self.gates.by_disk[*disk].as_deref());
        gates
            .filter(|it| !it.waiting.is_empty())
            .map(Gate::opens_at)
            .filter(|due| *due > self.now)
            .chain(self.stalled.due)
            .min()
    }
}
