//! Where a client's request enters the graph, and waits if its disk is over a limit or has had
//! its share of a backend. It holds no buffer here, and delays no revoke.
//!
//! Only groups in which something waits are looked at, and in those only the disks that have had
//! requests lately. So an idle disk costs nothing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slab::Slab;
use vblk_ring::Op;

use crate::fair::{Contender, Group, REQUEST_COST, Standing};
use crate::limit::Limit;
use crate::request::Id;
use crate::trace::Mark;
use crate::{Client, Edge, Submission};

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

/// What the disks of a group have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GroupName {
    Backend(usize),
    /// A disk without a weight is a group of its own.
    Disk(usize),
}

impl GroupName {
    fn of(disk: usize, share: &Share) -> Self {
        share.weight.map_or(Self::Disk(disk), |(backend, _)| Self::Backend(backend))
    }
}

struct Gate {
    /// To the first node, in the disk's shape.
    edge: Edge,
    share: Share,
    /// The key of its group.
    group: usize,
    requests: Limit,
    bytes: Limit,
    /// No abandoned request is let past the limits before this time.
    next_release: Duration,
    waiting: VecDeque<(Id, Client)>,
    standing: Standing,
}

impl Gate {
    fn opens_at(&self) -> Duration {
        self.requests.opens_at().max(self.bytes.opens_at())
    }

    /// Takes the next request that waits, and charges the disk for it.
    fn let_through(&mut self, now: Duration, visits: &mut [Option<Visit>]) -> Option<Id> {
        let (id, _) = self.waiting.pop_front()?;
        let visit = visits[id as usize].as_mut()?;
        if visit.op != Op::Flush {
            self.requests.take(now, 1);
            self.bytes.take(now, visit.bytes());
        }
        let is_written = self.share.writes_zeros && matches!(visit.op, Op::Zero | Op::Unmap);
        let bytes = if is_written { visit.len.min(u32::MAX.into()) } else { visit.bytes() };
        visit.cost = REQUEST_COST + bytes;
        visit.waited = now - visit.arrived;
        self.standing.charge(now, visit.cost, self.weight());
        Some(id)
    }
}

impl Contender for Gate {
    fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn is_ready(&self, now: Duration) -> bool {
        self.has_waiting() && self.opens_at() <= now
    }

    fn weight(&self) -> u64 {
        self.share.weight.map_or(1, |(_, weight)| weight.into())
    }

    fn standing(&self) -> &Standing {
        &self.standing
    }

    fn standing_mut(&mut self) -> &mut Standing {
        &mut self.standing
    }
}

#[derive(Default)]
pub(crate) struct Gates {
    by_disk: Vec<Option<Box<Gate>>>,
    groups: Slab<Group>,
    /// Each group's key, and how many disks it has.
    names: BTreeMap<GroupName, (usize, usize)>,
    /// The keys of the groups in which something may wait.
    busy: Vec<usize>,
    /// By request.
    visits: Vec<Option<Visit>>,
    waiting: usize,
    /// Requests that may start now, for the caller to take.
    pub admitted: VecDeque<Id>,
}

impl Gates {
    /// How many requests wait at all gates.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// Makes a disk's gate, or changes it.
    pub fn set(&mut self, disk: usize, edge: Edge, share: Share) {
        // Joining comes first, so that a group whose only disk this is goes on.
        let name = GroupName::of(disk, &share);
        let (group, members) =
            self.names.entry(name).or_insert_with(|| (self.groups.insert(Group::default()), 0));
        *members += 1;
        let group = *group;
        let mut gate = self.take(disk).unwrap_or_else(|| {
            Box::new(Gate {
                edge,
                share,
                group,
                requests: Limit::default(),
                bytes: Limit::default(),
                next_release: Duration::ZERO,
                waiting: VecDeque::new(),
                standing: Standing::default(),
            })
        });
        gate.edge = edge;
        gate.share = share;
        gate.group = group;
        gate.requests.set(share.iops);
        gate.bytes.set(share.bandwidth);
        gate.next_release = gate.next_release.min(gate.opens_at());
        self.groups[group].welcome(&mut gate.standing);
        if gate.has_waiting() || gate.standing.in_flight > 0 {
            self.busy.extend(self.groups[group].enlist(disk, &mut gate.standing).then_some(group));
        }
        if self.by_disk.len() <= disk {
            self.by_disk.resize_with(disk + 1, || None);
        }
        self.by_disk[disk] = Some(gate);
    }

