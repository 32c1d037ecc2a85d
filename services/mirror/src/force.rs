//! `mirror force`: what it would cost, and doing it while the mirror is in use.

use anyhow::{Context as _, ensure};
use serde_json::{Value, json};
use vblk_function::Start;

use crate::dispute::Dispute;
use crate::examine::{Content, Found};
use crate::format::Tenure;
use crate::members::KEPT_TENURE;
use crate::notes::{Notes, Vouchers};
use crate::{Briefing, Mirror};

const DISPUTED: &str = "A scrub has found that the legs differ, and only this one's version stays.";

fn age(now: u64, then: u64) -> String {
    match now.checked_sub(then) {
        _ if then == 0 => "at a time that an earlier vblk did not note".into(),
        None => "at a time that is ahead of this machine's clock".into(),
        Some(seconds @ ..120) => format!("{seconds} s ago"),
        Some(seconds @ ..7200) => format!("{} min ago", seconds / 60),
        Some(seconds @ ..172_800) => format!("{} h ago", seconds / 3600),
        Some(seconds) => format!("{} days ago", seconds / 86_400),
    }
}

fn overwriting(legs: &[&str]) -> Option<String> {
    (!legs.is_empty()).then(|| format!("It will be copied over all of {}.", legs.join(" and ")))
}

/// Whether a force of `chosen` leaves this child alone, because another host may be using it.
pub(crate) fn spares(briefing: &Briefing, child: u8, found: &Found, chosen: &Found) -> bool {
    briefing.reach(child).is_shared
        && found.header.tenure.is_of_another(briefing.host.id)
        && chosen.header.tenure.yields_to(&found.header.tenure)
}

/// Says how stale the `chosen` leg may be, and what a force destroys.
pub(crate) fn describe(
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
    notes: Option<&Notes>,
    chosen: &Found,
) -> String {
    let (leg, header) = (briefing.force.as_deref().unwrap_or_default(), &chosen.header);
    let written = |found: &Found| age(briefing.now, found.header.written_at.get());
    let children =
        || (0..).zip(&start.children).zip(contents).filter(|((_, it), _)| it.name != leg);
    let others = || {
        children().filter_map(|((child, given), content)| {
            let found = content.found().filter(|found| found.mirror == chosen.mirror)?;
            Some((child, given.name.as_str(), found))
        })
    };
    let went_on = others().find(|(_, _, other)| {
        let has_known = other.header.slots().find(|slot| slot.leg == header.leg);
        let is_old_copy = has_known.is_some_and(|slot| slot.known > chosen.generation);
        let is_newer = other.generation > chosen.generation
            || chosen.has_parted_from(other)
            || header.history.lacks_the_end_of(&other.header.history);
        let went_alone = is_newer && !other.header.has_in_sync(header.leg);
        other.is_complete() && (is_old_copy || went_alone || other.is_unknown_to(chosen))
    });
    let unseen = header.slots().filter(|slot| {
        slot.in_sync != 0
            && slot.leg != header.leg
            && others().all(|(_, _, other)| other.header.leg != slot.leg)
    });
    let is_ours = !header.tenure.is_of_another(briefing.host.id);

    let mut sentences = vec![format!("Leg {leg} last had its header written {}.", written(chosen))];
    sentences.push(if !chosen.is_complete() {
        "It is stale: it was being filled, and what it still lacks is lost.".into()
    } else if let Some((_, name, other)) = went_on {
        format!(
            "It is stale: leg {name} went on without it and was written {}, and those writes are \
             lost, flushed or not.",
            written(other)
        )
    } else if notes.is_some_and(|notes| notes.speak_against(chosen)) {
        "It is stale: the stack's record says that the mirror went on without it, and those writes \
         are lost, flushed or not."
            .into()
    } else if unseen.count() == 0 {
        "No leg that it knows of has newer data.".into()
    } else if is_ours && notes.is_some_and(|notes| notes.vouch_for(chosen)) {
        "The stack's record says that it has all that this host flushed.".into()
    } else {
        "It may be stale: a leg that is not here may have gone on without it at any time since, and \
         all such writes are lost, flushed or not."
            .into()
    });
    if contents.iter().filter_map(Content::found).any(|it| it.header.dispute.load().stands()) {
        sentences.push(DISPUTED.into());
    }
    if !is_ours {
        sentences
            .push(format!("Its owner, {}, is replaced, and stops if it runs.", header.host_name()));
    }
    let mut overwritten = Vec::new();
    for ((child, given), content) in children() {
        match content {
            Content::Leg(found) if found.mirror != chosen.mirror => {}
            Content::Leg(found) if spares(briefing, child, found, chosen) => sentences
                .push(format!("Leg {} stays with {}.", given.name, found.header.host_name())),
            Content::Leg(_) | Content::Blank => overwritten.push(given.name.as_str()),
            Content::Foreign(_) | Content::Unusable(_) => {}
        }
    }
    sentences.extend(overwriting(&overwritten));
    sentences.join(" ")
}

impl Mirror {
    pub(crate) async fn force(&self, params: &Value) -> anyhow::Result<Value> {
        ensure!(!self.geometry.read_only, "it is read-only");
        if let Some(why) = self.taken.get() {
            anyhow::bail!("{why}");
        }
        let leg = params["leg"].as_str().context("no leg is named")?;
        let slot = self.members.borrow().find_in_sync(leg)?;
        if params["dry_run"] == true {
            let members = self.members.borrow();
            let others = members.list.iter().filter(|it| it.name != members.list[slot].name);
            let others: Vec<_> = others.map(|member| member.name.as_str()).collect();
            let copies = overwriting(&others).unwrap_or_default();
            let mut warning = format!("Leg {leg} is in sync, so it lacks no write. {copies}");
            if self.dispute.borrow().stands() {
                warning = format!("{} {DISPUTED}", warning.trim_end());
            }
            return Ok(json!({"warning": warning.trim_end()}));
        }
        if self.record_is_stuck.get() {
            Vouchers::overrule(&self.cx);
        }
        self.announce_writes().await?;
        // No bit may be cleared before the other legs are marked as lacking everything.
        self.settling.update(|count| count + 1);
        self.regions.borrow_mut().set_all_intent(&self.layout());
        let written = self.write_bitmap().await;
        self.settling.update(|count| count - 1);
        written?;
        // All at once, or a resync could begin from the old source.
        {
            let mut members = self.members.borrow_mut();
            let slot = members.find_in_sync(leg)?;
            members.trust_only(slot);
            self.dispute.replace(Dispute::default());
            members.tenure = Tenure::forced_by(members.tenure.owner, members.tenure.epoch.get());
            self.cx.keep().store(KEPT_TENURE, &members.tenure);
            let mut regions = self.regions.borrow_mut();
            regions.change_source(members.source());
            regions.set_all_intent(&self.layout());
            for child in members.catching_up().chain(members.away()) {
                regions.mark_lacking(child, 0..self.layout().regions());
            }
        }
        self.report();
        self.cx.drop_leases(self.layout().all());
        self.record().await?;
        Ok(Value::Null)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_has_a_unit_that_suits_it() {
        let ages = [59, 600, 10_800, 432_000].map(|seconds| age(1_000_000, 1_000_000 - seconds));
        assert_eq!(ages, ["59 s ago", "10 min ago", "3 h ago", "5 days ago"]);
        assert!(age(5, 0).contains("did not note") && age(5, 6).contains("ahead"));
    }
}
