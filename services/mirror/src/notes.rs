//! What a mirror leaves in the stack's record, and what that proves at a later start.
//!
//! The headers of some legs cannot show that the others have not gone on without them. The notes
//! can: they *vouch* for the legs that are in sync, and stop vouching for a leg before any header
//! says that it is out. They count only for a leg whose header is of the same *session*, which is
//! one run of the stack, so notes that an earlier run left prove nothing.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_function::store::Uuid;
use vblk_function::{Context, MAX_LEGS, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Mirror;
use crate::examine::{Content, Found};
use crate::format::Tenure;
use crate::members::KEPT_VOUCHERS;
use crate::rot::{Lost, Rot};
use crate::scrub::{LastScrub, Scrub};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Notes {
    mirror: uuid::Uuid,
    owner: uuid::Uuid,
    epoch: u64,
    forced: u64,
    session: u64,
    /// One that each current leg has reached.
    generation: u64,
    /// Those that have had a header.
    legs: Vec<NotedLeg>,
    /// Why it has stopped, if another host has taken over.
    pub taken: Option<String>,
    scrub: Option<LastScrub>,
    running_scrub: Option<Scrub>,
    #[serde(default)]
    lost: Lost,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct NotedLeg {
    name: String,
    uuid: uuid::Uuid,
    is_current: bool,
    is_shared: bool,
    #[serde(default)]
    rot: Rot,
}

/// A leg that some version of the notes vouches for. All zeros stand for none.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Voucher {
    session: u64,
    leg: Uuid,
}

/// Every voucher that the record may hold. It is in the keep, because a process may die while the
/// record changes, and its successor gets the latest notes whether or not they are durable.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Vouchers {
    has_begun: u64,
    /// Room for those of an earlier session, of this one, and of legs that replace them.
    list: [Voucher; 4 * MAX_LEGS],
}

impl Notes {
    /// The record's notes, if they are about a mirror that one of the children is a leg of.
    pub(crate) fn about(cx: &Context, contents: &[Content]) -> Option<Self> {
        let notes = Self::deserialize(&cx.remembered().notes).ok()?;
        let mut legs = contents.iter().filter_map(Content::found);
        legs.any(|found| notes.is_about(found.mirror)).then_some(notes)
    }

    pub fn is_about(&self, mirror: Uuid) -> bool {
        *self.mirror.as_bytes() == mirror
    }

    pub fn tenure(&self) -> Tenure {
        let owner = self.owner.into_bytes();
        Tenure { owner, epoch: self.epoch.into(), forced: self.forced.into() }
    }

    /// Whether the child of this name has been a leg, and then whether it was in sync at the end.
    pub fn was_current(&self, name: &str) -> Option<bool> {
        self.legs.iter().find(|leg| leg.name == name).map(|leg| leg.is_current)
    }

    pub fn name_of(&self, uuid: Uuid) -> Option<&str> {
        self.leg(uuid).map(|leg| leg.name.as_str())
    }

    fn leg(&self, uuid: Uuid) -> Option<&NotedLeg> {
        self.legs.iter().find(|leg| *leg.uuid.as_bytes() == uuid)
    }

    /// Whether this host has acknowledged no write that the leg lacks.
    pub(crate) fn vouch_for(&self, found: &Found) -> bool {
        self.is_about(found.mirror)
            && self.session != 0
            && found.header.session == self.session
            && found.generation >= self.generation
            && self.leg(found.header.leg).is_some_and(|leg| leg.is_current)
    }

    /// Whether the mirror is known to have gone on without the leg.
    pub(crate) fn speak_against(&self, found: &Found) -> bool {
        let is_out = self.leg(found.header.leg).is_some_and(|leg| !leg.is_current)
            && self.legs.iter().any(|leg| leg.is_current);
        self.is_about(found.mirror)
            && found.header.tenure.epoch <= self.epoch
            && (is_out || found.generation < self.generation)
    }

    /// Whether no other host can reach this leg.
    pub fn is_private(&self, leg: Uuid) -> bool {
        self.leg(leg).is_some_and(|leg| !leg.is_shared)
    }

    fn vouchers(&self) -> impl Iterator<Item = Voucher> {
        let current = self.legs.iter().filter(|leg| leg.is_current && self.session != 0);
        current.map(|leg| Voucher { session: self.session, leg: leg.uuid.into_bytes() })
    }

    fn differ_from(&self, other: &Self) -> bool {
        *self != Self { generation: self.generation, ..other.clone() }
    }
}

impl Vouchers {
    fn load(cx: &Context) -> Vec<Voucher> {
        let Self { list, .. } = cx.keep().load(KEPT_VOUCHERS);
        list.into_iter().filter(|voucher| *voucher != Voucher::default()).collect()
    }

    fn store(cx: &Context, vouchers: impl IntoIterator<Item = Voucher>) {
        let mut kept = Self { has_begun: 1, ..Self::default() };
        kept.list.iter_mut().zip(vouchers).for_each(|(slot, voucher)| *slot = voucher);
        cx.keep().store(KEPT_VOUCHERS, &kept);
    }

