//! Works out, from the headers that the children hold, which legs can be believed.
//!
//! Legs are known by their UUIDs, not by their position. The newest header is right. When it
//! cannot be known to be the newest, the user has to say which leg is: nothing is written
//! until that is settled.

use anyhow::{Context as _, bail, ensure};
use vblk_function::control::Preview;
use vblk_function::store::{self, Uuid};
use vblk_function::{Context, MAX_LEGS, Start};

use crate::claim::{claim, claim_early, legs_of_other_hosts};
use crate::examine::{Access, Content, Found, examine_all};
use crate::format::Layout;
use crate::make::make;
use crate::members::{
    KEPT_ALIKE, KEPT_IN_SYNC, KEPT_MIRROR, KEPT_RECORDED, KEPT_TENURE, KEPT_TRIED, Member, Members,
};
use crate::notes::{Notes, Vouchers};
use crate::{Briefing, Mirror, change, first_of, force, owner};

/// Puts a forced header ahead of any that an absent leg holds from the same past.
const FORCE_LEAP: u64 = 1 << 32;

pub async fn open(cx: Context, start: &Start, briefing: &Briefing) -> anyhow::Result<Mirror> {
    let mirror = assemble(cx, start, briefing).await?;
    mirror.cx.keep().store(KEPT_TENURE, &mirror.members.borrow().tenure);
    mirror.cx.keep().store(KEPT_MIRROR, &mirror.uuid);
    mirror.update_notes().await;
    Ok(mirror)
}

/// The mirror's UUID, if an earlier process of this stack has served it.
pub fn running_mirror(cx: &Context) -> Option<Uuid> {
    Some(cx.keep().load(KEPT_MIRROR)).filter(|uuid| *uuid != Uuid::default())
}

/// A leg that has turned blank may be the wrong drive, or a mount point with nothing on it.
fn spare_known_legs(start: &Start, briefing: &Briefing, notes: &Notes, contents: &mut [Content]) {
    for (child, content) in start.children.iter().zip(contents) {
        let is_meant = briefing.force.is_some()
            || briefing.legs.asks_for(&child.name)
            || child.geometry.as_ref().is_ok_and(|it| it.fresh);
        if matches!(content, Content::Blank)
            && !is_meant
            && notes.was_current(&child.name).is_some()
        {
            *content = Content::Unusable(format!(
                "it was a leg, and is now blank; `vblk reload --overwrite {}` fills it anew",
                child.name
            ));
        }
    }
}

async fn assemble(cx: Context, start: &Start, briefing: &Briefing) -> anyhow::Result<Mirror> {
    let is_shared = briefing.shares_a_leg();
    let mut left_to_others = Vec::new();
    // Not even a header's older copy is mended before it is known whose leg that is.
    if is_shared || briefing.is_preview {
        let contents = examine_all(&cx, start, briefing.paging(), |_| Access::ReadOnly).await;
        if briefing.is_preview {
            let (chosen, notes) =
                (choose(start, briefing, &contents)?, Notes::about(&cx, &contents));
            bail!(Preview(force::describe(start, briefing, &contents, notes.as_ref(), chosen)));
        }
        claim_early(&cx, start, briefing, &contents).await?;
        left_to_others = legs_of_other_hosts(start, briefing, &contents);
    }
    let access =
        |child| if left_to_others.contains(&child) { Access::ReadOnly } else { Access::Repair };
    let mut contents = examine_all(&cx, start, briefing.paging(), access).await;
    claim_early(&cx, start, briefing, &contents).await?;
    let in_use = change::screen(&cx, start, briefing, &mut contents);
    if contents.iter().filter_map(Content::found).all(|found| found.generation == 0) {
        return make(cx, start, briefing, &contents).await;
    }
    let notes = Notes::about(&cx, &contents);
    if let Some(notes) = &notes {
        spare_known_legs(start, briefing, notes, &mut contents);
    }
    let truth = choose(start, briefing, &contents)?;
    let notes = notes.filter(|notes| notes.is_about(truth.mirror));
    store::recognise(&cx, start, store::identity("mirror", truth.mirror))?;
    let tenure = claim(&cx, start, briefing, &contents, truth.mirror).await?;
    match briefing.force {
        Some(_) => Vouchers::overrule(&cx),
        None => Vouchers::begin(&cx, notes.as_ref()),
    }
    let layout =
        Layout { size: truth.header.size.get(), region_size: truth.header.region_size.get() };
    // A predecessor's sums are of no use for legs that have gone back in time.
    let inherits_sums =
        briefing.force.is_none() && (1..=truth.generation).contains(&cx.keep().load(KEPT_RECORDED));
    let (mut members, to_fill) = enrol(&cx, start, briefing, &contents, truth, notes.as_ref())?;
    members.tenure = tenure;
    in_use.into_iter().for_each(|child| members.list[usize::from(child)].is_in_use = true);
    let takes_over = is_shared && tenure.epoch > truth.header.tenure.epoch;
    // Only the header can keep a second host, or a copy of this stack, from starting.
    if takes_over || (is_shared && truth.header.is_open == 0) {
        members.changes += 1;
    }
    let has_source = truth.header.source_leg() == members.list[members.source].uuid;
    briefing.legs.check(
        start,
        &contents,
        &members,
        !has_source && cx.keep().load::<u8>(KEPT_ALIKE) == 0,
    )?;
    let mirror = Mirror::new(cx, start, briefing, truth.mirror, layout, members)?;
    mirror.sums_at.set(Some(truth.header.sums_offset.get()).filter(|at| *at != 0));
    mirror.covered_in_headers.set(truth.header.covered.get());
    if briefing.force.is_none() {
        let is_reload = running_mirror(&mirror.cx).is_some();
        mirror.resume_dispute(truth.header.dispute.load(), notes.as_ref(), is_reload)?;
    }
    notes.into_iter().for_each(|notes| mirror.resume_from(notes));
    let ready = make_ready(&mirror, start, &contents, to_fill, takes_over, inherits_sums);
    let watcher = async {
        mirror.watch_for_slow_legs().await;
        Ok(())
    };
    first_of(ready, watcher).await?;
    Ok(mirror)
}

