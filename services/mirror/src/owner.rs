//! Which host may write a mirror's legs.
//!
//! Every header names an owner and an epoch. The epoch rises when the mirror is forced and when a
//! whole stack starts in a new place. A host that finds another owner at an equal or later epoch
//! has been replaced: it writes no leg again until its operator forces one.

use std::time::Duration;

use vblk_function::Status;
use vblk_function::control::Whereabouts;
use vblk_function::store::Uuid;

use crate::examine::{Found, peek};
use crate::format::{Header, Tenure};
use crate::intent::QUIET;
use crate::{Briefing, Mirror};

/// The owner in the headers of releases that named none.
const NOBODY: Uuid = [0; 16];
/// How long a look at a layered leg's header lets write leases be granted.
const CONFIRMED_FOR: Duration = Duration::from_secs(1);
/// Within this time the remote driver of a running host sees that a header has changed.
const DRIVER_NOTICES: Duration = Duration::from_secs(1);

/// What one leg says of its owner.
#[derive(Clone, Copy)]
pub struct Claim {
    pub tenure: Tenure,
    /// The owner has not stopped in an orderly way.
    pub is_open: bool,
    /// Another host can reach the leg.
    pub is_shared: bool,
}

impl Tenure {
    pub fn is_of_another(&self, host: Uuid) -> bool {
        self.owner != host && self.owner != NOBODY
    }

    /// Whether a leg with the tenure `found` has been taken from the holder of this one.
    pub fn yields_to(&self, found: &Self) -> bool {
        found.is_of_another(self.owner) && found.epoch >= self.epoch
    }

    /// The tenure of a host that forces a mirror whose legs have got as far as `epoch`.
    pub fn forced_by(owner: Uuid, epoch: u64) -> Self {
        let epoch = epoch.saturating_add(1).into();
        Self { owner, epoch, forced: epoch }
    }
}

/// The tenure under which `host` may start on these legs, or else the position of a leg that
/// belongs to another host. `noted` is the last tenure that the stack's record knows of.
pub fn judge(host: Uuid, legs: &[Claim], noted: Option<Tenure>) -> Result<Tenure, usize> {
    let epoch = legs.iter().map(|leg| leg.tenure.epoch).max().unwrap_or_default();
    let latest = || legs.iter().filter(|leg| leg.tenure.epoch == epoch);
    let is_foreign = |leg: &Claim| leg.tenure.epoch == epoch && leg.tenure.is_of_another(host);
    let Some(foreign) = legs.iter().position(is_foreign) else {
        let forced = latest().map(|leg| leg.tenure.forced).max().unwrap_or_default();
        return Ok(Tenure { owner: host, epoch, forced });
    };

    // The legs name another owner. That is in order only if its whole stack has moved here.
    let other = legs[foreign].tenure;
    let predates_a_force = |tenure: Tenure| tenure.epoch < other.forced;
    let is_disputed = latest().any(|leg| leg.tenure.is_of_another(other.owner))
        || legs.iter().any(|leg| leg.tenure.owner == host || predates_a_force(leg.tenure))
        || noted.is_some_and(predates_a_force);
    let has_its_own_leg = latest().any(|leg| !leg.is_shared);
    if is_disputed || !(has_its_own_leg || legs.iter().all(|leg| leg.tenure == other)) {
        return Err(foreign);
    }
    Ok(Tenure { owner: host, epoch: epoch.get().saturating_add(1).into(), ..other })
}

/// Why a stack that [`judge`] takes for one that has moved may be a copy, whose original still needs
/// the shared legs. A copy has the record and the local legs too, so those prove nothing.
pub fn doubt(legs: &[Claim], noted: Option<Tenure>, previous: Whereabouts) -> Option<&'static str> {
    let sees_a_shared_leg = legs.iter().any(|leg| leg.is_shared);
    let is_open = legs.iter().any(|leg| leg.is_open && leg.is_shared == sees_a_shared_leg);
    let latest = legs.iter().map(|leg| leg.tenure).max_by_key(|tenure| tenure.epoch);
    match previous {
        Whereabouts::StillThere => Some("whose config is still there"),
        Whereabouts::Gone if noted == latest => None,
        _ => is_open.then_some("which has not stopped cleanly, and may be running"),
    }
}

/// Why a mirror has stopped, and what to do. `header` is that of the leg, if it could be read.
pub fn refusal(mirror: &str, leg: &str, header: Option<&Header>) -> String {
    let host = header.map(|header| format!(" ({})", header.host_name())).unwrap_or_default();
    format!(
        "another host{host} has taken over leg {leg}, so this one writes nothing and keeps its own \
         legs as they are. To go on from that leg, stop the other host and this stack, and run \
         `vblk mirror force {mirror} {leg}`; to go on apart from it, force another leg"
    )
}

/// Why a leg must not be overwritten, if another host may be running on it.
pub(crate) fn in_use(briefing: &Briefing, child: u8, found: &Found) -> Option<String> {
    let header = &found.header;
    let is_foreign =
        briefing.reach(child).is_shared && header.tenure.is_of_another(briefing.host.id);
    (is_foreign && header.is_open != 0).then(|| {
        format!(
            "it belongs to {}, which may be running on it. Stop that stack first; if it is gone for \
             good, `vblk reload --force --overwrite LEG` destroys what it wrote",
            header.host_name()
        )
    })
}

impl Mirror {
    /// Ends all reading and writing, for good.
    pub(crate) fn yield_leg(&self, child: u8, header: Option<&Header>) -> Status {
        let why = refusal(&self.name, &self.members.borrow().name_of(child), header);
        if self.taken.set(why).is_ok() {
            self.cx.drop_leases(self.layout().all());
            self.report();
        }
        Status::Io
    }

