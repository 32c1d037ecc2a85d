//! Applies the rules of `owner.rs` at a start: finds out whose the legs are before any is written.

use anyhow::{bail, ensure};
use serde_json::json;
use vblk_function::control::{Cause, Question};
use vblk_function::store::Uuid;
use vblk_function::{Context, Start};

use crate::Briefing;
use crate::assemble::{force_hint, name_of, running_mirror};
use crate::examine::{Content, Found};
use crate::format::Tenure;
use crate::members::KEPT_TENURE;
use crate::notes::Notes;
use crate::owner::{self, Claim};

/// What the legs of `mirror` say of their owner, and which children they are.
fn claims(briefing: &Briefing, contents: &[Content], mirror: Uuid) -> (Vec<u8>, Vec<Claim>) {
    let legs = (0..).zip(contents).filter_map(|(child, content)| Some((child, content.found()?)));
    legs.filter(|(_, found)| found.mirror == mirror)
        .map(|(child, Found { header, .. })| {
            let is_shared = briefing.reach(child).is_shared;
            (child, Claim { tenure: header.tenure, is_open: header.is_open != 0, is_shared })
        })
        .unzip()
}

/// Refuses to become the owner of shared legs if this stack may be a copy of their owner.
fn check_move(
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
    mirror: Uuid,
    noted: Option<Tenure>,
) -> anyhow::Result<()> {
    let legs = contents.iter().filter_map(Content::found).filter(|it| it.mirror == mirror);
    let latest = legs.map(|found| &found.header).max_by_key(|header| header.tenure.epoch);
    let foreign = latest.filter(|header| header.tenure.is_of_another(briefing.host.id));
    let Some(header) = foreign else { return Ok(()) };
    // The answer may show that a local leg is shared too.
    let Some(previous) = briefing.host.previous else {
        bail!(Question(header.place().to_string()))
    };
    let Some(shared) = briefing.reach.iter().position(|it| it.is_shared) else { return Ok(()) };
    let claims = claims(briefing, contents, mirror).1;
    let Some(why) = owner::doubt(&claims, noted, previous) else { return Ok(()) };
    let leg = name_of(start, shared);
    let refusal = format!(
        "leg {leg} belongs to another stack ({}), {why}. To take the leg from it for good, run",
        header.host_name()
    );
    ensure!(start.children.len() > 1, "{refusal} {}", force_hint(start, leg));
    bail!(
        "{refusal} {}. To try out a copy, first take {leg} out of the config, and force a leg of \
         the copy's own",
        force_hint(start, "LEG")
    )
}

/// The tenure of this process on the legs of `mirror`, or the child that another host has taken.
fn find_tenure(
    cx: &Context,
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
    mirror: Uuid,
) -> Result<Tenure, u8> {
    let notes = Notes::about(cx, contents).filter(|notes| notes.is_about(mirror));
    let (children, claims) = claims(briefing, contents, mirror);
    let tenures = claims.iter().map(|claim| claim.tenure);
    if briefing.force.is_some() {
        let epochs = tenures.chain(notes.map(|it| it.tenure())).map(|it| it.epoch.get());
        return Ok(Tenure::forced_by(briefing.host.id, epochs.max().unwrap_or(0)));
    }
    if start.children.iter().flat_map(|child| &child.geometry).any(|it| it.read_only) {
        return Ok(tenures.max_by_key(|tenure| tenure.epoch).unwrap_or_default());
    }
    if running_mirror(cx).is_none() {
        let noted = notes.map(|notes| notes.tenure());
        return owner::judge(briefing.host.id, &claims, noted).map_err(|at| children[at]);
    }

    let kept: Tenure = cx.keep().load(KEPT_TENURE);
    let name = |child: u8| &start.children[usize::from(child)].name;
    // The driver of such a leg lets nothing be read, so only the notes say whether it was ours.
    let is_ours = |child: u8| notes.as_ref().is_none_or(|it| it.was_current(name(child)).is_some());
    let by_driver = (0..).zip(&briefing.reach).filter(|(child, it)| it.is_taken && is_ours(*child));
    // A leg of this machine that was forced elsewhere, while this mirror was too, is merely foreign.
    let by_header = children.iter().zip(&claims).filter(|(child, claim)| {
        kept.yields_to(&claim.tenure)
            && (claim.is_shared || claim.tenure.epoch > kept.epoch)
            && !briefing.legs.asks_for(name(**child))
    });
    let mut taken = by_driver.map(|(child, _)| child).chain(by_header.map(|(child, _)| *child));
    taken.next().map_or(Ok(kept), Err)
}

/// Refuses to go on if another host has taken a leg of `mirror`, now or at an earlier start.
pub async fn claim(
    cx: &Context,
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
    mirror: Uuid,
) -> anyhow::Result<Tenure> {
    let notes = Notes::about(cx, contents).filter(|notes| notes.is_about(mirror));
    let writes = start.children.iter().flat_map(|child| &child.geometry).all(|it| !it.read_only);
    let taken = notes.as_ref().and_then(|notes| notes.taken.as_ref());
    if let Some(why) = taken.filter(|_| briefing.force.is_none() && writes) {
        cx.set_cause(Some(Cause::TakenOver));
        bail!("{why}");
    }
    let child = match find_tenure(cx, start, briefing, contents, mirror) {
        Ok(tenure) => {
            if writes && briefing.force.is_none() && running_mirror(cx).is_none() {
                check_move(start, briefing, contents, mirror, notes.map(|it| it.tenure()))?;
            }
            return Ok(tenure);
        }
        Err(child) => usize::from(child),
    };
    let leg = name_of(start, child);
    let why = owner::refusal(&start.name, leg, contents[child].found().map(|it| &it.header));
    // If the leg was out, a later start could not tell from the others that it must not go on.
    if let Some(mut notes) = notes.filter(|notes| notes.was_current(leg) != Some(true)) {
        notes.taken = Some(why.clone());
        cx.remember(json!(notes)).await;
    }
    cx.set_cause(Some(Cause::TakenOver));
    bail!(why)
}

/// Does what [`claim`] does, as far as that can be told before a header has been chosen.
pub async fn claim_early(
    cx: &Context,
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
) -> anyhow::Result<()> {
    let mut mirrors = contents.iter().filter_map(Content::found).map(|found| found.mirror);
    let only = mirrors.next().filter(|first| mirrors.all(|other| other == *first));
    if let Some(mirror) = running_mirror(cx).or(only) {
        claim(cx, start, briefing, contents, mirror).await?;
    }
    Ok(())
}

/// The legs that belong to another host, if this one goes on with a leg of its own.
pub fn legs_of_other_hosts(start: &Start, briefing: &Briefing, contents: &[Content]) -> Vec<u8> {
    let legs =
        || (0..).zip(contents).filter_map(|(child, content)| Some((child, content.found()?)));
    let has_its_own = legs().any(|(_, it)| !it.header.tenure.is_of_another(briefing.host.id));
    let is_left = |(child, found): &(u8, &Found)| {
        has_its_own
            && briefing.force.as_deref() != Some(name_of(start, (*child).into()))
            && found.header.tenure.is_of_another(briefing.host.id)
    };
    legs().filter(is_left).map(|(child, _)| child).collect()
}