/// Reads the bitmaps, and writes all that has to be durable before a client is served.
async fn make_ready(
    mirror: &Mirror,
    start: &Start,
    contents: &[Content],
    to_fill: Vec<u8>,
    takes_over: bool,
    inherits_sums: bool,
) -> anyhow::Result<()> {
    let (briefing, layout) = (&mirror.briefing, mirror.layout());
    mirror.read_bitmaps().await;
    mirror.adopt_table(inherits_sums);
    if (!to_fill.is_empty() || briefing.force.is_some()) && !mirror.geometry.read_only {
        for (child, content) in (0..).zip(contents) {
            if let (Content::Blank, Ok(geometry)) =
                (content, &start.children[usize::from(child)].geometry)
            {
                let marked = store::write_marker(&mirror.cx, child, *geometry).await;
                marked.context("a new leg cannot be written")?;
            }
        }
        // Before any header says that these legs need only what the bitmap lists.
        mirror.regions.borrow_mut().set_all_intent(&layout);
        for child in to_fill {
            mirror.regions.borrow_mut().mark_lacking(child, 0..layout.regions());
        }
        mirror.write_bitmap().await.context("the bitmap cannot be written")?;
    }
    let grown = mirror.grow_on(&start.children).await;
    let has_grown = grown.inspect_err(|why| log::warn!("it cannot grow: {why:#}")).unwrap_or(false);
    let recorded = async {
        mirror.record().await?;
        if takes_over && !mirror.geometry.read_only {
            mirror.outlast_previous_owner().await?;
        }
        Ok::<(), vblk_function::Status>(())
    };
    let is_unchanged_successor = running_mirror(&mirror.cx).is_some()
        && !briefing.legs.dropped
        && briefing.legs.new.is_empty()
        && !has_grown;
    match (recorded.await, mirror.taken.get()) {
        (_, Some(why)) => bail!("{why}"),
        // Requests try again, and wait as they did under the predecessor.
        (Err(status), _) if status.is_out_of_space() && is_unchanged_successor => {}
        (Err(_), _) if mirror.record_is_stuck.get() => bail!(crate::STUCK_RECORD),
        (result, _) => result.context("the headers cannot be written")?,
    }
    Ok(())
}

pub fn name_of(start: &Start, child: usize) -> &str {
    &start.children[child].name
}

pub fn force_hint(start: &Start, leg: &str) -> String {
    format!("`vblk mirror force {} {leg}`", start.name)
}

