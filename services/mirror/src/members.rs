//! Which legs there are and what state each is in, and making that durable in their headers.
//!
//! A leg is *in sync* (it has every acknowledged write), *catching up* (it gets writes, and is
//! never read), or *out*. The last leg that is in sync is never put out.

use anyhow::{Context as _, ensure};
use vblk_function::store::{self, Block, Uuid};
use vblk_function::{Leg, Legs, MAX_LEGS, Status, join_all};
use zerocopy::FromZeros;

use crate::Mirror;
use crate::format::{DATA_OFFSET, HEADER_MAGIC, Header, Slot};

pub struct Member {
    pub uuid: Uuid,
    pub name: String,
    /// Or why it is out.
    pub child: Result<u8, String>,
    pub in_sync: bool,
    /// It has caught up. It counts as in sync only once every header says so: until then, a
    /// leg that it outvoted could still be started alone.
    pub promoted: bool,
    /// The newest generation that is durable on it.
    pub known: u64,
    /// The newest that it may have.
    pub tried: u64,
    /// The copy of its header that is sure to hold that.
    pub copy: u8,
    pub repairs: u32,
}

pub struct Members {
    pub list: Vec<Member>,
    /// An index into `list`, of a leg that is in sync.
    pub source: usize,
    /// The last generation that was written anywhere, or tried.
    pub generation: u64,
    /// How many changes there have been, and how many of them are durable.
    pub changes: u64,
    pub recorded: u64,
    /// Whether this process has moved the generation on for the writes that it lets through.
    pub announced: bool,
}

/// What a mirror leaves for its successor in the keep: see `assemble.rs`.
pub const KEPT_RECORDED: usize = 0;
pub const KEPT_TRIED: usize = 8;
/// The legs that were in sync when a header was last tried, without those that it promoted.
pub const KEPT_IN_SYNC: usize = 16;
/// The mirror's UUID, once it has opened.
pub const KEPT_MIRROR: usize = KEPT_IN_SYNC + size_of::<[Uuid; MAX_LEGS]>();
/// 1 once the legs have been alike, since the stack came up. Until then a crash may have left them different.
pub const KEPT_ALIKE: usize = KEPT_MIRROR + size_of::<Uuid>();

impl Members {
    pub fn live(&self) -> impl Iterator<Item = u8> {
        self.list.iter().filter_map(|member| member.child.as_ref().ok().copied())
    }

    pub fn legs(&self, offset: u64) -> Legs {
        self.live().map(|child| Leg { child, offset }).collect()
    }

    /// The source first, then the others in the order in which they would succeed it.
    pub fn in_sync(&self) -> impl Iterator<Item = u8> {
        let all = self.list[self.source..].iter().chain(&self.list[..self.source]);
        all.filter(|member| member.in_sync).filter_map(|member| member.child.as_ref().ok().copied())
    }

    pub fn source(&self) -> u8 {
        self.in_sync().next().expect("a leg is in sync")
    }

    pub fn is_recorded(&self) -> bool {
        self.changes == self.recorded
    }

    pub fn is_whole(&self) -> bool {
        self.list.iter().all(|member| member.child.is_ok())
    }

    pub fn is_catching_up(&self) -> bool {
        self.list.iter().any(|member| member.child.is_ok() && !member.in_sync)
    }

    pub fn name_of(&self, child: u8) -> String {
        self.list[usize::from(child)].name.clone()
    }

    /// Returns how many that leg has needed. One that is out needs more than any.
    pub fn count_repair(&mut self, child: u8) -> u32 {
        let member = &mut self.list[usize::from(child)];
        member.repairs =
            if member.child.is_ok() { member.repairs.saturating_add(1) } else { u32::MAX };
        member.repairs
    }

    pub fn absences(&self) -> Option<String> {
        let out = self.list.iter().filter_map(|member| {
            member.child.as_ref().err().map(|why| format!("leg {} is out: {why}", member.name))
        });
        out.reduce(|all, next| format!("{all}; {next}"))
    }

    /// The slot of a leg that may be forced while the mirror is in use.
    pub fn find_in_sync(&self, name: &str) -> anyhow::Result<usize> {
        let slot = self.list.iter().position(|member| member.name == name);
        let slot = slot.with_context(|| format!("it has no leg {name}"))?;
        ensure!(
            self.list[slot].in_sync,
            "leg {name} lacks writes that the mirror's users have seen"
        );
        Ok(slot)
    }

    /// Leaves one leg as the only one in sync.
    pub fn trust_only(&mut self, slot: usize) {
        for (other, member) in self.list.iter_mut().enumerate() {
            (member.in_sync, member.promoted) = (other == slot, false);
        }
        self.source = slot;
        self.changes += 1;
    }
}