    pub(crate) fn check_not_taken(&self) -> Result<(), Status> {
        self.taken.get().map_or(Ok(()), |_| Err(Status::Io))
    }

    /// Reads the headers that no remote driver can watch, because another function lies between.
    pub(crate) async fn confirm_tenure(&self) -> Result<(), Status> {
        let began = self.cx.now();
        let is_layered = |child: &u8| self.briefing.reach(*child).is_layered;
        let legs: Vec<_> = self.members.borrow().written().filter(is_layered).collect();
        // A leg that cannot be read fails the write that follows, too.
        self.check_owner_of(legs).await?;
        self.confirmed_until.set(began + CONFIRMED_FOR);
        self.check_not_taken()
    }

    /// Reads the legs' headers for a status. The health says what has come of it.
    pub(crate) async fn look_at_legs(&self) {
        if self.geometry.read_only || self.has_ended() || self.is_looking.replace(true) {
            return;
        }
        // A mirror that writes finds out by itself that another host has taken over.
        if !self.is_sweeping() {
            let is_shared = |child: &u8| self.briefing.reach(*child).is_shared;
            let legs = self.members.borrow().live().filter(is_shared).collect();
            let _ = self.check_owner_of(legs).await;
        }
        let held = self.metadata.take().await;
        self.put_out_replaced_legs().await;
        drop(held);
        let _ = self.record().await;
        self.is_looking.set(false);
    }

    pub(crate) async fn check_owner_of(&self, legs: Vec<u8>) -> Result<(), Status> {
        for child in legs {
            if let Ok(Some(found)) = peek(&self.cx, child).await
                && found.mirror == self.uuid
                && self.members.borrow().tenure.yields_to(&found.header.tenure)
            {
                return Err(self.yield_leg(child, Some(&found.header)));
            }
        }
        Ok(())
    }

    pub(crate) async fn confirm_tenure_if_due(&self) -> Result<(), Status> {
        let has_layers = self.briefing.reach.iter().any(|it| it.is_layered);
        if has_layers && self.cx.now() >= self.confirmed_until.get() {
            self.confirm_tenure().await?;
        }
        Ok(())
    }

    /// Follows the first header of a new tenure. The host before may still be running, so this
    /// waits until that must have noticed, and writes again the metadata that it may have touched.
    pub(crate) async fn outlast_previous_owner(&self) -> Result<(), Status> {
        let has_layers = self.briefing.reach.iter().any(|it| it.is_layered);
        let leases_end = if has_layers { QUIET + CONFIRMED_FOR } else { Duration::ZERO };
        self.cx.sleep(leases_end + DRIVER_NOTICES).await;
        self.regions.borrow_mut().mark_bitmap_stale(&self.layout());
        self.write_bitmap().await?;
        self.move_on().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: u8 = 1;
    const OTHER: u8 = 2;

    fn tenure(owner: u8, epoch: u64, forced: u64) -> Tenure {
        Tenure { owner: [owner; 16], epoch: epoch.into(), forced: forced.into() }
    }

    fn own(tenure: Tenure) -> Claim {
        Claim { tenure, is_open: true, is_shared: false }
    }

    fn shared(tenure: Tenure) -> Claim {
        Claim { tenure, is_open: true, is_shared: true }
    }

    fn closed(tenure: Tenure) -> Claim {
        Claim { tenure, is_open: false, is_shared: true }
    }

    fn epoch(legs: &[Claim], noted: Option<Tenure>) -> Result<u64, usize> {
        judge([HERE; 16], legs, noted).map(|tenure| tenure.epoch.get())
    }

    #[test]
    fn own_legs_and_those_without_an_owner_keep_their_epoch() {
        let (released, ours) = (tenure(0, 0, 0), tenure(HERE, 3, 3));
        assert_eq!(epoch(&[own(released), shared(released)], None), Ok(0));
        assert_eq!(epoch(&[own(tenure(OTHER, 2, 0)), shared(ours)], None), Ok(3));
    }

    #[test]
    fn a_whole_stack_may_move() {
        let before = tenure(OTHER, 4, 2);
        assert_eq!(epoch(&[own(before), shared(before)], None), Ok(5));
        assert_eq!(epoch(&[closed(before); 2], None), Ok(5));
        assert_eq!(epoch(&[shared(before); 2], Some(before)), Ok(5));
        assert_eq!(epoch(&[closed(before); 2], Some(tenure(HERE, 3, 2))), Ok(5));
    }

    #[test]
    fn a_move_is_believed_after_a_clean_stop_or_if_the_config_is_seen_to_have_left() {
        use Whereabouts::{Gone, StillThere, Unknown};
        let before = tenure(OTHER, 4, 2);
        let moves = |far, noted, previous| doubt(&[own(before), far], noted, previous).is_none();
        assert!(moves(closed(before), None, Unknown) && moves(shared(before), Some(before), Gone));
        assert!(!moves(closed(before), Some(before), StillThere));
        assert!(
            !moves(shared(before), Some(before), Unknown) && !moves(shared(before), None, Gone)
        );
    }

    #[test]
    fn a_host_that_was_replaced_or_never_had_the_legs_is_refused() {
        let (old, forced) = (tenure(HERE, 0, 0), tenure(OTHER, 1, 1));
        assert_eq!(epoch(&[own(old), shared(forced)], None), Err(1));
        assert_eq!(epoch(&[own(tenure(0, 0, 0)), own(forced)], None), Err(1));
        assert_eq!(epoch(&[closed(forced); 2], Some(old)), Err(0));
        assert_eq!(epoch(&[own(tenure(HERE, 1, 1)), own(forced)], None), Err(1));
        // A copy of this stack has started elsewhere.
        assert_eq!(epoch(&[own(old), closed(tenure(OTHER, 1, 0))], None), Err(1));
    }
}
