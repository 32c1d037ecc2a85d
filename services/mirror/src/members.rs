//! Which legs there are and what state each is in, and making that durable in their headers.
//!
//! A leg is *in sync* (it has every acknowledged write), *catching up* (it gets writes, and is
//! never read), or *out*. The last leg that is in sync is never put out. A leg that is out for
//! lack of space still gets headers and discards.

use anyhow::{Context as _, ensure};
use vblk_function::control::Cause;
use vblk_function::store::{self, BLOCK_BYTES, Block, Uuid};
use vblk_function::{Leg, Legs, MAX_LEGS, Status, join_all};
use zerocopy::{FromZeros, IntoBytes};

use crate::Mirror;
use crate::format::{DATA_OFFSET, HAS_SUMS, HEADER_MAGIC, Header, Slot, Tenure};
use crate::history::{History, Step};
use crate::notes::Vouchers;
use crate::rot::Rot;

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
    pub failed_reads: u32,
    pub rot: Rot,
    /// While it catches up: it durably has the regions below this, except the dirty ones.
    pub filled: usize,
    /// It was put out for lack of space, and has not been in sync since.
    pub was_full: bool,
    /// The same, for having been too slow.
    pub was_slow: bool,
    /// It is left out because another host may be running on it.
    pub is_in_use: bool,
}

impl Member {
    pub fn new(name: String, child: u8) -> Self {
        Self {
            uuid: Uuid::default(),
            name,
            child: Ok(child),
            in_sync: false,
            promoted: false,
            known: 0,
            tried: 0,
            copy: 0,
            failed_reads: 0,
            rot: Rot::default(),
            filled: 0,
            was_slow: false,
            was_full: false,
            is_in_use: false,
        }
    }

    fn put_out(&mut self, status: Status) {
        self.child = Err(status.to_string());
        self.in_sync = false;
        self.promoted = false;
        self.was_full = status.is_out_of_space();
        self.was_slow = false;
        self.filled = 0;
    }
}

#[derive(Default)]
pub struct Members {
    /// By child.
    pub list: Vec<Member>,
    /// An index into `list`, of a leg that is in sync.
    pub source: usize,
    /// The last generation that was written anywhere, or tried.
    pub generation: u64,
    /// How many changes there have been, and how many of them are durable.
    pub changes: u64,
    pub recorded: u64,
    /// How many times a leg has stopped being in sync, or has been put out.
    pub lapses: u64,
    /// Whether this process has moved the generation on for the writes that it lets through.
    pub announced: bool,
    /// The source that the headers durably name.
    pub recorded_source: Option<usize>,
    pub tenure: Tenure,
    /// That of the latest header: see `notes.rs`.
    pub session: u64,
    pub history: History,
}

/// What a mirror leaves for its successor in the keep: see `assemble.rs`.
pub const KEPT_RECORDED: usize = 0;
pub const KEPT_TRIED: usize = 8;
/// The legs that were in sync when a header was last tried, without those that it promoted.
pub const KEPT_IN_SYNC: usize = 16;
/// The mirror's UUID, once it has opened.
pub const KEPT_MIRROR: usize = KEPT_IN_SYNC + size_of::<[Uuid; MAX_LEGS]>();
/// 1 while any leg in sync reads as the source does. A crash of the stack and a failed write can
/// leave them different; the death of a process cannot, as its writes are done again.
pub const KEPT_ALIKE: usize = KEPT_MIRROR + size_of::<Uuid>();
/// Zero until this run of the stack writes a header.
const KEPT_SESSION: usize = KEPT_ALIKE + 8;
pub const KEPT_TENURE: usize = KEPT_SESSION + 8;
pub const KEPT_VOUCHERS: usize = KEPT_TENURE + size_of::<Tenure>();

impl Members {
    pub fn live(&self) -> impl Iterator<Item = u8> {
        self.list.iter().filter_map(|member| member.child.as_ref().ok().copied())
    }

    /// The legs that are out until they have room.
    pub fn full(&self) -> impl Iterator<Item = u8> {
        let full = (0..).zip(&self.list).filter(|(_, it)| it.was_full && it.child.is_err());
        full.map(|(child, _)| child)
    }

