//! What a reload asks of a mirror's next process: other legs.
//!
//! Clients are waiting for that process. So whatever its new legs hold, it shows them the same data.

use anyhow::{bail, ensure};
use vblk_function::store::Uuid;
use vblk_function::{Context, Start};

use crate::examine::{Content, Found};
use crate::format::Tenure;
use crate::members::{KEPT_MIRROR, KEPT_RECORDED, KEPT_TENURE, KEPT_TRIED, Members};
use crate::notes::Notes;
use crate::{Briefing, owner};

/// By name.
#[derive(Clone, Debug)]
pub struct ChangedLegs {
    /// The mirror refuses to start if it cannot use one of these.
    pub new: Vec<String>,
    /// These may have lost what was not flushed.
    pub reopened: Vec<String>,
    /// These may be filled anew, whatever they hold, unless they are its legs already.
    pub overwrite: Vec<String>,
    pub dropped: bool,
    /// Even a leg that another host may be using may be overwritten.
    pub is_forced: bool,
}

impl ChangedLegs {
    /// Whether the user has named this leg in the reload.
    pub(crate) fn asks_for(&self, name: &String) -> bool {
        self.new.contains(name) || self.overwrite.contains(name)
    }

    pub(crate) fn check(
        &self,
        start: &Start,
        contents: &[Content],
        members: &Members,
        strands_readers: bool,
    ) -> anyhow::Result<()> {
        ensure!(
            !(self.dropped && strands_readers),
            "the other legs may differ from the one that is read until it has resynced"
        );
        let legs = || start.children.iter().zip(contents).zip(&members.list);
        let old = legs().filter(|((child, _), _)| !self.new.contains(&child.name));
        let block_size =
            old.filter_map(|((child, _), _)| Some(child.geometry.as_ref().ok()?.block_size)).max();
        for ((child, content), member) in
            legs().filter(|((child, _), _)| self.asks_for(&child.name))
        {
            let name = &child.name;
            match (&member.child, content, &child.geometry) {
                (Err(why), Content::Foreign(_), _) => bail!(
                    "leg {name} cannot be used: {why}; `vblk reload --overwrite {name}` would destroy that"
                ),
                (Err(why), ..) => bail!("leg {name} cannot be used: {why}"),
                (.., Ok(it)) if block_size.is_some_and(|size| it.block_size > size) => bail!(
                    "leg {name} needs blocks of {} bytes, larger than the mirror's",
                    it.block_size
                ),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Turns away all that a running mirror cannot know for its own. Returns those of the children that
/// another host may be running on.
pub(crate) fn screen(
    cx: &Context,
    start: &Start,
    briefing: &Briefing,
    contents: &mut [Content],
) -> Vec<u8> {
    let mut in_use = Vec::new();
    let mirror: Uuid = cx.keep().load(KEPT_MIRROR);
    let newest = cx.keep().load::<u64>(KEPT_TRIED).max(cx.keep().load(KEPT_RECORDED));
    if mirror == Uuid::default() || newest == 0 {
        return in_use;
    }
    let ours = || contents.iter().filter_map(Content::found).filter(|it| it.mirror == mirror);
    // A leg that went on separately may have got just as far.
    let notes = Notes::about(cx, contents);
    let rank =
        |it: &&Found| (it.generation, notes.as_ref().is_some_and(|notes| notes.vouch_for(it)));
    let truth = ours().filter(|it| it.generation <= newest).max_by_key(rank);
    let tenure: Tenure = cx.keep().load(KEPT_TENURE);
    let objection = |content: &Content| match (content.found()?, truth) {
        (found, _) if found.mirror != mirror => Some("it is a leg of another mirror"),
        (found, _) if tenure.yields_to(&found.header.tenure) => {
            Some("it went on separately, under another host")
        }
        (found, Some(truth)) => match truth.header.limit_of(found.header.leg) {
            None => Some("it was dropped"),
            Some(limit) => (found.generation > limit.max(newest) || truth.has_parted_from(found))
                .then_some("it went on separately"),
        },
        (_, None) => Some("it went on separately"),
    };
    let objections: Vec<_> = contents.iter().map(objection).collect();
    for (((content, objection), child), number) in
        contents.iter_mut().zip(objections).zip(&start.children).zip(0..)
    {
        if let Some(why) = objection {
            let user = content.found().and_then(|found| owner::in_use(briefing, number, found));
            *content = match user.filter(|_| !briefing.legs.is_forced) {
                Some(why) => {
                    in_use.push(number);
                    Content::Unusable(why)
                }
                None => Content::Foreign(why.into()),
            };
        }
        if matches!(content, Content::Foreign(_)) && briefing.legs.overwrite.contains(&child.name) {
            *content = Content::Blank;
        }
    }
    in_use
}