/// The header to go by.
fn choose<'a>(
    start: &Start,
    briefing: &Briefing,
    contents: &'a [Content],
) -> anyhow::Result<&'a Found> {
    if let Some(leg) = &briefing.force {
        let child = start.children.iter().position(|child| child.name == *leg);
        return match &contents[child.with_context(|| format!("it has no leg {leg}"))?] {
            Content::Leg(found) if found.is_complete() => Ok(found),
            Content::Leg(found) => {
                let better = contents
                    .iter()
                    .filter_map(Content::found)
                    .any(|it| it.mirror == found.mirror && it.is_complete());
                ensure!(
                    !better,
                    "leg {leg} has been filled only in part, and would overwrite a whole one"
                );
                log::warn!("leg {leg} was filled only in part: what it lacks is lost");
                Ok(found)
            }
            Content::Blank => bail!("leg {leg} is blank"),
            Content::Foreign(why) | Content::Unusable(why) => {
                bail!("leg {leg} cannot be used: {why}")
            }
        };
    }
    let legs = || {
        contents.iter().enumerate().filter_map(|(child, content)| Some((child, content.found()?)))
    };
    let is_newest = |one: &Found| {
        legs().all(|(_, other)| other.mirror != one.mirror || other.generation <= one.generation)
    };
    let mut candidates = legs()
        .filter(|(_, one)| is_newest(one) && legs().all(|(_, other)| one.accounts_for(other)));
    let only = candidates
        .next()
        .filter(|(_, first)| candidates.all(|(_, other)| other.mirror == first.mirror));
    let Some((newest, truth)) = only else {
        let names: Vec<_> = legs().map(|(child, _)| name_of(start, child)).collect();
        bail!(
            "{} are legs of different mirrors; {} goes on with one",
            names.join(" and "),
            force_hint(start, "LEG")
        );
    };
    for (child, found) in
        legs().filter(|(child, found)| *child != newest && found.mirror == truth.mirror)
    {
        let (one, other) = (name_of(start, newest.min(child)), name_of(start, newest.max(child)));
        ensure!(
            !truth.has_parted_from(found),
            "legs {one} and {other} went on separately; {} keeps that one and overwrites the other",
            force_hint(start, "LEG")
        );
    }
    Ok(truth)
}