    /// The legs that are out until they answer promptly.
    pub fn slow(&self) -> impl Iterator<Item = u8> {
        let slow = (0..).zip(&self.list).filter(|(_, it)| it.was_slow && it.child.is_err());
        slow.map(|(child, _)| child)
    }

    /// The legs that are out, and that this process will take back. It notes what they miss.
    pub fn away(&self) -> impl Iterator<Item = u8> {
        self.full().chain(self.slow())
    }

    pub fn catching_up(&self) -> impl Iterator<Item = u8> {
        self.live().filter(|child| !self.is_in_sync(*child))
    }

    /// The legs that this process may still write to.
    pub fn written(&self) -> impl Iterator<Item = u8> {
        self.live().chain(self.full())
    }

    /// The source comes first: the router reads the rest of a block from it, for a write of a part.
    pub fn legs(&self, offset: u64) -> Legs {
        self.in_sync().chain(self.catching_up()).map(|child| Leg { child, offset }).collect()
    }

    /// The source first, then the others in the order in which they would succeed it.
    pub fn in_sync(&self) -> impl Iterator<Item = u8> {
        let all = self.list[self.source..].iter().chain(&self.list[..self.source]);
        all.filter(|member| member.in_sync).filter_map(|member| member.child.as_ref().ok().copied())
    }

    pub fn is_in_sync(&self, child: u8) -> bool {
        self.list[usize::from(child)].in_sync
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
        self.catching_up().next().is_some()
    }

    pub fn name_of(&self, child: u8) -> String {
        self.list[usize::from(child)].name.clone()
    }

    /// Returns how many reads that leg has failed.
    pub fn count_failed_read(&mut self, child: u8) -> u32 {
        let count = &mut self.list[usize::from(child)].failed_reads;
        *count = count.saturating_add(1);
        *count
    }

    pub fn absences(&self) -> Option<String> {
        let out = self.list.iter().filter_map(|member| match &member.child {
            _ if member.was_full => {
                Some(format!("leg {} is out of space, and returns when it has room", member.name))
            }
            _ if member.was_slow => {
                Some(format!("leg {} was too slow, and returns when it keeps up", member.name))
            }
            Err(why) => Some(format!("leg {} is out: {why}", member.name)),
            Ok(_) => None,
        });
        out.reduce(|all, next| format!("{all}; {next}"))
    }

    /// The one among the causes of [`Self::absences`] that is to be seen to first.
    pub fn cause_of_absences(&self) -> Option<Cause> {
        if self.list.iter().any(|member| member.is_in_use) {
            Some(Cause::OtherHostMayRun)
        } else if self.list.iter().any(|member| member.was_full) {
            Some(Cause::LegFull)
        } else if self.list.iter().any(|member| member.was_slow) {
            Some(Cause::LegSlow)
        } else {
            (!self.is_whole()).then_some(Cause::LegOut)
        }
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
            member.in_sync = other == slot;
            member.promoted = false;
            member.filled = 0;
        }
        self.lapses += 1;
        self.source = slot;
        self.changes += 1;
    }
}

impl Mirror {
    /// Takes the results of one operation on several legs. If a leg that is in sync did it,
    /// those that failed are put out; that still has to be recorded. A source that is only out of
    /// space stays while another leg might read differently, and the operation has then failed.
    pub(crate) fn weigh(&self, results: impl Iterator<Item = (u8, Status)>) -> Result<(), Status> {
        let mut members = self.members.borrow_mut();
        let live = results.filter(|(child, _)| members.live().any(|live| live == *child));
        let (done, mut failed): (Vec<_>, Vec<_>) =
            live.partition(|(_, status)| *status == Status::Ok);
        // That is how a remote driver says that another host has written the header.
        let is_taken = |(child, status): &&(u8, Status)| {
            *status == Status::ReadOnly && self.briefing.reach(*child).is_far
        };
        if let Some((child, _)) = failed.iter().find(is_taken) {
            drop(members);
            return Err(self.yield_leg(*child, None));
        }
        let Some(good) = members.in_sync().find(|child| done.iter().any(|(did, _)| did == child))
        else {
            let full = failed.iter().map(|(_, status)| *status).find(|it| it.is_out_of_space());
            return Err(full.unwrap_or(Status::Io));
        };
        let (source, may_differ) = (members.source(), self.cx.keep().load::<u8>(KEPT_ALIKE) == 0);
        let stays = |(child, status): &mut (u8, Status)| {
            *child == source && status.is_out_of_space() && may_differ
        };
        let result = failed.extract_if(.., stays).last().map_or(Ok(()), |(_, status)| Err(status));
        if failed.is_empty() {
            return result;
        }
        for (child, status) in failed {
            members.list[usize::from(child)].put_out(status);
            members.changes += 1;
            members.lapses += 1;
            // It may not have the sums that are new, and nothing else says so.
            self.regions.borrow_mut().set_intent_only(self.newly_covered());
            self.regions.borrow_mut().mark_missed(child, self.newly_covered());
        }
        if !members.list[members.source].in_sync {
            members.source = good.into();
            self.regions.borrow_mut().change_source(good);
        }
        drop(members);
        self.regions.borrow_mut().abandon_copy();
        self.note_if_alike();
        self.cx.drop_leases(self.layout().all());
        self.report();
        result
    }