    /// Nothing may wait at the gate any more.
    pub fn remove(&mut self, disk: usize) {
        self.take(disk);
    }

    /// Takes a gate out of the table, and out of its group.
    fn take(&mut self, disk: usize) -> Option<Box<Gate>> {
        let mut gate = self.by_disk.get_mut(disk)?.take()?;
        self.groups[gate.group].dismiss(disk, &mut gate.standing);
        let name = GroupName::of(disk, &gate.share);
        let (_, members) = self.names.get_mut(&name)?;
        *members -= 1;
        if *members == 0 {
            self.names.remove(&name);
            self.groups.remove(gate.group);
            self.busy.retain(|group| *group != gate.group);
        }
        Some(gate)
    }

    /// Records a request to a disk that has been set. Returns the disk's edge, and whether it has
    /// a limit or a weight, so that the request must [`Self::queue`].
    #[inline]
    pub fn begin_visit(
        &mut self,
        id: Id,
        disk: usize,
        submission: &Submission,
        now: Duration,
        mark: Mark,
    ) -> (Edge, bool) {
        let Submission { op, offset, len, .. } = *submission;
        if self.visits.len() <= id as usize {
            self.visits.resize(id as usize + 1, None);
        }
        let waited = Duration::ZERO;
        let visit = Visit { disk, op, offset, len, arrived: now, waited, cost: 0, mark };
        self.visits[id as usize] = Some(visit);
        let gate = self.by_disk[disk].as_ref().expect("the disk has been set");
        (gate.edge, gate.share != Share::default())
    }

    #[inline]
    pub fn queue(&mut self, disk: usize, id: Id, client: Client) {
        let gate = self.by_disk[disk].as_mut().expect("the disk has been set");
        gate.waiting.push_back((id, client));
        self.waiting += 1;
        if self.groups[gate.group].enlist(disk, &mut gate.standing) {
            self.busy.push(gate.group);
        }
    }

    /// Adds to `admitted` what may go in this turn.
    pub fn admit(&mut self, now: Duration) {
        self.busy.retain(|group| {
            self.groups[*group].choose(&mut self.by_disk, now, |gate| {
                self.admitted.extend(gate.let_through(now, &mut self.visits));
                self.waiting -= 1;
            })
        });
    }

    /// Adds to `admitted` all that a limit holds back of each disk that has an abandoned request.
    /// The disk is charged all the same, and is not let off again until that has been paid.
    pub fn release_abandoned(
        &mut self,
        now: Duration,
        mut is_abandoned: impl FnMut(Client) -> bool,
    ) {
        for disk in self.busy.iter().flat_map(|group| self.groups[*group].contenders()) {
            if let Some(gate) = &mut self.by_disk[*disk]
                && (gate.next_release..gate.opens_at()).contains(&now)
                && gate.waiting.iter().any(|(_, client)| is_abandoned(*client))
            {
                self.waiting -= gate.waiting.len();
                self.admitted
                    .extend(std::iter::from_fn(|| gate.let_through(now, &mut self.visits)));
                gate.next_release = gate.opens_at();
            }
        }
    }

    /// Returns a disk's edge, and takes all that waits at its gate.
    pub fn take_waiting(&mut self, disk: usize) -> Option<(Edge, impl Iterator<Item = Id>)> {
        let gate = self.by_disk.get_mut(disk)?.as_mut()?;
        self.waiting -= gate.waiting.len();
        Some((gate.edge, gate.waiting.drain(..).map(|(id, _)| id)))
    }

    /// When a limit next lets something go. What waits for its share goes when a request ends.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let disks = self.busy.iter().flat_map(|group| self.groups[*group].contenders());
        let gates = disks.filter_map(|disk| self.by_disk[*disk].as_deref());
        gates.filter(|gate| gate.has_waiting()).map(Gate::opens_at).filter(|due| *due > now).min()
    }

    /// Notes that a request no longer keeps the backend busy.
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