impl Mirror {
    /// Takes the results of one operation on several legs. If a leg that is in sync did it,
    /// those that failed are put out; that still has to be recorded. A leg that is only out of
    /// space stays, and the operation has failed.
    pub(crate) fn weigh(&self, results: impl Iterator<Item = (u8, Status)>) -> Result<(), Status> {
        let mut members = self.members.borrow_mut();
        let live = results.filter(|(child, _)| members.live().any(|live| live == *child));
        let (done, failed): (Vec<_>, Vec<_>) = live.partition(|(_, status)| *status == Status::Ok);
        let full = failed.iter().map(|(_, status)| *status).find(|status| status.is_out_of_space());
        let Some(good) = members.in_sync().find(|child| done.iter().any(|(did, _)| did == child))
        else {
            return Err(full.unwrap_or(Status::Io));
        };
        let before = members.changes;
        for (child, status) in failed.into_iter().filter(|(_, status)| !status.is_out_of_space()) {
            for member in members.list.iter_mut().filter(|member| member.child == Ok(child)) {
                (member.child, member.in_sync, member.promoted) =
                    (Err(status.to_string()), false, false);
            }
            members.changes += 1;
        }
        if !members.list[members.source].in_sync {
            members.source = members
                .list
                .iter()
                .position(|member| member.child == Ok(good))
                .expect("it is live");
        }
        if members.changes != before {
            drop(members);
            drop(self.cx.revoke(self.layout.all()));
            self.report();
        }
        full.map_or(Ok(()), Err)
    }

    /// Does `operation` on every live leg at once, and weighs the results.
    pub(crate) async fn on_every_leg(
        &self,
        operation: impl AsyncFn(u8) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let live: Vec<_> = self.members.borrow().live().collect();
        let results = join_all(live.iter().map(|child| operation(*child))).await;
        self.weigh(live.into_iter().zip(results.into_iter().map(Status::from)))
    }

    /// Returns when the state of the legs, as it is on return, is durable.
    pub(crate) async fn record(&self) -> Result<(), Status> {
        if self.geometry.read_only || self.members.borrow().is_recorded() {
            return Ok(());
        }
        let _held = self.metadata.take().await;
        while !self.members.borrow().is_recorded() {
            self.members.borrow_mut().generation += 1;
            self.write_headers().await?;
        }
        Ok(())
    }

    /// Makes every leg's header say that the others have moved on, so that a copy of a leg from
    /// before now is known for what it is. That takes two rounds, as each header tells of the
    /// round before.
    pub(crate) async fn move_on(&self) -> Result<(), Status> {
        let _held = self.metadata.take().await;
        self.two_rounds().await
    }

    /// Does that once, before this process's first write.
    pub(crate) async fn announce_writes(&self) -> Result<(), Status> {
        if !self.members.borrow().announced {
            let _held = self.metadata.take().await;
            if !self.members.borrow().announced {
                self.two_rounds().await?;
            }
        }
        Ok(())
    }

    async fn two_rounds(&self) -> Result<(), Status> {
        for _ in 0..2 {
            self.members.borrow_mut().generation += 1;
            self.write_headers().await?;
        }
        self.members.borrow_mut().announced = true;
        Ok(())
    }

    pub(crate) async fn write_headers(&self) -> Result<(), Status> {
        let Members { generation, changes, .. } = *self.members.borrow();
        for member in self.members.borrow_mut().list.iter_mut().filter(|it| it.child.is_ok()) {
            member.tried = generation;
        }
        let header = self.header();
        let mut in_sync = [Uuid::default(); MAX_LEGS];
        for (kept, member) in in_sync.iter_mut().zip(&self.members.borrow().list) {
            *kept = if member.in_sync { member.uuid } else { Uuid::default() };
        }
        self.cx.keep().store(KEPT_IN_SYNC, &in_sync);
        self.cx.keep().store(KEPT_TRIED, &generation);
        self.on_every_leg(async |child| {
            let (mut block, mut header) = (Block::new(HEADER_MAGIC, self.uuid), header.clone());
            let slot =
                self.members.borrow().list.iter().position(|member| member.child == Ok(child));
            let slot = slot.ok_or(Status::Io)?;
            (block.generation, header.leg) = (generation.into(), header.slots[slot].leg);
            block.set_body(&header);
            let mut copy = self.members.borrow().list[slot].copy;
            let result = store::write_header(&self.cx, child, &mut block, &mut copy).await;
            self.members.borrow_mut().list[slot].copy = copy;
            result?;
            self.members.borrow_mut().list[slot].known = generation;
            Ok(())
        })
        .await?;
        let mut members = self.members.borrow_mut();
        if members.changes == changes {
            members.recorded = changes;
            self.cx.keep().store(KEPT_RECORDED, &generation);
        }
        Ok(())
    }

    fn header(&self) -> Header {
        let members = self.members.borrow();
        let mut header = Header::new_zeroed();
        header.data_offset = DATA_OFFSET.into();
        (header.region_size, header.size) =
            (self.layout.region_size.into(), self.layout.size.into());
        (header.source, header.count) =
            ((members.source as u64).into(), (members.list.len() as u64).into());
        for ((slot, tried), member) in
            header.slots.iter_mut().zip(&mut header.tried).zip(&members.list)
        {
            *tried = member.tried.into();
            *slot = Slot {
                leg: member.uuid,
                in_sync: u64::from(member.in_sync || member.promoted).into(),
                known: member.known.into(),
            };
        }
        header
    }
}