/// Gives each child its place. Also returns the children that need all of the data.
fn enrol(
    cx: &Context,
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
    truth: &Found,
    notes: Option<&Notes>,
) -> anyhow::Result<(Members, Vec<u8>)> {
    let forced = briefing.force.is_some();
    let (mut list, mut to_fill) = (Vec::<Member>::new(), Vec::new());
    for ((child, content), given) in (0..).zip(contents).zip(&start.children) {
        let mut member = Member::new(given.name.clone(), child);
        let size = given.geometry.as_ref().map_or(0, |geometry| geometry.size);
        match content {
            Content::Foreign(why) | Content::Unusable(why) => member.child = Err(why.clone()),
            Content::Blank if size < truth.header.leg_size(briefing.paging()) => {
                member.child = Err("it is shorter than the mirror".into())
            }
            Content::Blank => {
                member.uuid = store::new_uuid(cx);
                to_fill.push(child);
            }
            Content::Leg(found) if found.mirror != truth.mirror => {
                (member.uuid, member.child) =
                    (found.header.leg, Err("it is a leg of another mirror".into()))
            }
            // Under a new UUID, so that the leg counts as dropped from now on.
            Content::Leg(found) if forced && force::spares(briefing, child, found, truth) => {
                member.uuid = store::new_uuid(cx);
                member.child = Err(format!("it belongs to {}", found.header.host_name()));
            }
            // It is from before the mirror grew.
            Content::Leg(found) if size < truth.header.leg_size(briefing.paging()) => {
                (member.uuid, member.known) = (found.header.leg, found.generation);
                member.child = Err("it is shorter than the mirror".into());
            }
            Content::Leg(found) => {
                let twin = list.iter().find(|other| other.uuid == found.header.leg);
                if let Some(twin) = twin {
                    bail!("{} and {} are copies of the same leg", twin.name, member.name);
                }
                (member.uuid, member.known, member.copy) =
                    (found.header.leg, found.generation, found.copy);
                match truth.header.slots().find(|slot| slot.leg == member.uuid) {
                    _ if forced && member.uuid == truth.header.leg => member.in_sync = true,
                    _ if forced => to_fill.push(child),
                    // An old copy of the leg: the bitmap does not go back that far.
                    Some(slot) if found.generation < slot.known.get() => to_fill.push(child),
                    Some(slot) => {
                        member.filled = truth.header.filled_on(member.uuid);
                        member.in_sync =
                            slot.in_sync != 0 && !briefing.legs.reopened.contains(&member.name)
                    }
                    None => {
                        let refill = || {
                            format!(
                                "it was dropped; `vblk reload --overwrite {}` fills it anew",
                                member.name
                            )
                        };
                        let user = owner::in_use(briefing, child, found);
                        member.is_in_use = user.is_some();
                        member.child = Err(user.unwrap_or_else(refill));
                        (member.uuid, member.known) = Default::default();
                    }
                }
            }
        }
        list.push(member);
    }

    // A header that has not reached every leg promotes none: a leg that lacks it would start
    // without the promoted one.
    let voters = list.iter().zip(contents).filter(|(member, _)| member.in_sync && !forced);
    let voters: Vec<_> = voters.filter_map(|(_, content)| content.found()).collect();
    for member in &mut list {
        member.in_sync &= voters.iter().all(|found| found.header.has_in_sync(member.uuid));
    }
    // The same goes for a leg that is absent now. And if that one alone has a predecessor's last
    // header, it would start without those that the header put out.
    let (tried, recorded): (u64, u64) = (cx.keep().load(KEPT_TRIED), cx.keep().load(KEPT_RECORDED));
    if tried > recorded.min(truth.generation) && !forced {
        let in_sync: [Uuid; MAX_LEGS] = cx.keep().load(KEPT_IN_SYNC);
        list.iter_mut().for_each(|member| member.in_sync &= in_sync.contains(&member.uuid));
    }
    // A predecessor that had recorded no more than this header says rules out that an absent leg
    // went on alone. After a cold start only the record can.
    let mut settled = forced || (1..=truth.generation).contains(&recorded);
    let absent: Vec<_> =
        truth.header.slots().filter(|slot| list.iter().all(|m| m.uuid != slot.leg)).collect();
    let mut missing = absent.iter().filter(|slot| slot.in_sync != 0).peekable();
    let lacks_a_leg = missing.peek().is_some();
    if let Some(notes) = notes.filter(|_| !settled && lacks_a_leg)
        && truth.header.tenure.owner == briefing.host.id
        && missing.all(|slot| notes.is_private(slot.leg))
    {
        for (member, content) in list.iter_mut().zip(contents) {
            member.in_sync &= content.found().is_some_and(|found| notes.vouch_for(found));
        }
        settled = true;
    }
    if !settled && lacks_a_leg || !list.iter().any(|member| member.in_sync) {
        let causes = list.iter().zip(contents).filter_map(|(member, content)| {
            match (&member.child, content) {
                (Err(why), _) => Some(format!("{}: {why}; ", member.name)),
                (_, Content::Blank) => Some(format!("{} is blank; ", member.name)),
                _ => None,
            }
        });
        let present =
            list.iter().find(|member| member.uuid == truth.header.leg).map_or("LEG", |m| &m.name);
        bail!(
            "a leg that may hold the newest data is missing ({}put it back, or go on without it by {}{})",
            causes.collect::<String>(),
            force_hint(start, present),
            if truth.is_complete() { "" } else { ", though that leg has been filled only in part" }
        );
    }
    // Legs that are out keep their slots, so that they are known when they return.
    let mut absent = absent.into_iter();
    for member in list.iter_mut().filter(|member| member.uuid == Uuid::default()) {
        (member.uuid, member.known) = absent
            .next()
            .map_or_else(|| (store::new_uuid(cx), 0), |slot| (slot.leg, slot.known.get()));
        member.tried = truth.header.tried_on(member.uuid).unwrap_or(0);
        if member.tried >= truth.generation {
            member.tried = member.tried.max(tried);
        }
    }

    let is_source = |member: &Member| member.in_sync && member.uuid == truth.header.source_leg();
    let source = list.iter().position(is_source);
    let unchanged = source.is_some()
        && !forced
        && to_fill.is_empty()
        && list.iter().all(|member| member.child.is_err() || member.known == truth.generation)
        && list.len() == truth.header.slots().count()
        && list.iter().all(|member| member.filled == truth.header.filled_on(member.uuid))
        && list.iter().all(|member| {
            truth
                .header
                .slots()
                .any(|slot| slot.leg == member.uuid && (slot.in_sync != 0) == member.in_sync)
        });
    let is_agreed = list.iter().all(|member| !member.in_sync || member.known == truth.generation);
    let recorded_source = source.filter(|_| is_agreed);
    let source = source.or(list.iter().position(|member| member.in_sync)).unwrap_or_default();
    let newest =
        contents.iter().filter_map(Content::found).filter(|found| found.mirror == truth.mirror);
    let generation = newest.map(|found| found.generation).fold(tried, u64::max);
    let generation = generation + if forced { FORCE_LEAP } else { 0 };
    if unchanged {
        cx.keep().store(KEPT_RECORDED, &truth.generation);
    }
    let mut history = truth.header.history.clone();
    let enrolled = list.iter().zip(contents).filter(|(member, _)| member.child.is_ok());
    for found in enrolled.filter_map(|(_, content)| content.found()) {
        history.absorb(&found.header.history);
    }
    let members = Members {
        history,
        list,
        source,
        generation,
        changes: (!unchanged).into(),
        recorded_source,
        session: truth.header.session.get(),
        ..Members::default()
    };
    Ok((members, to_fill))
}