    /// The source comes first.
    pub(crate) fn legs_in_sync(&self) -> Vec<u8> {
        self.members.borrow().in_sync().collect()
    }

    /// Lets legs that are away catch up.
    pub(crate) async fn take_back(&self, legs: &[u8]) {
        for &child in legs {
            let mut members = self.members.borrow_mut();
            members.list[usize::from(child)].child = Ok(child);
            members.changes += 1;
            self.regions.borrow_mut().mark_bitmap_stale(&self.layout());
            self.cx.drop_leases(self.layout().all());
        }
        self.report();
        // If this fails, the leg is out again or the next request hears of it.
        let _ = self.record().await;
    }

    /// Does `operation` on every live leg at once, and weighs the results.
    pub(crate) async fn on_every_leg(
        &self,
        operation: impl AsyncFn(u8) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let live = self.members.borrow().live().collect();
        self.on_legs(live, operation).await
    }

    async fn on_legs(
        &self,
        legs: Vec<u8>,
        operation: impl AsyncFn(u8) -> Result<(), Status>,
    ) -> Result<(), Status> {
        self.check_not_taken()?;
        let results = join_all(legs.iter().map(|child| operation(*child))).await;
        self.weigh(legs.into_iter().zip(results.into_iter().map(Status::from)))
    }