    /// Takes the notes that the stack has started with, unless a predecessor has.
    pub fn begin(cx: &Context, notes: Option<&Notes>) {
        if cx.keep().load::<Self>(KEPT_VOUCHERS).has_begun == 0 {
            Self::store(cx, notes.into_iter().flat_map(Notes::vouchers));
        }
    }

    /// Lets the mirror go on whatever the record says, as the user has forced it to.
    pub fn overrule(cx: &Context) {
        Self::store(cx, []);
    }

    /// Follows a header of `session` on this leg, which notes of other sessions do not apply to.
    pub fn leg_has_entered(cx: &Context, session: u64, leg: Uuid) {
        let applies = |voucher: &Voucher| voucher.leg != leg || voucher.session == session;
        Self::store(cx, Self::load(cx).into_iter().filter(applies));
    }
}

impl Mirror {
    /// Goes on from what an earlier process has noted.
    pub(crate) fn resume_from(&self, notes: Notes) {
        self.set_last_scrub(notes.scrub);
        if self.briefing.force.is_none() {
            self.lost.replace(notes.lost.clone());
            self.scrubber.is_inherited.set(notes.running_scrub.is_some());
            self.scrubber.running.replace(notes.running_scrub.clone());
        }
        for member in &mut self.members.borrow_mut().list {
            member.rot = notes.leg(member.uuid).map(|leg| leg.rot).unwrap_or_default();
        }
        self.noted.replace(notes);
    }

    /// Passes on to the record what no request needs to wait for.
    pub(crate) async fn keep_notes(&self) {
        loop {
            self.changed.until(|| self.are_notes_due.take()).await;
            self.update_notes().await;
        }
    }

    fn notes(&self) -> Notes {
        let members = self.members.borrow();
        let taken = self.taken.get().cloned();
        let known = (0..).zip(&members.list).filter(|(_, member)| member.known != 0);
        let legs = known.map(|(child, member)| NotedLeg {
            name: member.name.clone(),
            uuid: uuid::Uuid::from_bytes(member.uuid),
            is_current: member.in_sync && taken.is_none(),
            is_shared: self.briefing.reach(child).is_shared,
            rot: member.rot,
        });
        let reached = members.list.iter().filter(|it| it.in_sync).map(|it| it.known);
        Notes {
            mirror: uuid::Uuid::from_bytes(self.uuid),
            owner: uuid::Uuid::from_bytes(members.tenure.owner),
            epoch: members.tenure.epoch.get(),
            forced: members.tenure.forced.get(),
            session: members.session,
            generation: reached.min().unwrap_or(0),
            legs: legs.collect(),
            scrub: self.scrubber.last.get(),
            running_scrub: self.scrubber.for_the_record(),
            lost: self.lost.borrow().clone(),
            taken,
        }
    }

    /// Whether the record may vouch for a leg that is not in sync.
    fn is_vouched_wrongly(&self) -> bool {
        let members = self.members.borrow();
        let is_in_sync = |leg| members.list.iter().any(|it| it.uuid == leg && it.in_sync);
        Vouchers::load(&self.cx).iter().any(|voucher| !is_in_sync(voucher.leg))
    }

    /// Returns once the record vouches only for legs that are in sync. If it can be neither
    /// written nor voided, clients wait as for space: a later start would believe it.
    pub(crate) async fn withdraw_vouchers(&self) -> Result<(), Status> {
        while self.is_vouched_wrongly() {
            let is_replaced = self.send_notes().await;
            if !is_replaced && self.is_vouched_wrongly() {
                self.record_is_stuck.set(true);
                self.report();
                return Err(Status::Full);
            }
        }
        if self.record_is_stuck.take() {
            self.cx.announce_room();
            self.report();
        }
        Ok(())
    }

    /// Brings the notes up to date, unless only the generation has changed.
    pub(crate) async fn update_notes(&self) {
        if !self.geometry.read_only && self.notes().differ_from(&self.noted.borrow()) {
            self.send_notes().await;
        }
    }

    /// Brings the notes up to date with the generation, so that an older copy of a leg is known.
    pub(crate) async fn finish_notes(&self) {
        if self.notes() != *self.noted.borrow() {
            self.send_notes().await;
        }
    }

    /// Returns whether the notes before are gone for good.
    async fn send_notes(&self) -> bool {
        let _held = self.noting.take().await;
        let mut notes = self.notes();
        self.noted.replace(notes.clone());
        let before = Vouchers::load(&self.cx);
        let added: Vec<_> = notes.vouchers().filter(|voucher| !before.contains(voucher)).collect();
        Vouchers::store(&self.cx, before.into_iter().chain(added.clone()));
        if self.cx.remember(json!(notes)).await {
            Vouchers::store(&self.cx, notes.vouchers());
            return true;
        }
        // Notes that failed may reach the record with some later write, so they must not vouch.
        let is_void = self.cx.remember(Value::Null).await;
        notes.legs.iter_mut().for_each(|leg| leg.is_current = false);
        let is_replaced = self.cx.remember(json!(notes)).await || is_void;
        let remains = |voucher: &Voucher| !is_replaced && !added.contains(voucher);
        Vouchers::store(&self.cx, Vouchers::load(&self.cx).into_iter().filter(remains));
        is_replaced
    }
}