    /// Returns when the state of the legs, as it is on return, is durable.
    pub(crate) async fn record(&self) -> Result<(), Status> {
        self.check_not_taken()?;
        if self.geometry.read_only || self.members.borrow().is_recorded() {
            return Ok(());
        }
        let _held = self.metadata.take().await;
        while !self.members.borrow().is_recorded() {
            self.write_next_headers().await?;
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
        self.has_flushed.set(false);
        for _ in 0..2 {
            self.write_next_headers().await?;
        }
        self.members.borrow_mut().announced = true;
        Ok(())
    }

    /// Puts out the local legs that no longer have the header that they were given, as after a restore
    /// in place. A new header would make such a leg pass for current. The caller holds `metadata`.
    pub(crate) async fn put_out_replaced_legs(&self) {
        let is_near = |child: &u8| !self.briefing.reach(*child).is_far;
        let legs: Vec<_> = self.members.borrow().live().filter(is_near).collect();
        let is_replaced = async |child: u8| {
            let Member { known, copy, .. } = self.members.borrow().list[usize::from(child)];
            let mut block = Block::new_zeroed();
            for at in [copy, 1 - copy].map(|copy| u64::from(copy) * BLOCK_BYTES) {
                let read = self.cx.read(child, at, block.as_mut_bytes()).await;
                let is_ours = block.is_sound(HEADER_MAGIC) && block.store == self.uuid;
                // A leg that cannot be read is dealt with when a request fails on it.
                if read.is_err() || (is_ours && block.generation >= known) {
                    return false;
                }
            }
            known != 0
        };
        let found = join_all(legs.iter().map(|child| is_replaced(*child))).await;
        let replaced: Vec<_> =
            legs.into_iter().zip(found).filter_map(|(child, is)| is.then_some(child)).collect();
        let status =
            |child| (child, if replaced.contains(&child) { Status::Io } else { Status::Ok });
        let results: Vec<_> = self.members.borrow().live().map(status).collect();
        // If every leg in sync has been replaced, there is nothing better to go on with.
        if !replaced.is_empty() && self.weigh(results.into_iter()).is_ok() {
            for child in replaced {
                self.members.borrow_mut().list[usize::from(child)].child =
                    Err("it has been erased, or replaced by an older copy".into());
            }
            self.report();
        }
    }

    async fn write_next_headers(&self) -> Result<(), Status> {
        self.confirm_tenure().await?;
        self.put_out_replaced_legs().await;
        self.withdraw_vouchers().await?;
        {
            let mut members = self.members.borrow_mut();
            members.generation += 1;
            if self.cx.keep().load::<u64>(KEPT_SESSION) == 0 {
                self.cx.keep().store(KEPT_SESSION, &members.generation);
            }
            members.session = self.cx.keep().load(KEPT_SESSION);
        }
        self.write_headers().await?;
        self.update_notes().await;
        Ok(())
    }

    pub(crate) async fn write_headers(&self) -> Result<(), Status> {
        let Members { generation, changes, source, session, .. } = *self.members.borrow();
        let legs: Vec<_> = self.members.borrow().written().collect();
        for child in &legs {
            self.members.borrow_mut().list[usize::from(*child)].tried = generation;
        }
        let step = Step { writer: self.writer.into(), generation: generation.into() };
        self.members.borrow_mut().history.add(step);
        let header = self.header();
        let mut in_sync = [Uuid::default(); MAX_LEGS];
        for (kept, member) in in_sync.iter_mut().zip(&self.members.borrow().list) {
            *kept = if member.in_sync { member.uuid } else { Uuid::default() };
        }
        self.cx.keep().store(KEPT_IN_SYNC, &in_sync);
        self.cx.keep().store(KEPT_TRIED, &generation);
        self.on_legs(legs, async |child| {
            let (mut block, mut header) = (Block::new(HEADER_MAGIC, self.uuid), header.clone());
            let slot = usize::from(child);
            block.generation = generation.into();
            header.leg = header.slots[slot].leg;
            block.features = (if header.sums_offset == 0 { 0 } else { HAS_SUMS }).into();
            block.set_body(&header);
            let mut copy = self.members.borrow().list[slot].copy;
            let result = store::write_header(&self.cx, child, &mut block, &mut copy).await;
            self.members.borrow_mut().list[slot].copy = copy;
            result?;
            self.members.borrow_mut().list[slot].known = generation;
            Vouchers::leg_has_entered(&self.cx, session, header.leg);
            Ok(())
        })
        .await?;
        let mut members = self.members.borrow_mut();
        if members.changes == changes {
            members.recorded = changes;
            members.history.settle(step);
            members.recorded_source = Some(source);
            self.cx.keep().store(KEPT_RECORDED, &generation);
        }
        Ok(())
    }

    fn header(&self) -> Header {
        let members = self.members.borrow();
        let mut header = Header::new_zeroed();
        header.data_offset = DATA_OFFSET.into();
        header.region_size = self.layout().region_size.into();
        header.size = self.size_in_headers.get().into();
        header.source = (members.source as u64).into();
        header.count = (members.list.len() as u64).into();
        header.tenure = members.tenure;
        header.session = members.session.into();
        header.written_at = self.time().into();
        header.is_open = u64::from(!self.is_given_up.get()).into();
        let name = self.briefing.host.name.bytes();
        header.host.iter_mut().zip(name).for_each(|(to, from)| *to = from);
        let place = self.briefing.host.place.bytes();
        header.place.iter_mut().zip(place).for_each(|(to, from)| *to = from);
        header.history = members.history.clone();
        header.dispute = self.dispute.borrow().store();
        header.sums_offset = self.sums_at.get().unwrap_or(0).into();
        header.covered = self.covered_in_headers.get().into();
        for (filled, member) in header.filled.iter_mut().zip(&members.list) {
            filled.set(member.filled.try_into().ok().filter(|_| !member.in_sync).unwrap_or(0));
        }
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
